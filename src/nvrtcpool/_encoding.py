"""Text as editors and spreadsheets save it. NVRTC reads UTF-8 alone, and takes a byte-order mark for a syntax error."""

import codecs
import os
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from ._errors import ConfigError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it begins with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decode(data: bytes, what: str) -> str:
    """UTF-8, UTF-16 or UTF-32 where the bytes say so, else Latin-1 as Windows extends it. Lines end in LF."""
    if wide := _wide_encoding(data):
        try:
            return _clean(data.decode(wide))
        except UnicodeDecodeError as error:
            raise ConfigError(
                f"{what} looks like {wide.upper()} but is damaged ({error.reason}): save it again"
            ) from None
    data = data.removeprefix(codecs.BOM_UTF8)
    for encoding in ("utf-8", "cp1252"):
        try:
            return _clean(data.decode(encoding))
        except UnicodeDecodeError:
            continue
    return _clean(data.decode("latin-1"))


def macro_text(value: object) -> str:
    """A macro's value as the compiler should read it."""
    if type(value).__name__ in ("bool", "bool_"):  # NumPy's too
        return str(int(bool(value)))
    return os.fsdecode(value) if isinstance(value, bytes) else format(value)  # str() would name an IntEnum on 3.10


def open_text(path: Path) -> TextIO:
    """As `decode`, for a file that may be too large to hold."""
    with path.open("rb") as file:
        encoding = _wide_encoding(file.read(512))
    for candidate in () if encoding else ("utf-8-sig", "cp1252"):
        with suppress(UnicodeDecodeError), path.open(encoding=candidate) as text:
            while text.read(1 << 16):
                pass
            return path.open(encoding=candidate)
    return path.open(encoding=encoding or "latin-1")


def for_nvrtc(text: str | bytes, what: str) -> bytes:
    clean = decode(text, what) if isinstance(text, bytes) else _clean(text)
    if (position := clean.find("\0")) >= 0:
        line = clean.count("\n", 0, position) + 1
        raise ConfigError(f"{what} has a NUL on line {line}, where NVRTC would silently stop reading: remove it")
    try:
        return clean.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError as error:
        raise ConfigError(f"{what} is not valid Unicode: {error.reason} at character {error.start}") from None


def _clean(text: str) -> str:
    text = text.removeprefix("\ufeff")
    if "\r" in text:
        text = text.replace("\r\n", "\n") if "\n" in text else text.replace("\r", "\n")
    return text


def _wide_encoding(data: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows as a NUL beside nearly every letter.
    start = data[:512]
    if len(start) >= 8 and b"\0" in start:
        for encoding, high, low in (("utf-16-le", start[1::2], start[::2]), ("utf-16-be", start[::2], start[1::2])):
            if high.count(0) > 0.75 * len(high) and low.count(0) < 0.1 * len(low):
                return encoding
    return None
