"""Where a source can be cut into a prefix, which a checkpoint parses, and a remainder. Only text; no I/O.

A cut lies after each include that is outside comments and parentheses. If the include is in a conditional, the cut lies
after the `#endif`, unless NVRTC is known to take that branch. Reading stops at anything that only a real preprocessor
could follow. A misreading cannot change a result, since `traps` has NVRTC confirm each cut.

A cut is *portable* if only directives, comments and aliases come before it. Such a prefix puts neither the source's
name nor its line numbers into the program, so jobs with other names and other comments can share it. An *alias* is a
line like `typedef float X;`, which CuPy puts between its includes. It is read here as if it were a directive.
"""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple

from . import scanner
from .flags import Flag, parse, values
from .wire import Compile, to_c

_LONGEST = 1 << 20

_OBJECT_LIKE = rb"(\w+)((?:[ \t].*)?)"
# Text that means the same in a flag, in a #define and in a name expression, and that NVRTC never warns of.
_SIMPLE = rb"""(?:[\w \t(){}\[\]<>,.:;+\-*&|^~!=]|%(?!:)|\?(?!\?)|/(?![/*])|"[^"\\?\n\x80-\xff]*")*"""
_TAKEN = rb"(?:ifdef |if (?:defined[ (]*)?)__CUDACC(?:_RTC)?__[ )]*"
_GUARD = rb"(?:ifndef |if ! ?defined[ (]*)(\w+)[ )]*\ndefine \1(?: 1)?"
# Comments that NVRTC never warns of.
_COMMENTS = rb"(?:[ \t\n]|//(?:[^\n\\\xff]|\\.)*\n|/\*(?:(?!\*/|/\*)[^\\\xff]|\\.)*\*/)*"
_ALIAS = rb"typedef((?: \w+)+ [A-Za-z]\w*);\n"
_KEYWORDS = {b"typedef", *b"bool char short int long signed unsigned float double".split()}
# Directives that expand no macro.
_MOVABLE = rb"""(?x) include\ ?[<"].* | (?:typedef|define|undef|ifdef|ifndef|else|endif|error|warning)\b.*
  | (?:el)?if\ (?:defined[ (]+\w+\b|__CUDACC_RTC__\b|[ ()!&|01])* | pragma\ once"""
_FIXED = rb"(?:if|elif|pragma) .*"  # these may expand a macro to their own line's number, so they must keep it


class Macro(NamedTuple):
    """An object-like macro with a simple value, or an alias of a built-in type, whose value is its declaration."""

    name: str
    value: bytes
    start: int  # of the value in the source; -1 in a flag
    is_alias: bool = False

    def replaced(self, value: bytes) -> "Edit":
        """Makes it a macro with this value."""
        return Edit(self.start, self.start + len(self.value), to_c(f"#define {self.name}") * self.is_alias + value)


class Edit(NamedTuple):
    start: int
    end: int
    text: bytes


class Cut(NamedTuple):
    end: int
    line: int  # the next line's number, after any #line
    file: bytes | None  # if a #line has named one
    operand: bytes  # of the last include, with its brackets or quotes
    depth: int = 0  # of the conditionals that are open
    portable: bool = True


class Shape(NamedTuple):
    cuts: tuple[Cut, ...]
    macros: tuple[Macro, ...]
    portable_edits: tuple[Edit, ...]  # these take the comments out of a portable prefix, and test its aliases
    portable_end: int  # of the last directive that could be in a portable prefix


def shape_of(job: Compile) -> Shape:
    return shape(job.source, pre_included=bool(values(parse(job.flags), "pre-include")))


def shape(source: bytes, *, pre_included: bool) -> Shape:
    """With a `--pre-include`, even the empty prefix has includes."""
    last = source.rfind(b"include", 0, _LONGEST)
    if last >= 0 and re.search(rb"#[ \t]*if", source[:last]):
        last = max(last, source.rfind(b"endif", 0, _LONGEST))
    found = _shape(source[: (source.find(b"\n", last) + 1 or last) if last >= 0 else 0])
    return found._replace(cuts=(Cut(0, 1, None, b""),) * pre_included + found.cuts)


def pieces(source: bytes, cuts: Iterable[Cut], edits: Iterable[Edit]) -> Iterator[bytes]:
    """The edited text from each cut to the next."""
    position, waiting = 0, sorted(edits, reverse=True)
    for cut in cuts:
        parts: list[bytes] = []
        while waiting and waiting[-1].start < cut.end:
            edit = waiting.pop()
            parts += source[position : edit.start], edit.text
            position = edit.end
        yield b"".join([*parts, source[position : cut.end]])
        position = cut.end


def flag_macro(flag: Flag) -> Macro | None:
    name, equals, value = flag.value.partition("=")
    text = to_c(value) if equals else b"1"
    return Macro(name, text, -1) if flag.name == "define-macro" and _may_move(to_c(name), text) else None


def has_slots(job: Compile) -> bool:
    """Whether its name expressions can vary between the jobs of one checkpoint."""
    return all(each.strip() and is_simple(to_c(each)) for each in job.name_expressions)


