"""The texts that a checkpoint compiles, and what their logs say about the swept parts. No I/O.

The *stub* is a job with only the prefix of its source, and with its swept headers empty. Two jobs may share a
checkpoint only if their stubs are equal. If no macro and no name is swept, a fork's text is its job's, byte for byte.

In the stub each swept macro is a trap, whose expansion is an error that no pragma or flag can suppress, also through
pasting or stringifying. `#ifdef` sees it defined, as it should. So a stub without errors has left NVRTC as any values
would have, and a fork can define them in an *opening* before its remainder.

A swept alias becomes such a macro, and is declared only in the opening. No header may ask whether it is defined.

If the name is swept, the prefix loses its comments, and goes by a name of ours. So a log or an output that refers to a
line of the prefix shows it. `renaming` has the conditions for another name.
"""

import re
from collections.abc import Collection, Iterable
from itertools import accumulate, pairwise
from typing import NamedTuple

from ...common import prefix, scanner
from ...common.flags import parse
from ...common.printed import NAME_MAP
from ...common.wire import NAME, Compile, header_part, to_c
from .texts import headers_of, slots_for

OURS = "__nvrtcpool_"
PREFIX_NAME = f"{OURS}prefix"
_OUR_NUMBERS = 1_618_030_000  # from here on: the opening's lines, and a probe's values
MARKS = OURS, str(_OUR_NUMBERS)[:6]  # by which a log shows that it quotes or numbers a line of ours


class Split(NamedTuple):
    """A job divided at a cut, into what a checkpoint compiles and what a fork adds."""

    stub: Compile
    opening: bytes  # what goes before the remainder: the swept macros, and a #line that undoes their lines
    remainder: bytes
    headers: list[str]  # that are swept, and the one with the name expressions
    aliases: tuple[prefix.Macro, ...]  # that are swept
    is_portable: bool  # whether the stub is free of the job's name and comments


def split(job: Compile, cut: int, swept: Collection[str], line: int = 0) -> Split:
    """Divides a job at a cut, and puts a trap in the place of each swept macro.

    `line` is the number that NVRTC gives the line after the stub, which a `#line` in the stub can make any number.
    """
    shape, words = prefix.shape_of(job), []
    end, is_portable = shape.ends[: cut + 1][-1], NAME in swept and cut < shape.portable
    moved = [macro for macro in shape.macros if macro.name in swept and macro.start < end]
    moved = [macro for macro in moved if is_portable or not macro.is_alias]
    edits = [macro.replaced(to_c(f" {_trap(macro.name)}")) for macro in moved]
    (text,) = prefix.pieces(job.source, [end], [*edits, *(shape.portable_edits if is_portable else ())])
    for flag in parse(job.flags):
        if (macro := prefix.flag_macro(flag)) and macro.name in swept:
            words.append(f"-D{macro.name}={_trap(macro.name)}")
            moved.append(macro)
        else:
            words += flag.words
    for name in macros_in(swept):
        # The trap expands to `uses_X(` inside a macro argument. Arguments are expanded in isolation, so the `)` never
        # comes, and NVRTC reports an error that names X.
        words += f"-D{OURS}same_{name}(x)=x", f"-D{OURS}open_{name}={OURS}uses_{name}(", f"-D{OURS}uses_{name}(a,b)="

    opening = b"".join(map(_restored, moved))
    if is_portable:
        line += job.source.count(b"\n", 0, end) - text.count(b"\n")
        text = to_c(f'#line 1 "{PREFIX_NAME}"\n') + text
        opening += b'#line %d "%s"\n' % (line, to_c(job.name))
    elif opening:
        opening = b"#line %d\n%s#line %d\n" % (_OUR_NUMBERS, opening, line)

    headers = [name for name in headers_of(job) if name == NAME_MAP or header_part(name) in swept]
    texts = text, job.name, job.headers | dict.fromkeys(headers, b""), tuple(slots_for(job.name_expressions).values())
    stub = Compile(*texts, tuple(words), job.toolkit_dirs, job.directory, track=True, verbatim=job.verbatim)
    aliases = tuple(macro for macro in moved if macro.is_alias)
    return Split(stub, opening, job.source[end:], headers, aliases, is_portable)


