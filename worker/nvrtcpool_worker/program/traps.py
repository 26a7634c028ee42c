"""The texts that a checkpoint compiles, and what their logs say about the swept macros. No I/O.

The *stub* is a job's prefix, followed by an include of the gate. Within it each swept macro is a trap, whose expansion
is an error that no pragma or flag can suppress, also through pasting or stringifying. `#ifdef` sees it defined, as it
should. So a stub without errors has left NVRTC as any values would have, and a remainder can begin by defining them.

Two jobs may share a checkpoint exactly if their stubs are equal.
"""

import re
from collections.abc import Collection, Iterable
from typing import NamedTuple

from ..common import prefix, scanner
from ..common.flags import parse, values
from ..common.wire import GATE, Compile, to_c

OURS = "__nvrtcpool_"


class Split(NamedTuple):
    stub: Compile
    definitions: bytes  # the swept macros and the name expressions, which go before the remainder
    remainder: bytes
    slots: dict[str, str]  # the macro that stands for each name expression
    cuts: tuple[prefix.Cut, ...]  # up to and including the chosen cut


def split(job: Compile, index: int, swept: Collection[str]) -> Split:
    flags = parse(job.flags)
    cuts, in_source = prefix.shape(job.source, pre_included=bool(values(flags, "pre-include")))
    cut, words, moved = cuts[index], [], []
    for flag in flags:
        if (macro := prefix.flag_macro(flag)) and macro.name in swept:
            words.append(f"-D{macro.name}={_trap(macro.name)}")
            moved.append(macro)
        else:
            words += flag.words
    text = job.source[: cut.end]
    for macro in reversed(in_source):
        if macro.name in swept and macro.start < cut.end:
            text = text[: macro.start] + to_c(f" {_trap(macro.name)}") + text[macro.start + len(macro.value) :]
            moved.append(macro)
    for name in sorted(swept):
        # The trap expands to `uses_X(` inside a macro argument. Arguments are expanded in isolation, so the `)` never
        # comes, and NVRTC reports an error that names X.
        words += f"-D{OURS}same_{name}(x)=x", f"-D{OURS}open_{name}={OURS}uses_{name}(", f"-D{OURS}uses_{name}(a,b)="
    text += to_c(f'#if __LINE__ != {cut.line}\n#error {OURS}misread\n#endif\n#include "{GATE}"\n')

    # NVRTC instantiates the expressions in the order of their text, and so must the slots.
    ordered = sorted(set(job.name_expressions)) if prefix.has_slots(job) else []
    slots = {expression: f"{OURS}name_{number:06}" for number, expression in enumerate(ordered)}
    lines = [b"#undef %s\n#define %s %s\n" % (to_c(each.name), to_c(each.name), each.value) for each in moved]
    lines += (to_c(f"#define {slot} {expression}\n") for expression, slot in slots.items())
    lines.append(b'#line %d "%s"\n' % (cut.line, cut.file or to_c(job.name)))
    stub = job._replace(
        source=text,
        flags=tuple(words),
        name_expressions=tuple(slots.values()) or job.name_expressions,
        track=True,
        submitted_ns=0,
        why_plain="",
        failed=(),
    )
    return Split(stub, b"".join(lines), job.source[cut.end :], slots, cuts[: index + 1])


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
    """The swept macros that the log shows to be used or redefined, each with the first file that does."""
    found: dict[str, str] = {}
    for file, name in re.findall(
        rf'(?m)^(.+?)\(\d+\): .*(?:"{OURS}uses_|redefinition of macro "|\n *@ {OURS}uses_)(\w+)', log
    ):
        if name in swept:
            found.setdefault(name, file)
    return found


def evident_uses(text: bytes, swept: Collection[str]) -> list[str]:
    """The swept macros that stand in a header's own code, outside every conditional but its guard.

    This only spares a checkpoint the parsing that would end in a trap.
    """
    if not (mentioned := [name for name in swept if to_c(name) in text]):
        return []
    lines = list(scanner.directives(text + b"\n#\n"))
    guarded = [each.name for each in lines[:2]] == [b"ifndef", b"define"] and lines[0].rest not in map(to_c, swept)
    code, depth = [], 0
    for each in lines:
        code += [each.code] * (depth <= guarded)
        code += [each.rest] * (each.depth <= guarded and each.name in (b"if", b"undef"))
        depth = each.depth + each.name.startswith((b"if", b"el"))
    words = set(re.findall(rb"defined[\s(]*\w+|\w+", b"\n".join(code)))
    return [name for name in mentioned if to_c(name) in words]


def _trap(name: str) -> str:
    return f"{OURS}same_{name}({OURS}open_{name})"
