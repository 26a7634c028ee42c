"""Where a source can be cut into a prefix, which a checkpoint parses, and a remainder. Only text; no I/O.

Any line can end a prefix. The cuts most worth trying lie after the includes. If an include is in a conditional, its
cut lies after the `#endif`, unless NVRTC is known to take that branch. A misreading cannot change a result: a cut
is exact wherever it lies, and `traps` has NVRTC confirm each cut at which macros are defined.

A cut is *portable* if only directives, comments and aliases come before it. Such a prefix puts neither the source's
name nor its line numbers into the program, so jobs with other names and other comments can share it. An *alias* is a
line like `typedef float X;`, which CuPy puts between its includes. It is read here as if it were a directive.

Cuts are numbered so that jobs with other comments agree: first the portable ones, and then those of the later lines.
"""

import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from functools import lru_cache
from io import BytesIO
from itertools import accumulate, islice, takewhile
from typing import NamedTuple

from . import scanner
from .flags import Flag, parse, values
from .wire import Compile, to_c

# How much of a source is read closely. Beyond that, no macro is swept, and only the last include is found.
_MAX_BYTES, _MAX_DIRECTIVES = 64 << 10, 256
_CLOSE_CUTS, _CUT_BYTES = 1024, 1024  # so many lines have a cut each; later cuts lie so far apart, to save time

_INCLUDE = rb"\n[ \t]*#[ \t]*include[ \t]*(\S+).*(?=\n)"
_OBJECT_LIKE = rb"(\w+)((?:[ \t].*)?)"
# Text that means the same in a flag and in a #define, and that NVRTC never warns of.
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
        """The edit that gives the macro this value in the source. An alias is turned into a `#define`."""
        text = to_c(f"#define {self.name}") + value if self.is_alias else value
        return Edit(self.start, self.start + len(self.value), text)


class Edit(NamedTuple):
    """A replacement of `source[start:end]` with `text`."""

    start: int
    end: int
    text: bytes


class Shape(NamedTuple):
    """Where a source can be cut, and what comes before its cuts."""

    ends: list[int]  # of the prefix, at each cut
    portable: int  # how many of the cuts are. The first has an empty prefix
    includes: dict[int, bytes]  # the cuts after includes, each with the operand. A --pre-include has the first cut
    macros: list[Macro]
    portable_edits: list[Edit]  # these take the comments out of a portable prefix, and test its aliases
    portable_end: int  # of the last directive that could be in a portable prefix


def shape_of(job: Compile) -> Shape:
    """Finds a job's cuts, and the includes and macros that come before them."""
    last = (source := job.source).rfind(b"include", 0, _MAX_BYTES)
    if last >= 0 and re.search(rb"#[ \t]*if", source[:last]):
        last = max(last, source.rfind(b"endif", 0, _MAX_BYTES))
    found, macros, edits, portable_end = _read(source[: (source.find(b"\n", last) + 1 or last) if last >= 0 else 0])
    operands = ({0: b""} if values(parse(job.flags), "pre-include") else {}) | found
    read = max((portable_end, *operands))
    operands |= {read + match.end(): match[1] for match in list(re.finditer(_INCLUDE, b"\n" + source[read:]))[-1:]}
    portable = [0, *(end for end in found if end <= portable_end)]
    later = [*accumulate(map(len, islice(BytesIO(source[portable[-1] :]), _CLOSE_CUTS)), initial=portable[-1])]
    while end := source.find(b"\n", later[-1] + _CUT_BYTES) + 1:
        later.append(end)
    ends = sorted({*portable, *later, *operands})
    includes = {bisect_left(ends, end): operand for end, operand in operands.items()}
    return Shape(ends, len(portable), includes, macros, edits, portable_end)


def pieces(source: bytes, ends: Iterable[int], edits: Iterable[Edit]) -> Iterator[bytes]:
    """Applies the edits to the source, and yields the text in pieces that stop at each of `ends`."""
    position, waiting = 0, sorted(edits, reverse=True)
    for end in ends:
        text = b""
        while waiting and waiting[-1].start < end:
            edit = waiting.pop()
            text, position = text + source[position : edit.start] + edit.text, edit.end
        yield text + source[position:end]
        position = end


def flag_macro(flag: Flag) -> Macro | None:
    """The macro that a -D flag defines, if it is simple enough to be swept. None for any other flag."""
    name, equals, value = flag.value.partition("=")
    text = to_c(value) if equals else b"1"
    return Macro(name, text, -1) if flag.name == "define-macro" and _may_move(to_c(name), text) else None