def refuse_macros(alias: bytes) -> bytes:
    """Lines that fail if a word of the alias is a macro, which could expand to `__FILE__`, or to another type later."""
    words = sorted(_KEYWORDS.union(re.findall(rb"\w+", alias)))  # so the lines are the same for all built-in types
    return b"#if %s\n#error\n#endif\n" % b" || ".join(b"defined " + word for word in words)


def is_simple(text: bytes) -> bool:
    return b"__VA_" not in text and re.fullmatch(_SIMPLE, text) is not None


def _may_move(name: bytes, value: bytes) -> bool:
    """The compiler may read a reserved name without expanding it, so such a macro must stay."""
    return re.fullmatch(rb"(?!defined$)[A-Za-z]\w*", name) is not None and is_simple(value)


@lru_cache(maxsize=8)
def _shape(text: bytes) -> Shape:
    text = text[: scanner.readable_length(text)]
    directives = list(_with_aliases(text))
    edits, portable_end = _portable_part(text, directives)
    has_guard = _has_guard(directives)
    cuts, macros = [], []
    line, file, position, parentheses = 1, None, 0, 0
    taken, operand = 0, b""  # the open conditionals that are known to be taken, and the include that awaits a cut
    for each in directives:
        line, position = line + text.count(b"\n", position, each.end), each.end
        parentheses += each.code.count(b"(") - each.code.count(b")")
        written = text[each.start : each.start + len(each.rest)]
        taken = min(taken, each.depth)
        operand = written if each.name == b"include" else operand
        if each.name == b"line" or each.name.isdigit():
            marker = re.fullmatch(rb'([1-9]\d{0,8})(?:[ \t]+"([^"\\]+)")?', written)
            if each.depth or each.name != b"line" or not marker:
                break
            line, file = int(marker[1]), marker[2] or file
        elif each.depth > taken:
            continue
        elif (has_guard and each is directives[0]) or re.fullmatch(_TAKEN, _spelled(each)):
            taken += 1
        elif each.name in (b"include", b"endif"):
            if operand and not parentheses:
                cuts.append(Cut(each.end, line, file, operand, taken, each.end <= portable_end))
            operand = b""
        elif each.name == b"typedef" and each.end <= portable_end and _KEYWORDS.issuperset(each.rest.split()[:-1]):
            macros.append(Macro(each.rest.split()[-1].decode(), text[each.sign : each.end - 1], each.sign, True))
        elif each.name == b"define" and (parts := re.fullmatch(_OBJECT_LIKE, written)) and _may_move(*parts.groups()):
            macros.append(Macro(parts[1].decode(), parts[2], each.start + parts.end(1)))
    return Shape(tuple(cuts), tuple(macros), tuple(edits), portable_end)


def _with_aliases(text: bytes) -> Iterator[scanner.Directive]:
    position = depth = 0
    for each in scanner.directives(text):
        code = each.code
        while alias := re.compile(_ALIAS).match(text, sign := position + len(code) - len(code.lstrip())):
            before, code = code[: sign - position], code[alias.end() - position :]
            yield scanner.Directive(b"typedef", alias[1], sign, alias.start(1), position := alias.end(), depth, before)
        if each.name == b"typedef":  # a `#typedef` must not pass for an alias
            return
        yield each._replace(code=code)
        position, depth = each.end, each.depth_after


def _has_guard(directives: list[scanner.Directive]) -> bool:
    """A macro's default value looks the same, but has no include in it."""
    inside = takewhile(lambda each: each.depth, directives[1:])
    is_spelled_so = re.fullmatch(_GUARD, b"\n".join(map(_spelled, directives[:2]))) is not None
    return is_spelled_so and any(each.name == b"include" for each in inside)


def _portable_part(text: bytes, directives: Iterable[scanner.Directive]) -> tuple[list[Edit], int]:
    """A shape's `portable_edits` and `portable_end`."""
    edits, position, lines_dropped = [], 0, 0
    for each in directives:
        gap, spelled = text[position : each.sign], _spelled(each)
        is_movable = re.fullmatch(_MOVABLE, spelled)
        if not (re.fullmatch(_COMMENTS, gap) and (is_movable or re.fullmatch(_FIXED, spelled))):
            break
        test = refuse_macros(spelled) if each.name == b"typedef" else b""
        lines_dropped += gap.count(b"\n") - test.count(b"\n")
        if (lines_kept := 0 if is_movable else lines_dropped) < 0:
            break
        edits.append(Edit(position, each.sign, test + b"\n" * lines_kept))
        tail = text[each.start + len(each.rest) : each.end]
        if each.name == b"include" and tail.count(b"\n") == 1 and re.fullmatch(_COMMENTS, tail):
            edits.append(Edit(each.end - len(tail), each.end - 1, b""))
        position, lines_dropped = each.end, lines_dropped - lines_kept
    return edits, position


def _spelled(directive: scanner.Directive) -> bytes:
    return b" ".join((directive.name, *directive.rest.split()))
