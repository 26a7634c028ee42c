"""The ways in which a remainder could tell that it is an included file. Such a job is compiled plainly.

One difference is let through: NVRTC warns of unused names at file scope only in the main file.
"""

import os
import re
from collections.abc import Mapping, Sequence
from itertools import starmap

from . import scanner
from .flag_table import CHECKPOINT
from .flags import Flag, parse, values
from .scanner import spliced
from .wire import Compile, to_c

# Each has a word that spares most texts the pattern. A macro can carry these from anywhere into the remainder.
_ANYWHERE = (
    (b"INCLUDE_LEVEL", rb"INCLUDE_LEVEL", "reads __INCLUDE_LEVEL__"),
    (b"LEVEL__", rb"\b_?LEVEL__", "may paste __INCLUDE_LEVEL__"),
    (b"__INCLUDE", rb"__INCLUDE_?\b", "may paste __INCLUDE_LEVEL__"),
    (b"diag_", rb"diag_(?:error|\s*##)", "may make errors of the warnings that a checkpoint lacks"),
    (b"has_include", rb'define[ \t].*has_include\s*\(\s*"', "has a macro that looks for a file beside the source"),
    (b"system_header", rb"define[ \t].*system_header", "has a macro that makes a system header"),
)
_IN_REMAINDER = {
    rb"system_header|hdrstop": "a pragma that means something else in a header",
    rb"include_next|(?:#|\*/)\s*import\b": "an #include_next or #import",
    rb"(?i:has_include)\w*\s*\(\s*[^<\s]": "a __has_include without angle brackets",
    rb'(?:#|\*/)\s*include\b(?![ \t]*[<"])': "an include whose file is not written out",
    rb"^[ \t]*#[ \t]*\d": 'a line marker of the form # 1 "file"',
    rb"%:|\?\?=": "a digraph or trigraph for #",
    rb"\xff": "the byte 0xFF",  # it ends a source in memory, but not a file
    rb"\\\s*\Z": "a backslash at the very end",
    # It could call a macro whose name ends the prefix.
    rb"\A(?s:\s|\\\n|//[^\n]*\n|/\*(?:(?!\*/).)*\*/)*\(": "an opening parenthesis right after an include",
}
_ANY_IN_REMAINDER = b"(?m)" + b"|".join(b"(%s)" % form for form in _IN_REMAINDER)
# A source that ends in the middle of something fails either way, but NVRTC adds lines of its own to the main file.
_UNFINISHED = r"for this directive is missing|unclosed at end|improperly terminated|raw string|hdrstop"
_QUOTES_AN_ANCHOR = r'include[ \t]*"/'


def flag_obstacle(flags: Sequence[Flag]) -> str | None:
    for flag in flags:
        numbers = {number.lstrip("0") for number in re.findall(r"\w+", flag.value)}
        if (flag.name == "warning-as-error" and "all-warnings" in flag.value) or (
            flag.name == "diag-error" and (numbers & {"177", "550"} or not all(map(str.isdigit, numbers)))
        ):
            return f"{' '.join(flag.words)} makes errors of the warnings that a checkpoint lacks"
        if CHECKPOINT not in flag.facts.safe:
            return f"checkpoints are not used with {' '.join(flag.words)}"
    return None


def text_obstacle(name: str, text: bytes) -> str | None:
    text = spliced(text)
    return next((f"{name} {does}" for word, form, does in _ANYWHERE if word in text and re.search(form, text)), None)


def header_obstacle(texts: Mapping[str, bytes]) -> str | None:
    return next(filter(None, starmap(text_obstacle, texts.items())), None)


def header_text(job: Compile, path: str) -> bytes:
    """Empty if it cannot be read, which the list of dependencies notices."""
    if path in job.headers:
        return job.headers[path]
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            return file.read(os.fstat(file.fileno()).st_size)
    except (OSError, ValueError):
        return b""


def depends_on_main_file(remainder: bytes) -> tuple[str, int] | None:
    """The first construct that could tell, and how many lines come before it."""
    for text in (remainder, spliced(remainder)):
        if match := re.search(_ANY_IN_REMAINDER, text):
            construct = list(_IN_REMAINDER.values())[match.groups().index(match[0])]
            return construct, text.count(b"\n", 0, match.end() - 1)
    return None


def can_be_swept(name: str, text: bytes) -> bool:
    """Whether an in-memory header means the same when a fork reads it from a file, as it reads a remainder."""
    return fits_a_line_marker(name) and b"include" not in spliced(text) and not depends_on_main_file(text)


def fits_a_line_marker(name: str) -> bool:
    return bool(name) and name.isascii() and name.isprintable() and not set(name) & set('"\\?')


def log_differs(log: str) -> bool:
    return re.search(f"{_UNFINISHED}|{_QUOTES_AN_ANCHOR}", log) is not None


def anchored(job: Compile, remainder: bytes) -> bytes | None:
    """The remainder with full paths for the headers beside the source, or None if that would not be the same.

    NVRTC looks for a quoted include beside the file that holds it, and a remainder's folder is /proc/self/fd.
    """
    if b"include" not in spliced(remainder) or values(parse(job.flags), "no-source-include"):
        return remainder
    mentioned = [operand for operand in scanner.operands(remainder) if _beside(job, operand)]
    if not mentioned:
        return remainder
    paths = [(operand, span, path) for operand, span in scanner.includes(remainder) if (path := _beside(job, operand))]
    # Any other mention lies in a comment or a literal, unless we have misread the text.
    if [operand for operand, _, _ in paths] != mentioned or scanner.readable_length(remainder) < len(remainder):
        return None
    for _, span, path in reversed(paths):
        if not (path.startswith("/") and os.path.isfile(path)) or path != os.path.normpath(path):
            return None
        remainder = remainder[: span.start] + to_c(path) + remainder[span.stop :]
    return remainder


def beside(job: Compile, text: bytes) -> tuple[str, ...]:
    """What the quoted includes in a part of the source find in the source's folder."""
    return tuple(filter(None, (_beside(job, operand) for operand in scanner.operands(text))))


def _beside(job: Compile, operand: str) -> str | None:
    """Where a quoted include leads in a plain compile, if it may lead elsewhere from another folder."""
    if operand[0] != '"' or (name := operand[1:]).startswith("/") or name in job.headers:
        return None
    path = job.name[: job.name.rfind("/") + 1] + name  # with every slash, as NVRTC spells it
    places = os.path.join(job.directory, path), f"/proc/self/fd/{name}"
    return path if path in job.headers or any(map(os.path.lexists, places)) else None
