"""What the pool needs to know of a job to tell which others could share a checkpoint with it.

The hashes here only propose. A fork compares the texts themselves before it compiles.
"""

import os
import re
from array import array
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from io import BytesIO
from itertools import accumulate, chain, islice
from operator import xor
from typing import NamedTuple

from nvrtcpool_worker.common import files, prefix, scanner, wire
from nvrtcpool_worker.common.flag_table import CACHE, SWEEP
from nvrtcpool_worker.common.flags import Flag, parse, search_path, values

from .._cuda.toolkit import Library

PRELUDE_LINES = 500  # without an include, and as many semicolons: less is not worth a checkpoint
_MAX_MACROS, _MAX_HEADERS = 256, 32  # that are swept, the headers unless they differ
_PREFIX = "<prefix>"  # stands for every difference that cannot be swept
_INCLUDE = rb'#[ \t]*include[ \t]*([<"]([^>"\n]*)[>"])'  # be it in a comment, which only makes the proposals more wary
_FITS_A_LINE_DIRECTIVE = r'(?!-|.*["\\?])[ -~]+'


class Part(NamedTuple):
    """Something in which the jobs of a checkpoint may differ. `wire` lists the kinds."""

    value: object
    cuts: range  # at which it can be swept. Before them, the prefix does not have it


class Outline(NamedTuple):
    family: int  # equal for jobs that could share their first cut that is worth trying
    prefixes: Sequence[int]  # for each cut, a hash of what comes before it, without the parts' values
    wordings: tuple[int, ...]  # for each cut at which the name can be swept, a hash of it, the comments and the aliases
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
    if not scanner.mentions_include(job) and job.source.count(b";") < PRELUDE_LINES:  # as most generated kernels
        return "it includes nothing"
    if len(job.source) > wire.MAX_FORKED_TEXT:
        return "its source is too long for a checkpoint"
    flags = parse((*job.flags, *dict(library.variables).get("NVRTC_APPEND_FLAGS", "").split()))
    if flag := next((each for each in flags if not {CACHE, SWEEP}.intersection(each.facts.safe)), None):
        return f"checkpoints are not used with {' '.join(flag.words)}"  # it may open a file, which forks would share
    if scanner.is_volatile(b"\n".join((job.source, scanner.words_of(job, flags)))):
        return "it depends on the clock or on #embed"
    return _outline(job, flags, library)


def flag_against_sweeps(flags: Sequence[Flag]) -> Flag | None:
    """A flag under which no macro, no comment and no name may differ before the cut."""
    return next((flag for flag in flags if SWEEP not in flag.facts.safe), None)


def flag_against_names(flags: Sequence[Flag]) -> Flag | None:
    """A flag under which no fork is renamed: it makes line tables, or errors of the warnings that such a fork lacks."""
    return next((flag for flag in flags if flag.facts.lines or flag.facts.errors), flag_against_sweeps(flags))


def _outline(job: wire.Compile, flags: Sequence[Flag], library: Library) -> Outline | str:
    shape = prefix.shape_of(job)
    ends, includes = shape.ends, shape.includes
    head = reduce(lambda last, cut: cut if cut < last + PRELUDE_LINES else last, includes, 0)  # the includes before it
    prelude_cuts = range(head + PRELUDE_LINES, len(ends) if job.source.count(b";") >= PRELUDE_LINES else 0)
    named = list(re.finditer(_INCLUDE, job.source))
    has_own_headers = 0 in includes or files.includes_own_file(job, flags, b"\n".join(each[0] for each in named))
    reason = "it has no include at which it could be cut"
    if includes and job.toolkit_dirs and not (has_own_headers or job.pch or scanner.hides_names(job.source)):
        includes, reason = {}, "its includes are too small for a checkpoint, and --minimal does not suit it"
    if not (includes or prelude_cuts):
        return reason
    ends = ends if prelude_cuts else ends[: max(includes) + 1]

    can_sweep = not (flag_against_sweeps(flags) or scanner.has_line_markers(job.source))
    parts = dict(islice(_macros(job, flags, shape, ends[head]), _MAX_MACROS if can_sweep else 0))
    uses = {os.fsdecode(each[2]): bisect_right(ends, each.start()) for each in reversed(named)}
    for name, text in job.headers.items():
        end = uses.get(name, len(ends)) if len(text) <= wire.MAX_FORKED_TEXT else 0
        parts[wire.header_part(name)] = Part(hash(text), range(end))
    parts[wire.NAME_LENGTH] = Part(len(os.path.basename(job.name)), range(len(ends)))
    nested = frozenset(map(wire.header_part, job.headers.keys() - list(uses)[:_MAX_HEADERS]))

    portable = ends[: shape.portable] if can_sweep and re.fullmatch(_FITS_A_LINE_DIRECTIVE, job.name) else []
    folder = job.name[: job.name.rfind("/") + 1]
    quoted = (os.fsdecode(each[2]) for each in named if re.match(b'"[^/]', each[1]))
    paths = {name: os.path.join(job.directory, folder, name) for name in quoted if name not in job.headers}
    beside = next((name for name, path in paths.items() if os.path.lexists(path)), None)
    place = job.name if flag_against_names(flags) else beside and folder  # as much of the name as no fork can change
    start = hash((library, place, job.directory, *search_path(flags), *values(flags, "pre-include"), *job.headers))
    swept = [macro for macro in shape.macros if macro.name in parts]
    edits = [each.replaced(b"") for each in swept if not each.is_alias]
    *early, lines = prefix.pieces(job.source, [*ends[: shape.portable], ends[-1]], edits)
    prefixes = _hashes(chain(early, BytesIO(lines)), hash((start, job.name)))
    wordings, edits = tuple(prefixes[: len(portable)]), [*(each.replaced(b"") for each in swept), *shape.portable_edits]
    prefixes[: len(portable)] = _hashes(prefix.pieces(job.source, portable, edits), start)

    settings = (flag.macro if flag.macro in parts else flag.words for flag in flags)
    first = prefixes[min((*includes, *prelude_cuts[:1]))]
    family = hash((first, job.verbatim, len(set(job.name_expressions)), *settings))
    cuts = includes, shape.portable, prelude_cuts, bisect_right(ends, job.source.find(b"__global__")) - 1
    return Outline(family, prefixes, wordings, parts, nested, *cuts, beside, has_own_headers, job.pch)


def _macros(job: wire.Compile, flags: Sequence[Flag], shape: prefix.Shape, head: int) -> Iterator[tuple[str, Part]]:
    """The macros and aliases that can be swept. After `head`, a macro's cuts end where it is first mentioned."""
    defined = Counter([*(flag.macro for flag in flags), *(macro.name for macro in shape.macros)])
    for macro in (*filter(None, map(prefix.flag_macro, flags)), *shape.macros):
        if defined[macro.name] == 1:
            mention = scanner.first_mention(job.source, macro.name, max(head, macro.start))
            end = len(shape.ends) if mention is None else bisect_right(shape.ends, mention)
            cuts = range(bisect_right(shape.ends, macro.start), shape.portable if macro.is_alias else end)
            yield macro.name, Part(macro.value, cuts)


def _hashes(pieces: Iterable[bytes], start: int) -> "array[int]":
    """For each piece, a hash of all the text up to its end."""
    return array("q", accumulate(map(hash, enumerate(pieces)), xor, initial=start))[1:]
