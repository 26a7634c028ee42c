"""The numbers and sizes that users give and read."""

import math
import re
from numbers import Integral

from .errors import ConfigError

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?(b?)", re.ASCII | re.IGNORECASE)


def whole_number(value: object, what: str, least: int, most: int | None = None) -> int:
    """Checks that an argument is an integer within bounds. NumPy's integers are accepted, and booleans are not."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= (most or int(value)):
        raise ConfigError(f"{what} must be a whole number from {least}{f' to {most}' if most else ''}, not {value!r}")
    return int(value)


def parse_size(size: object, what: str) -> int:
    """Reads a size in bytes from a number, or from text such as "4GiB", "4G" (the same) or "500MB" (decimal)."""
    count = 0
    if isinstance(size, (int, float)) and not isinstance(size, bool) and math.isfinite(size):
        count = int(size)
    elif isinstance(size, str) and (match := _SIZE.fullmatch(size.strip())):
        number, prefix, binary, unit = match.groups()
        count = int(float(number) * (1000 if unit and not binary else 1024) ** " kmgt".index((prefix or " ").lower()))
    if count <= 0:
        raise ConfigError(f"{what} must be a positive number of bytes or a size such as '4GiB', not {size!r}")
    return count


def format_size(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"
