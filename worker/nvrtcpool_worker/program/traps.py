"""The texts that a checkpoint compiles, and what their logs say about the swept parts. No I/O.

The *stub* is a job's prefix, followed by an include of the gate. Within it each swept macro is a trap, whose expansion
is an error that no pragma or flag can suppress, also through pasting or stringifying. `#ifdef` sees it defined, as it
should. So a stub without errors has left NVRTC as any values would have, and a remainder can begin by defining them.

A swept alias becomes such a macro, and is declared only in the remainder. No header may ask whether it is defined.

A swept header is a trap too. In a fork, it includes a file that holds the job's own text.

If the name is swept, the prefix loses its comments, and goes by a name of ours. So a log or an output that refers to a
line of the prefix shows it.

Two jobs may share a checkpoint only if their stubs are equal. `renaming` has the conditions for another name.
"""

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from ..common import prefix, scanner
from ..common.flags import parse
from ..common.wire import GATE, GATE_FD, NAME, Compile, header_part, to_c

OURS = "__nvrtcpool_"
PREFIX_NAME = f"{OURS}prefix"


class Split(NamedTuple):
    stub: Compile
    opening: bytes  # what goes before the remainder: the swept macros, the name expressions and the open conditionals
    remainder: bytes
    headers: dict[int, bytes]  # the text of each swept header, by the descriptor that a fork puts it behind
    slots: dict[str, str]  # the macro that stands for each name expression
    cuts: tuple[prefix.Cut, ...]  # up to and including the chosen cut
    aliases: tuple[prefix.Macro, ...]  # that are swept


def split(job: Compile, index: int, swept: Collection[str]) -> Split:
    flags = parse(job.flags)
    shape = prefix.shape_of(job)
    cut, words = shape.cuts[index], []
    is_portable = NAME in swept and cut.portable
    moved = [each for each in shape.macros if each.name in swept and each.start < cut.end]
    moved = [each for each in moved if is_portable or not each.is_alias]
    text = _stub_text(job.source, cut, moved, shape.portable_edits if is_portable else None)
    for flag in flags:
        if (macro := prefix.flag_macro(flag)) and macro.name in swept:
            words.append(f"-D{macro.name}={_trap(macro.name)}")
            moved.append(macro)
        else:
            words += flag.words
    for name in macros_in(swept):
        # The trap expands to `uses_X(` inside a macro argument. Arguments are expanded in isolation, so the `)` never
        # comes, and NVRTC reports an error that names X.
        words += f"-D{OURS}same_{name}(x)=x", f"-D{OURS}open_{name}={OURS}uses_{name}(", f"-D{OURS}uses_{name}(a,b)="
    headers = dict(enumerate((name for name in job.headers if header_part(name) in swept), GATE_FD + 1))

    # NVRTC instantiates the expressions in the order of their text, and so must the slots.
    ordered = sorted(set(job.name_expressions)) if prefix.has_slots(job) else []
    slots = {expression: f"{OURS}name_{number:06}" for number, expression in enumerate(ordered)}
    lines = [_marker(1, to_c(PREFIX_NAME)), *map(_restored, moved)]
    lines += (to_c(f"#define {slot} {expression}\n") for expression, slot in slots.items())
    lines += to_c(f"#define {OURS}forked\n"), b"#if 1\n" * cut.depth, _marker(cut.line, cut.file or to_c(job.name))
    stub = job._replace(
        source=text,
        headers=job.headers | {name: _header_trap(descriptor) for descriptor, name in headers.items()},
        flags=tuple(words),
        name_expressions=tuple(slots.values()) or job.name_expressions,
        track=True,
        submitted_ns=0,
        why_plain="",
        failed=(),
        pch=False,
    )
    texts = {descriptor: _marker(1, to_c(name)) + job.headers[name] for descriptor, name in headers.items()}
    aliases = tuple(each for each in moved if each.is_alias)
    return Split(stub, b"".join(lines), job.source[cut.end :], texts, slots, shape.cuts[: index + 1], aliases)


def macros_in(swept: Iterable[str]) -> list[str]:
    return sorted(filter(str.isidentifier, swept))


