"""What the pool needs to know of a job to tell which others could share a checkpoint with it.

The hashes here only propose. A fork compares the texts themselves before it compiles.
"""

import os
import re
from array import array
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, islice
from operator import xor
from typing import NamedTuple

from nvrtcpool_worker.common import files, prefix, scanner, wire
from nvrtcpool_worker.common.flag_table import CACHE, SWEEP
from nvrtcpool_worker.common.flags import Flag, parse, search_path, values
from nvrtcpool_worker.common.reasons import WhyPlain

from .._cuda.toolkit import Library

PRELUDE_LINES = 500  # without an include, and as many semicolons: less is not worth a checkpoint
_MAX_MACROS, _MAX_HEADERS = 256, 32  # that are swept, the headers unless they differ
_PREFIX = "<prefix>"  # stands for every difference that cannot be swept
_FITS_A_LINE_DIRECTIVE = r'(?!-|.*["\\?])[ -~]+'


class Part(NamedTuple):
    """Something in which the jobs of a checkpoint may differ. `wire` lists the kinds."""

    value: object
    cuts: range  # at which it can be swept. Before them, the prefix does not have it


class Outline(NamedTuple):
    """A summary of a job, by which it can be compared with another job at any cut without reading their texts.

    A *prelude* is a long stretch of the source's own code that other jobs may begin with too.
    """

    family: int  # equal for jobs that could share their first cut that is worth trying
    prefixes: Sequence[int]  # for each cut, a hash of what comes before it, without the parts' values
    wordings: Sequence[int]  # for each cut at which the name can be swept, a hash of it, the comments and the aliases
    parts: dict[str, Part]
    nested: frozenset[str]  # the in-memory headers that only other headers name, and those beyond `_MAX_HEADERS`
    includes: dict[int, bytes]  # the cuts after the includes, each with the operand
    portable_cuts: int  # how many cuts lie before the first line of code
    prelude_cuts: range  # those that lie so far after the includes that they are worth trying too
    first_kernel: int  # the cut before it, at which a prelude most likely ends
    beside: str | None  # a file beside the source that one of its includes may find
    has_own_headers: bool  # which, unlike the toolkit's, may well use its macros
    asks_for_pch: bool

    def sweepable(self, cut: int) -> set[str]:
        """The parts in which this job may differ from the other jobs of a checkpoint at this cut."""
        names = {name for name, part in self.parts.items() if cut in part.cuts}
        return names | {wire.NAME} if cut < len(self.wordings) else names

    def differences(self, other: "Outline", cut: int) -> set[str]:
        """The parts in which two jobs differ before the cut."""
        if self.family != other.family or self.prefixes[cut : cut + 1] != other.prefixes[cut : cut + 1]:
            return {_PREFIX}
        ours = ((name, part) for name, part in self.parts.items() if part.cuts.start <= cut)
        names = {name for name, part in ours if part.value != other.parts.get(name, part).value}
        return names | {wire.NAME} if self.wordings[cut : cut + 1] != other.wordings[cut : cut + 1] else names

    def shares(self, other: "Outline", cut: int) -> bool:
        """Whether the two jobs differ before the cut only in parts that can be swept."""
        return self.differences(other, cut) <= self.sweepable(cut)

    def end_of_prelude(self, other: "Outline") -> int | None:
        """The last of the `prelude_cuts` that the two jobs share."""
        count = bisect_left(self.prelude_cuts, True, key=lambda cut: not self.shares(other, cut))
        return self.prelude_cuts[count - 1] if count else None

    def key(self, cut: int) -> int:
        """The key under which failures at this cut are remembered. All cuts in one prelude have one key."""
        return self.prefixes[self.prelude_cuts[0] if cut in self.prelude_cuts else cut]


def outline_of(job: wire.Compile, library: Library) -> Outline | wire.Reason:
    """Outlines a job, or returns the reason why no checkpoint can serve it."""
    if not job.accelerate:
        return WhyPlain.ACCELERATE_OFF()
    if not scanner.mentions_include(job) and job.source.count(b";") < PRELUDE_LINES:  # as most generated kernels
        return WhyPlain.NO_INCLUDES()
    if len(job.source) > wire.MAX_FORKED_TEXT:
        return WhyPlain.TOO_LONG()
    flags = parse((*job.flags, *dict(library.variables).get("NVRTC_APPEND_FLAGS", "").split()))
    if flag := next((flag for flag in flags if not {CACHE, SWEEP}.intersection(flag.facts.safe)), None):
        return WhyPlain.FLAG(" ".join(flag.words))  # it may open a file, which forks would share
    if scanner.is_volatile(b"\n".join((job.source, scanner.words_of(job, flags)))):
        return WhyPlain.VOLATILE("it")
    return _outline(job, flags, library)


def flag_against_sweeps(flags: Sequence[Flag]) -> Flag | None:
    """Finds a flag under which no macro, no comment and no name may differ before the cut."""
    return next((flag for flag in flags if SWEEP not in flag.facts.safe), None)


def flag_against_names(flags: Sequence[Flag]) -> Flag | None:
    """Finds a flag under which the jobs of a checkpoint must have one name.

    Such a flag forbids all sweeping, or makes line tables, or makes errors of the warnings that a renamed fork lacks.
    """
    return next((flag for flag in flags if flag.facts.lines or flag.facts.errors), flag_against_sweeps(flags))


