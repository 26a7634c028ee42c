"""Questions about C++ text that need no preprocessor."""

import mmap
import re
from functools import cache


def spliced(text: bytes) -> bytes:
    """`text` with its continued lines joined, so that no name can hide across a line end."""
    return re.sub(rb"(?:\\|\?\?/)[ \t]*\r?\n", b"", text) if b"\\" in text or b"??/" in text else text


def mentions(text: bytes, name: str) -> bool:
    """Whether `name` stands in `text` as a whole word, be it in a comment."""
    word = name.encode("utf-8", "surrogateescape")
    # The look-behind comes after the word so that the search can skip ahead by its first letters.
    return word in text and re.search(rb"%s(?<!\w%s)(?!\w)" % ((re.escape(word),) * 2), text) is not None


@cache
def builtin_header_sees(builtins: str | None, macro: str) -> bool:
    """Whether the header that NVRTC puts before every program mentions `macro`. True when in doubt."""
    header = _builtin_header(builtins)
    return header is None or mentions(header, macro)


@cache
def _builtin_header(builtins: str | None) -> bytes | None:
    """The header lies in the builtins library as one C string."""
    if builtins is None:
        return None
    try:
        with open(builtins, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            first, last = data.find(b"#ifndef __CUDACC_RTC_MINIMAL__"), data.rfind(b"#ifndef __CUDACC_RTC_MINIMAL__")
            return spliced(data[data.rfind(b"\0", 0, first) + 1 : data.find(b"\0", last)]) if first >= 0 else None
    except (OSError, ValueError):
        return None
