"""The header that NVRTC puts before every program. It lies in the builtins library, as one C string."""

import mmap
import re
from functools import cache

from ..common.scanner import mentions

_MINIMAL = b"__CUDACC_RTC_MINIMAL__"


@cache
def sees(builtins: str | None, macro: str) -> bool:
    """Whether it mentions `macro`. True when in doubt."""
    header = _text(builtins)
    return header is None or mentions(header, macro)


@cache
def removed_names(builtins: str | None) -> frozenset[bytes] | None:
    """The macros and the global names that `--minimal` leaves out. None if they cannot be told."""
    if (header := _text(builtins)) is None:
        return None
    code = b"\n".join(_removed_parts(header))
    names = [_MINIMAL, *re.findall(rb"#\s*(?:define|undef)\s+(\w+)", code)]
    code = re.sub(rb'#.*|extern "C(?:\+\+)?" *\{|"[^"\n]*"|template *<[^>]*>', b"", code)
    names += re.findall(rb"(?:struct|union|enum|class|namespace)\s+(?:__device_builtin__\s+)?(\w+)", code)
    for enumerators in re.findall(rb"enum[^{};()]*\{([^}]*)", code):
        names += re.findall(rb",\s*(\w+)", b"," + enumerators)
    names += (each for line in re.findall(rb"typedef[^;{]*", code) for each in re.findall(rb"\*\s*(\w+)\)", line))
    # What is left outside all brackets declares the name before each parameter list, and before each end.
    for innermost in (rb"\{[^{}]*\}", rb"\([^()]*\)"):
        count = 1
        while count:
            code, count = re.subn(innermost, b";", code)
    names += (words[-1].lstrip(b"*&") for part in re.split(rb"[;=\[,]", code) if (words := part.split()))
    return frozenset(names) - {b"", b"__attribute__", b"__declspec", b"struct", b"union", b"enum", b"extern", b"void"}


def _removed_parts(header: bytes) -> list[bytes]:
    parts, position, conditionals = [], 0, re.compile(rb"#\s*(if|endif)")
    while (start := header.find(_MINIMAL, position)) >= 0:
        depth, position = 1, len(header)
        for match in conditionals.finditer(header, start):
            if (depth := depth + (1 if match[1] == b"if" else -1)) == 0:
                position = match.start()
                break
        parts.append(header[header.find(b"\n", start) : position])
    return parts


@cache
def _text(builtins: str | None) -> bytes | None:
    if builtins is None:
        return None
    try:
        with open(builtins, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            place = data.rfind(b"#ifndef " + _MINIMAL)
            header = data[data.rfind(b"\0", 0, place) + 1 : data.find(b"\0", place)]
            return header.replace(b"\\\n", b"") if place >= 0 else None
    except (OSError, ValueError):
        return None
