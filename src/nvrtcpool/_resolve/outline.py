"""What the pool needs to know of a job to tell which others could share a checkpoint with it.

The hashes here only propose. A fork compares the texts themselves before it compiles.
"""

import os
from array import array
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice
from typing import NamedTuple

from nvrtcpool_worker.common import files, prefix, scanner, wire
from nvrtcpool_worker.common.flag_table import CACHE, SWEEP
from nvrtcpool_worker.common.flags import Flag, parse, search_path, values

from .._cuda.toolkit import Library

PRELUDE_LINES = 500  # that jobs must share, after any includes, for a cut among them to be worth a checkpoint
_MAX_MACROS = 256  # that are swept
_PREFIX = "<prefix>"  # stands for every difference that cannot be swept


class Outline(NamedTuple):
    """`wire` lists the kinds of *part*: the things in which the jobs of one checkpoint may differ."""

    family: int  # equal for jobs that could share their first cut that is worth trying
    prefixes: Sequence[int]  # for each cut, a hash of what comes before it, without the parts' values
    wordings: tuple[int, ...]  # for each cut at which the name can be swept, a hash of it, the comments and the aliases
    values: dict[str, object]  # of each part
    spans: dict[str, range]  # the cuts at which each part can be swept. Before them, the prefix does not have it
    nested: frozenset[str]  # the in-memory headers that the source does not name, and that its includes may well read
    includes: dict[int, bytes]  # the cuts after the includes, each with the operand
    portable_cuts: int  # how many cuts lie before the first line of code
    prelude_cuts: range  # those that lie so far after the includes that they are worth trying too
    has_own_headers: bool  # which, unlike the toolkit's, may well use its macros
    asks_for_pch: bool

    def sweepable(self, cut: int) -> set[str]:
        names = {name for name, span in self.spans.items() if cut in span}
        return names | {wire.NAME} if cut < len(self.wordings) else names

    def differences(self, other: "Outline", cut: int) -> set[str]:
        """The parts in which two jobs differ before the cut."""
        if self.family != other.family or self.prefixes[cut : cut + 1] != other.prefixes[cut : cut + 1]:
            return {_PREFIX}
        names = {name for name, _ in self.values.items() - other.values.items() if self.spans[name].start <= cut}
        return names | {wire.NAME} if self.wordings[cut : cut + 1] != other.wordings[cut : cut + 1] else names

    def shares(self, other: "Outline", cut: int) -> bool:
        return self.differences(other, cut) <= self.sweepable(cut)

    def end_of_prelude(self, other: "Outline") -> int | None:
        """The last of the `prelude_cuts` that the two jobs share."""
        count = bisect_left(self.prelude_cuts, True, key=lambda cut: not self.shares(other, cut))
        return self.prelude_cuts[count - 1] if count else None

    def key(self, cut: int) -> int:
        """What a pool remembers a checkpoint at this cut by. The cuts in one prelude count as one."""
        return self.prefixes[self.prelude_cuts[0] if cut in self.prelude_cuts else cut]


def outline_of(job: wire.Compile | wire.Link, library: Library) -> Outline | str:
    """A string is the reason why no checkpoint can serve the job."""
    if isinstance(job, wire.Link):
        return "it is a link"
    if not job.accelerate:
        return "accelerate is off"
    if not scanner.mentions_include(job) and job.source.count(b"\n") < PRELUDE_LINES:  # as most generated kernels
        return "it includes nothing"
    if len(job.source) > wire.MAX_FORKED_TEXT:
        return "its source is too long for a checkpoint"
    flags = parse((*job.flags, *dict(library.variables).get("NVRTC_APPEND_FLAGS", "").split()))
    if flag := next((each for each in flags if not {CACHE, SWEEP}.intersection(each.facts.safe)), None):
        return f"checkpoints are not used with {' '.join(flag.words)}"
    if scanner.is_volatile(b"\n".join((job.source, scanner.words_of(job, flags)))):
        return "it depends on the clock or on #embed"
    return _outline(job, flags, library)


def flag_against_sweeps(flags: Sequence[Flag]) -> Flag | None:
    """A flag under which no macro, no comment and no name may differ before the cut."""
    return next((flag for flag in flags if SWEEP not in flag.facts.safe), None)


def flag_against_names(flags: Sequence[Flag]) -> Flag | None:
    """A flag under which no fork is renamed: it makes line tables, or errors of the warnings that such a fork lacks."""
    return next((flag for flag in flags if flag.facts.lines or flag.facts.errors), flag_against_sweeps(flags))


def header_beside(job: wire.Compile) -> str | None:
    """A file beside the source that one of its quoted includes may find."""
    folder = os.path.join(job.directory, os.path.dirname(job.name))
    names = (each[1:] for each in scanner.operands(job.source) if each[0] == '"' and not each.startswith('"/'))
    return next((name for name in names if name not in job.headers and os.path.lexists(f"{folder}/{name}")), None)


