"""A sweep's files and values as text."""

import json
import os
from pathlib import Path
from typing import TextIO


def open_text(path: Path) -> TextIO:
    """UTF-8, UTF-16 or UTF-32. Bytes that are not UTF-8 become surrogates, and reach the compiler unchanged."""
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    return path.open(encoding=encoding, errors="surrogateescape")


def value_text(value: object) -> str:
    """What the value would be among a job's `defines`."""
    if type(value).__name__ in ("bool", "bool_"):
        value = int(bool(value))
    return os.fsdecode(value) if isinstance(value, bytes) else format(value)
