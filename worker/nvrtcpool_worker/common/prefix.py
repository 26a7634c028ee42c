"""Where a source can be cut into a prefix, which a checkpoint parses, and a remainder. Only text; no I/O.

A cut lies after each include that is outside comments, conditionals and parentheses. Reading stops at anything that
only a real preprocessor could follow. A misreading cannot change a result, since `traps` has NVRTC confirm each cut.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from . import scanner
from .flags import Flag
from .wire import Compile, to_c

_LONGEST = 1 << 20

_OBJECT_LIKE = rb"(\w+)((?:[ \t].*)?)"
# Text that means the same in a flag, in a #define and in a name expression, and that NVRTC never warns of.
_SIMPLE = rb"""(?:[\w \t(){}\[\]<>,.:;+\-*&|^~!=]|%(?!:)|\?(?!\?)|/(?![/*])|"[^"\\?\n\x80-\xff]*")*"""


class Macro(NamedTuple):
    """An object-like macro with a simple value."""

    name: str
    value: bytes
    start: int  # of the value in the source; -1 in a flag


class Cut(NamedTuple):
    end: int
    line: int  # the next line's number, after any #line
    file: bytes | None  # if a #line has named one
    operand: bytes  # of the include, with its brackets or quotes


class Shape(NamedTuple):
    cuts: tuple[Cut, ...]
    macros: tuple[Macro, ...]


def shape(source: bytes, *, pre_included: bool) -> Shape:
    """With a `--pre-include`, even the empty prefix has includes."""
    last = source.rfind(b"include", 0, _LONGEST)
    cuts, macros = _shape(source[: source.find(b"\n", last) + 1 if last >= 0 else 0])
    return Shape((Cut(0, 1, None, b""),) * pre_included + cuts, macros)


def flag_macro(flag: Flag) -> Macro | None:
    name, equals, value = flag.value.partition("=")
    text = to_c(value) if equals else b"1"
    return Macro(name, text, -1) if flag.name == "define-macro" and _may_move(to_c(name), text) else None


def has_slots(job: Compile) -> bool:
    """Whether its name expressions can vary between the jobs of one checkpoint."""
    return all(each.strip() and is_simple(to_c(each)) for each in job.name_expressions)


def is_simple(text: bytes) -> bool:
    return b"__VA_" not in text and re.fullmatch(_SIMPLE, text) is not None


def _may_move(name: bytes, value: bytes) -> bool:
    """The compiler may read a reserved name without expanding it, so such a macro must stay."""
    return re.fullmatch(rb"(?!defined$)[A-Za-z]\w*", name) is not None and is_simple(value)


@lru_cache(maxsize=8)
def _shape(text: bytes) -> Shape:
    text = text[: scanner.readable_length(text)]
    cuts, macros = [], []
    line, file, position, parentheses = 1, None, 0, 0
    for each in scanner.directives(text):
        line, position = line + text.count(b"\n", position, each.end), each.end
        parentheses += each.code.count(b"(") - each.code.count(b")")
        written = text[each.start : each.start + len(each.rest)]
        if each.name == b"line" or each.name.isdigit():
            marker = re.fullmatch(rb'([1-9]\d{0,8})(?:[ \t]+"([^"\\]+)")?', written)
            if each.depth or each.name != b"line" or not marker:
                break
            line, file = int(marker[1]), marker[2] or file
        elif each.depth:
            continue
        elif each.name == b"include" and not parentheses:
            cuts.append(Cut(each.end, line, file, written))
        elif each.name == b"define" and (parts := re.fullmatch(_OBJECT_LIKE, written)) and _may_move(*parts.groups()):
            macros.append(Macro(parts[1].decode(), parts[2], each.start + parts.end(1)))
    return Shape(tuple(cuts), tuple(macros))