def _outline(job: wire.Compile, flags: Sequence[Flag], library: Library) -> Outline | wire.Reason:
    """Finds the job's cuts and parts, and hashes its prefixes. Returns a reason if no cut is worth trying."""
    shape, named = prefix.shape_of(job), scanner.plain_includes(job.source)
    head, prelude_cuts = _prelude(job.source, shape)
    has_own_headers = 0 in shape.includes or files.includes_own_file(job, flags, [operand for _, operand in named])
    includes, reason = shape.includes, WhyPlain.NO_CUT
    if includes and job.toolkit_dirs and not (has_own_headers or job.pch or scanner.hides_names(job.source)):
        includes, reason = {}, WhyPlain.SMALL_INCLUDES
    if not (includes or prelude_cuts):
        return reason()
    shape = shape._replace(ends=shape.ends if prelude_cuts else shape.ends[: max(includes) + 1])

    can_sweep = not (flag_against_sweeps(flags) or scanner.has_line_markers(job.source))
    uses = {operand[1:]: bisect_right(shape.ends, position) for position, operand in reversed(named)}
    parts = dict(islice(_macros(job, flags, shape, shape.ends[head]), _MAX_MACROS if can_sweep else 0))
    for name, text in job.headers.items():
        end = uses.get(name, len(shape.ends)) if len(text) <= wire.MAX_FORKED_TEXT else 0
        parts[wire.header_part(name)] = Part(hash(text), range(end))
    parts[wire.NAME_LENGTH] = Part(len(os.path.basename(job.name)), range(len(shape.ends)))
    nested = frozenset(map(wire.header_part, job.headers.keys() - list(uses)[:_MAX_HEADERS]))

    folder = scanner.folder_of(job.name)
    quoted = (name[1:] for _, name in named if re.match('"[^/]', name) and name[1:] not in job.headers)
    beside = next((name for name in quoted if os.path.lexists(os.path.join(job.directory, folder, name))), None)
    place = job.name if flag_against_names(flags) else beside and folder  # as much of the name as no fork can change
    start = hash((library, place, job.directory, *search_path(flags), *values(flags, "pre-include"), *job.headers))
    swept = [macro for macro in shape.macros if macro.name in parts]
    prefixes, wordings = _hashes(job, shape._replace(macros=swept), start, can_sweep)

    settings = (flag.macro if flag.macro in parts else flag.words for flag in flags)
    first = prefixes[min((*includes, *prelude_cuts[:1]))]
    family = hash((first, job.verbatim, len(set(job.name_expressions)), *settings))
    cuts = includes, shape.portable, prelude_cuts, bisect_right(shape.ends, job.source.find(b"__global__")) - 1
    return Outline(family, prefixes, wordings, parts, nested, *cuts, beside, has_own_headers, job.pch)


def _prelude(source: bytes, shape: prefix.Shape) -> tuple[int, range]:
    """The cut after the opening includes, and the cuts that lie far enough after it to end a prelude."""

    def is_far(first: int, last: int) -> bool:
        return source.count(b"\n", shape.ends[first], shape.ends[last]) >= PRELUDE_LINES

    head = 0
    for cut in shape.includes:
        if cut < shape.portable or not is_far(head, cut):
            head = cut
    if source.count(b";") < PRELUDE_LINES:
        return head, range(0)
    cuts = range(len(shape.ends))
    return head, cuts[bisect_left(cuts, True, lo=head, key=lambda cut: is_far(head, cut)) :]


def _macros(job: wire.Compile, flags: Sequence[Flag], shape: prefix.Shape, head: int) -> Iterator[tuple[str, Part]]:
    """The macros and aliases that can be swept. After `head`, a macro's cuts end where it is first mentioned."""
    defined = Counter([*(flag.macro for flag in flags), *(macro.name for macro in shape.macros)])
    for macro in (*filter(None, map(prefix.flag_macro, flags)), *shape.macros):
        if defined[macro.name] == 1:
            mention = scanner.first_mention(job.source, macro.name, max(head, macro.start))
            end = len(shape.ends) if mention is None else bisect_right(shape.ends, mention)
            cuts = range(bisect_right(shape.ends, macro.start), shape.portable if macro.is_alias else end)
            yield macro.name, Part(macro.value, cuts)


def _hashes(job: wire.Compile, shape: prefix.Shape, start: int, can_sweep: bool) -> tuple[Sequence[int], Sequence[int]]:
    """Computes an outline's `prefixes` and `wordings`, without the macros' values. `start` goes into every hash."""
    pieces = prefix.pieces(
        job.source, shape.ends, [macro.replaced(b"") for macro in shape.macros if not macro.is_alias]
    )
    prefixes = _chained(pieces, hash((start, job.name)))
    count = shape.portable if can_sweep and re.fullmatch(_FITS_A_LINE_DIRECTIVE, job.name) else 0
    edits = *(macro.replaced(b"") for macro in shape.macros), *shape.portable_edits
    return _chained(prefix.pieces(job.source, shape.ends[:count], edits), start) + prefixes[count:], prefixes[:count]


def _chained(pieces: Iterable[bytes], start: int) -> "array[int]":
    """For each piece, a hash of all the text up to its end."""
    return array("q", accumulate(map(hash, enumerate(pieces)), xor, initial=start))[1:]