def probe(swept: Iterable[str]) -> bytes:
    """A remainder that ends the compile at once, with a further error for each trap that a header has replaced."""
    checks = (
        f"#undef {OURS}open_{name}\n#define {OURS}open_{name} {number}\n"
        f"#if {name} != {number}\n@ {OURS}uses_{name}\n#endif\n"
        for number, name in enumerate(swept, 1_618_033_988)
    )
    return to_c(f"{''.join(checks)}#error {OURS}end\n")


def is_clean(probe_log: str) -> bool:
    """NVRTC words its last line otherwise if there were ordinary errors too."""
    return f"{OURS}end" in probe_log and re.search(r"(?m)^1 catastrophic error detected", probe_log) is not None


def sprung(log: str, swept: Collection[str]) -> dict[str, str]:
    """The swept macros and headers that the log shows to be used or redefined, each with the first file that does."""
    headers = re.findall(rf"(?m)^(.+?)\(\d+\): .*{OURS}included", log)
    found = {header_part(name): name for name in headers if header_part(name) in swept}
    for file, name in re.findall(
        rf'(?m)^(.+?)\(\d+\): .*(?:"{OURS}uses_|redefinition of macro "|\n *@ {OURS}uses_)(\w+)', log
    ):
        if name in swept:
            found.setdefault(name, file)
    return found


def evident_uses(text: bytes, swept: Collection[str], *, in_conditionals: bool = False) -> list[str]:
    """The swept macros that stand in a header's own code, by default outside every conditional but its guard.

    This only spares a checkpoint the parsing that would end in a trap.
    """
    if not (mentioned := [name for name in swept if to_c(name) in text]):
        return []
    lines = list(scanner.directives(text + b"\n#\n"))
    guarded = [each.name for each in lines[:2]] == [b"ifndef", b"define"] and lines[0].rest not in map(to_c, swept)
    code, depth = [], 0
    deepest = limit = len(lines) if in_conditionals else guarded
    for each in lines:
        code += [each.code] * (depth <= limit)
        limit = deepest if each.depth <= limit else limit
        code += [each.rest] * (each.depth <= limit and each.name in (b"if", b"undef"))
        limit = min(limit, each.depth) if each[:2] == (b"if", b"0") else limit
        depth = each.depth_after
    words = set(re.findall(rb"defined[\s(]*\w+|\w+", b"\n".join(code)))
    return [name for name in mentioned if to_c(name) in words]


def tested_names(text: bytes) -> set[bytes]:
    """The names of which the text may ask whether they are macros."""
    return set(
        re.findall(rb"(?s)def(?:ined|(?<=ifdef)|(?<=ifndef))\b(?:[\s(]|/\*.*?\*/)*(?=(\w+))", scanner.spliced(text))
    )


def _restored(swept: prefix.Macro) -> bytes:
    name, value = to_c(swept.name), swept.value
    definition = prefix.refuse_macros(value) + value if swept.is_alias else b"#define %s %s" % (name, value)
    return b"#undef %s\n%s\n" % (name, definition)


def _stub_text(
    source: bytes, cut: prefix.Cut, moved: Iterable[prefix.Macro], portable: Iterable[prefix.Edit] | None
) -> bytes:
    traps = [macro.replaced(to_c(f" {_trap(macro.name)}")) for macro in moved]
    (text,), line = prefix.pieces(source, [cut], [*traps, *(portable or ())]), cut.line
    if portable is not None:
        text, line = _marker(1, to_c(PREFIX_NAME)) + text, text.count(b"\n") + 1
    text += to_c(f'#if __LINE__ != {line}\n#error {OURS}misread\n#endif\n#include "{GATE}"\n')
    return text + b"#endif\n" * cut.depth


def _marker(line: int, name: bytes) -> bytes:
    return b'#line %d "%s"\n' % (line, name)


def _header_trap(descriptor: int) -> bytes:
    return to_c(f'#ifndef {OURS}forked\n#error {OURS}included\n#endif\n#include "/proc/self/fd/{descriptor}"\n')


def _trap(name: str) -> str:
    return f"{OURS}same_{name}({OURS}open_{name})"