def cut_for_macros(job: Compile, cut: int) -> int:
    """Finds the last cut, up to this one, at which macros can be defined: outside comments and parentheses."""
    ends = prefix.shape_of(job).ends[: cut + 1]
    code = re.sub(rb"(?m)^[ \t]*#.*", lambda line: b" " * len(line[0]), scanner.blanked(job.source[: ends[-1]]))
    depths = accumulate(code.count(b"(", *piece) - code.count(b")", *piece) for piece in pairwise(ends))
    return max([0, *(at for at, depth in enumerate(depths, 1) if not depth and code.endswith(b"\n", 0, ends[at]))])


def macros_in(swept: Iterable[str]) -> list[str]:
    """The macros and aliases among the swept parts."""
    return sorted(filter(str.isidentifier, swept))


def probe(macros: Iterable[str]) -> bytes:
    """Makes the probe's remainder, which ends the compile at once, but only if its first line is read as a directive.

    It gives a further error for each trap that a header has replaced.
    """
    checks = (
        f"#undef {OURS}open_{name}\n#define {OURS}open_{name} {number}\n"
        f"#if {name} != {number}\n@ {OURS}lost_{name}\n#endif\n"
        for number, name in enumerate(macros, _OUR_NUMBERS)
    )
    return to_c(f"#define {OURS}first\n{''.join(checks)}#ifdef {OURS}first\n#error {OURS}end\n#endif\n")


def line_of_probe(log: str, swept: Collection[str]) -> int | None:
    """The number of the probe's first line, or None if the probe's log shows that an opening would not be exact."""
    end = re.search(rf"(?m)^.*\((\d+)\): catastrophic error.*{OURS}end", log)
    # NVRTC words its last line otherwise if there were ordinary errors too.
    if end and re.search(r"(?m)^1 catastrophic error detected", log) and not trapped_macros(log, swept):
        return int(end[1]) + 2 - probe(macros_in(swept)).count(b"\n")
    return None


def trapped_macros(log: str, swept: Collection[str]) -> dict[str, str]:
    """Finds the swept macros that the log shows to be used or redefined.

    Each maps to the first file that does so, or to "" if the log does not say.
    """
    uses = re.findall(rf'(?m)^(.+?)\(\d+\): .*(?:"{OURS}uses_|redefinition of macro ")(\w+)|{OURS}lost_(\w+)', log)
    first_files = {used or lost: file for file, used, lost in reversed(uses)}
    return {name: first_files[name] for _, used, lost in uses if (name := used or lost) in swept}


def evident_uses(text: bytes, swept: Collection[str], *, in_conditionals: bool = False) -> list[str]:
    """Finds the swept macros that a header plainly uses, without compiling it.

    By default it looks only outside every conditional but the header's guard. It may miss a use, since it only spares a
    checkpoint the parsing that would end in a trap.
    """
    if not (mentioned := [name for name in swept if to_c(name) in text]):
        return []
    lines = list(scanner.directives(text + b"\n#\n"))
    guarded = [directive.name for directive in lines[:2]] == [b"ifndef", b"define"] and lines[0].rest not in map(
        to_c, swept
    )
    code, depth = [], 0
    deepest = limit = len(lines) if in_conditionals else guarded
    for directive in lines:
        code += [directive.code] if depth <= limit else []
        limit = deepest if directive.depth <= limit else limit
        code += [directive.rest] if directive.depth <= limit and directive.name in (b"if", b"undef") else []
        limit = min(limit, directive.depth) if directive[:2] == (b"if", b"0") else limit
        depth = directive.depth_after
    words = set(re.findall(rb"defined[\s(]*\w+|\w+", b"\n".join(code)))
    return [name for name in mentioned if to_c(name) in words]


def tested_names(text: bytes) -> set[bytes]:
    """Finds the names that the text may test with `#ifdef`, `#ifndef` or `defined`."""
    test = rb"(?s)def(?:ined|(?<=ifdef)|(?<=ifndef))\b(?:[\s(]|/\*.*?\*/)*(?=(\w+))"
    return set(re.findall(test, scanner.spliced(text)))


def _restored(swept: prefix.Macro) -> bytes:
    """The lines of an opening that replace a trap with the job's real macro or alias."""
    name, value = to_c(swept.name), swept.value
    definition = prefix.refuse_macros(value) + value if swept.is_alias else b"#define %s %s" % (name, value)
    return b"#undef %s\n%s\n" % (name, definition)


def _trap(name: str) -> str:
    """The value of a swept macro in the stub. Expanding it is an error that names the macro."""
    return f"{OURS}same_{name}({OURS}open_{name})"
