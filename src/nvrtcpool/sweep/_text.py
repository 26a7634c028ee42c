"""A sweep's files and values as text."""

import csv
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TextIO

PLACEHOLDER = re.compile(r"\{([A-Za-z_]\w*)\}")
INVISIBLE = "\ufeff\u200b\udca0"  # what is trimmed from a CSV cell, besides white space


def open_text(path: Path, newline: str | None = None) -> TextIO:
    """UTF-8, UTF-16 or UTF-32. Bytes that are not UTF-8 become surrogates, and reach the compiler unchanged."""
    csv.field_size_limit(max(csv.field_size_limit(), 1 << 26))  # a row's warnings may be many
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    return path.open(encoding=encoding, errors="surrogateescape", newline=newline)


def as_in_cpp(value: str) -> str:
    """TRUE from a spreadsheet and True from Python would be unknown names, which `#if` takes for false."""
    return value.lower() if value.lower() in ("true", "false") else value


def fill(text: str, config: Mapping[str, str]) -> str:
    return PLACEHOLDER.sub(lambda match: config[match[1]], text)
