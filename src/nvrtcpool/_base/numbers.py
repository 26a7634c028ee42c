"""Checks of the numbers that users give."""

from numbers import Integral

from .errors import ConfigError


def whole_number(value: object, what: str, least: int, most: int | None = None) -> int:
    """NumPy's integers are taken. `operator.index` would take a boolean too."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= (most or int(value)):
        raise ConfigError(f"{what} must be a whole number from {least}{f' to {most}' if most else ''}, not {value!r}")
    return int(value)