def without_values(shape: prefix.Shape, parts: dict[str, object], *, aliases: bool) -> list[prefix.Edit]:
    return [each.replaced(b"") for each in shape.macros if each.name in parts and (aliases or not each.is_alias)]


def _outline(job: wire.Compile, flags: Sequence[Flag], library: Library) -> Outline | str:
    shape = prefix.shape_of(job)
    ends, last_include = prefix.cuts(job.source, shape), max(shape.includes, default=0)
    includes = prefix.includes_by_cut(ends, shape)
    prelude_cuts = range(max(includes, default=0) + PRELUDE_LINES, len(ends))
    has_own_headers = 0 in includes or files.includes_own_file(job, flags, job.source[:last_include])
    reason = "it has no include at which it could be cut"
    if includes and job.toolkit_dirs and not (has_own_headers or job.pch or scanner.hides_names(job.source)):
        includes, reason = {}, "its includes are too small for a checkpoint, and --minimal does not suit it"
    if not (includes or prelude_cuts):
        return reason
    ends = ends if prelude_cuts else ends[: max(includes) + 1]

    can_sweep = not (flag_against_sweeps(flags) or prefix.has_line_markers(job.source))
    first_uses = _first_uses(job, ends)
    parts = list(islice(_macros(job, flags, shape, ends), _MAX_MACROS * can_sweep))
    parts += (
        (wire.header_part(name), hash(text), range(first_uses.get(name, len(ends))))
        for name, text in job.headers.items()
    )
    parts.append((wire.NAME_LENGTH, len(os.path.basename(job.name)), range(len(ends))))
    part_values, spans = {name: value for name, value, _ in parts}, {name: span for name, _, span in parts}

    can_be_named = can_sweep and _fits_a_line_directive(job.name)
    place = _place(job, flags) if can_be_named else job.name
    start = hash((library, place, job.directory, *search_path(flags), *values(flags, "pre-include"), *job.headers))
    prefixes = _chained(job, ends, without_values(shape, part_values, aliases=False), hash((start, job.name)))
    portable = shape.portable_cuts if can_be_named else []
    wordings = tuple(prefixes[: len(portable)])
    edits = [*without_values(shape, part_values, aliases=True), *shape.portable_edits]
    prefixes[: len(portable)] = _chained(job, portable, edits, start)

    settings = (flag.macro if flag.macro in part_values else flag.words for flag in flags)
    names = len(set(job.name_expressions))
    family = hash((prefixes[min(includes, default=prelude_cuts.start)], job.verbatim, names, *settings))
    nested = frozenset(wire.header_part(name) for name in job.headers if name not in first_uses)
    cuts = includes, len(shape.portable_cuts), prelude_cuts
    return Outline(family, prefixes, wordings, part_values, spans, nested, *cuts, has_own_headers, job.pch)


def _macros(
    job: wire.Compile, flags: Sequence[Flag], shape: prefix.Shape, ends: list[int]
) -> Iterator[tuple[str, object, range]]:
    """Each macro and alias that can be swept, with its value and its cuts, which end where a prelude mentions it."""
    last_include = max(shape.includes, default=0)
    macros = [macro for macro in shape.macros if macro.start < last_include]
    defined = Counter([*(flag.macro for flag in flags), *(macro.name for macro in macros)])
    prelude = job.source[last_include : ends[-1]]
    for macro in (*filter(None, map(prefix.flag_macro, flags)), *macros):
        if defined[macro.name] == 1:
            mention = scanner.first_mention(prelude, macro.name)
            end = len(ends) if mention is None else bisect_right(ends, last_include + mention)
            start = bisect_right(ends, macro.start)
            yield macro.name, macro.value, range(start, len(shape.portable_cuts) if macro.is_alias else end)


def _first_uses(job: wire.Compile, ends: list[int]) -> dict[str, int]:
    """The first cut after the source's include of each header."""
    found: dict[str, int] = {}
    for operand, span in scanner.includes(job.source) if job.headers else ():
        found.setdefault(operand[1:], bisect_right(ends, span.start))
    return found


def _place(job: wire.Compile, flags: Sequence[Flag]) -> str:
    """As much of its name as a fork cannot change: all of it, its folder, or nothing."""
    if flag_against_names(flags):
        return job.name
    return f"{os.path.dirname(job.name)}/" if header_beside(job) else ""


def _fits_a_line_directive(name: str) -> bool:
    return name.isascii() and name.isprintable() and not set(name) & set('"\\?') and name[:1] not in ("", "-")


def _chained(job: wire.Compile, ends: list[int], edits: list[prefix.Edit], start: int) -> "array[int]":
    """For each end, a hash of all the edited text before it."""
    hashes = accumulate(prefix.pieces(job.source, ends, edits), lambda key, text: hash((key, text)), initial=start)
    return array("q", hashes)[1:]