def refuse_macros(alias: bytes) -> bytes:
    """Makes preprocessor lines that fail the compile if any word of the alias is a macro.

    Such a macro could expand to `__FILE__`, or to another type later.
    """
    words = sorted(_KEYWORDS.union(re.findall(rb"\w+", alias)))  # so the lines are the same for all built-in types
    return b"#if %s\n#error\n#endif\n" % b" || ".join(b"defined " + word for word in words)


def _may_move(name: bytes, value: bytes) -> bool:
    """Whether a macro's definition may move to after the cut, which needs a simple value and an ordinary name.

    The compiler may read a reserved name without expanding it, so such a macro must stay.
    """
    is_simple = b"__VA_" not in value and re.fullmatch(_SIMPLE, value) is not None
    return is_simple and re.fullmatch(rb"(?!defined$)[A-Za-z]\w*", name) is not None


@lru_cache(maxsize=8)
def _read(text: bytes) -> tuple[dict[int, bytes], list[Macro], list[Edit], int]:
    """Reads the directives at the start of a source.

    Returns each include's operand, by where its cut lies, and the last three fields of a `Shape`.
    """
    text = text[: scanner.readable_length(text)]
    directives = list(islice(_with_aliases(text), _MAX_DIRECTIVES))
    edits, portable_end = _portable_part(text, directives)
    # A macro's default value looks like a guard, but has no include in it.
    guarded = (directive.name for directive in takewhile(lambda directive: directive.depth, directives[1:]))
    has_guard = re.fullmatch(_GUARD, b"\n".join(map(_spelled, directives[:2]))) and b"include" in guarded
    includes, macros = {}, []
    taken, operand = 0, b""  # the open conditionals that are known to be taken, and the include that awaits a cut
    for directive in directives:
        written = text[directive.start : directive.start + len(directive.rest)]
        taken = min(taken, directive.depth)
        operand = written if directive.name == b"include" else operand
        if directive.depth > taken:
            continue
        if (has_guard and directive is directives[0]) or re.fullmatch(_TAKEN, _spelled(directive)):
            taken += 1
        elif operand and directive.name in (b"include", b"endif"):
            includes[directive.end], operand = operand, b""
        elif (
            directive.name == b"typedef"
            and directive.end <= portable_end
            and _KEYWORDS.issuperset(directive.rest.split()[:-1])
        ):
            macros.append(
                Macro(
                    directive.rest.split()[-1].decode(), text[directive.sign : directive.end - 1], directive.sign, True
                )
            )
        elif (
            directive.name == b"define"
            and (parts := re.fullmatch(_OBJECT_LIKE, written))
            and _may_move(*parts.groups())
        ):
            macros.append(Macro(parts[1].decode(), parts[2], directive.start + parts.end(1)))
    return includes, macros, edits, portable_end


def _with_aliases(text: bytes) -> Iterator[scanner.Directive]:
    """Yields the text's directives in order, and among them each alias as a directive named `typedef`."""
    position = depth = 0
    for directive in scanner.directives(text):
        code = directive.code
        while alias := re.compile(_ALIAS).match(text, sign := position + len(code) - len(code.lstrip())):
            before, code = code[: sign - position], code[alias.end() - position :]
            yield scanner.Directive(b"typedef", alias[1], sign, alias.start(1), position := alias.end(), depth, before)
        if directive.name == b"typedef":  # a `#typedef` must not pass for an alias
            return
        yield directive._replace(code=code)
        position, depth = directive.end, directive.depth_after


def _portable_part(text: bytes, directives: Iterable[scanner.Directive]) -> tuple[list[Edit], int]:
    """Finds how far a prefix can be portable. Returns a shape's `portable_edits` and `portable_end`."""
    edits, position, lines_dropped = [], 0, 0
    for directive in directives:
        gap, spelled = text[position : directive.sign], _spelled(directive)
        is_movable = re.fullmatch(_MOVABLE, spelled)
        if not (re.fullmatch(_COMMENTS, gap) and (is_movable or re.fullmatch(_FIXED, spelled))):
            break
        test = refuse_macros(spelled) if directive.name == b"typedef" else b""
        lines_dropped += gap.count(b"\n") - test.count(b"\n")
        if (lines_kept := 0 if is_movable else lines_dropped) < 0:
            break
        edits.append(Edit(position, directive.sign, test + b"\n" * lines_kept))
        tail = text[directive.start + len(directive.rest) : directive.end]
        if directive.name == b"include" and tail.count(b"\n") == 1 and re.fullmatch(_COMMENTS, tail):
            edits.append(Edit(directive.end - len(tail), directive.end - 1, b""))
        position, lines_dropped = directive.end, lines_dropped - lines_kept
    return edits, position


def _spelled(directive: scanner.Directive) -> bytes:
    """The directive without its `#`, and with single spaces between its words."""
    return b" ".join((directive.name, *directive.rest.split()))
