"""What the pool needs to know of a job to tell which others could share a checkpoint with it.

The hashes here only propose. A fork compares the texts themselves before it compiles.
"""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice
from typing import NamedTuple

from nvrtcpool_worker.common import files, prefix, remainder, scanner, wire
from nvrtcpool_worker.common.flags import Flag, parse, search_path, values

from .._cuda.toolkit import Library

_MAX_SOURCE_BYTES = 4 << 20  # scanning more could hold up a server's other clients for seconds
_MAX_SWEPT_HEADERS = 8  # each takes one of a fork's descriptors
_NO_INCLUDES = "it includes nothing"


class Part(NamedTuple):
    """Something in which the jobs of a checkpoint may differ. `wire` lists the kinds."""

    value: object
    cuts: range  # at which it can be swept


class Outline(NamedTuple):
    family: int  # equal for jobs that could share their first cut
    prefixes: tuple[int, ...]  # for each cut, a hash of what comes before it, without the parts' values
    headers: dict[str, int]  # a hash of each in-memory header
    wordings: tuple[int, ...]  # for each portable cut, a hash of the name, the comments and the aliases too
    usable: range  # the cuts whose remainder does not depend on being in the main file
    parts: dict[str, Part]
    includes: tuple[bytes, ...]  # the operand at each cut
    has_own_headers: bool  # which, unlike the toolkit's, may well use its macros
    asks_for_pch: bool

    def shares(self, other: "Outline", cut: int) -> bool:
        if self.family != other.family or cut not in other.usable or self.prefixes[cut] != other.prefixes[cut]:
            return False
        if self.headers == other.headers:
            return True
        changed = {wire.header_part(name) for name, _ in self.headers.items() - other.headers.items()}
        return changed <= self.sweepable(cut) & other.sweepable(cut)

    def sweepable(self, cut: int) -> set[str]:
        names = {name for name, part in self.parts.items() if cut in part.cuts}
        return names | {wire.NAME} if cut < len(self.wordings) else names

    def differences(self, other: "Outline", cut: int) -> set[str]:
        """The parts in which two jobs differ, if they share the cut."""
        ours = ((name, part) for name, part in self.parts.items() if cut in part.cuts)
        names = {name for name, part in ours if part.value != other.parts.get(name, part).value}
        return names | {wire.NAME} if self.wordings[cut : cut + 1] != other.wordings[cut : cut + 1] else names


def outline_of(job: wire.Compile | wire.Link, library: Library) -> Outline | str:
    """A string is the reason why no checkpoint can serve the job."""
    if isinstance(job, wire.Link):
        return "it is a link"
    if not job.accelerate:
        return "accelerate is off"
    if not scanner.mentions_include(job):  # as most generated kernels do not
        return _NO_INCLUDES
    if len(job.source) > _MAX_SOURCE_BYTES:
        return "its source is too long for its includes to matter"
    flags = parse(job.flags)
    pre_included = bool(values(flags, "pre-include"))
    shape = prefix.shape(job.source, pre_included=pre_included)
    if not shape.cuts:
        return "it has no include at which it could be cut"
    has_own_headers = pre_included or files.includes_own_file(job, flags, job.source[: shape.cuts[-1].end])
    if job.toolkit_dirs and not (has_own_headers or job.pch or scanner.hides_names(job.source)):
        return "its includes are too small for a checkpoint, and --minimal does not suit it"
    words = scanner.words_of(job, flags)
    if obstacle := remainder.flag_obstacle(flags) or _text_obstacle(job, words):
        return obstacle
    if isinstance(usable := _usable_cuts(job.source, shape.cuts), str):
        return usable

    parts = dict(_parts(job, flags, shape))
    prefixes, wordings = _hashes(job, flags, shape, parts, library)
    settings = (
        macro.name if (macro := prefix.flag_macro(flag)) and macro.name in parts else flag.words for flag in flags
    )
    names = len(set(job.name_expressions)) if prefix.has_slots(job) else job.name_expressions
    family, includes = hash((prefixes[0], job.verbatim, names, *settings)), tuple(cut.operand for cut in shape.cuts)
    headers = {name: hash(text) for name, text in job.headers.items()}
    return Outline(family, prefixes, headers, wordings, usable, parts, includes, has_own_headers, job.pch)


def without_values(shape: prefix.Shape, parts: dict[str, Part], *, aliases: bool) -> list[prefix.Edit]:
    return [each.replaced(b"") for each in shape.macros if each.name in parts and (aliases or not each.is_alias)]


def _text_obstacle(job: wire.Compile, words: bytes) -> str | None:
    if not remainder.fits_a_line_marker(job.name) or job.name.startswith("-"):
        return "its name cannot be written in a #line"
    text = b"\n".join((job.source, words))
    if scanner.hidden_inputs(text).unknowable:
        return "it depends on the clock, on #embed or on a computed __has_include"
    if found := remainder.depends_on_main_file(words):
        return f"a macro or a name expression has {found[0]}, and so could tell that a fork reads an included file"
    return remainder.text_obstacle(job.name, text)


def _usable_cuts(source: bytes, cuts: Sequence[prefix.Cut]) -> range | str:
    first, end = len(cuts), len(source)
    while first and not (found := remainder.depends_on_main_file(source[cuts[first - 1].end : end])):
        first, end = first - 1, cuts[first - 1].end
    if found and first == len(cuts):
        line = source.count(b"\n", 0, cuts[-1].end) + found[1] + 1
        return f"line {line} has {found[0]}, and so could tell that it is an included file in a fork"
    return range(first, len(cuts))


def _parts(job: wire.Compile, flags: Sequence[Flag], shape: prefix.Shape) -> Iterator[tuple[str, Part]]:
    def cuts_before(position: int) -> int:
        return sum(cut.end <= position for cut in shape.cuts)

    macros = [macro for macro in shape.macros if macro.start < shape.cuts[-1].end]
    defined = Counter([*(flag.macro for flag in flags), *(macro.name for macro in macros)])
    for macro in (*filter(None, map(prefix.flag_macro, flags)), *macros):
        if defined[macro.name] == 1:
            end = cuts_before(shape.portable_end) if macro.is_alias else len(shape.cuts)
            yield macro.name, Part(macro.value, range(cuts_before(macro.start), end))

    first_uses: dict[str, int] = {}
    for operand, span in scanner.includes(job.source) if job.headers else ():
        first_uses.setdefault(operand[1:], cuts_before(span.start))
    late = (name for name, cut in first_uses.items() if cut and name in job.headers)
    for name in islice((each for each in late if remainder.can_be_swept(each, job.headers[each])), _MAX_SWEPT_HEADERS):
        yield wire.header_part(name), Part(hash(job.headers[name]), range(first_uses[name]))

    yield wire.NAME_LENGTH, Part(len(os.path.basename(job.name)), range(len(shape.cuts)))


def _hashes(
    job: wire.Compile, flags: Sequence[Flag], shape: prefix.Shape, parts: dict[str, Part], library: Library
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The outline's `prefixes` and `wordings`."""
    name = job.name if any(flag.facts.lines for flag in flags) else None  # line tables cannot be renamed
    start = hash((library, name, job.directory, *search_path(flags), *values(flags, "pre-include"), *job.headers))

    def chained(cuts: Sequence[prefix.Cut], edits: list[prefix.Edit], first: int) -> tuple[int, ...]:
        steps = ((text, remainder.beside(job, text)) for text in prefix.pieces(job.source, cuts, edits))
        return tuple(accumulate(map(hash, steps), lambda key, step: hash((key, step)), initial=first))[1:]

    exact = chained(shape.cuts, without_values(shape, parts, aliases=False), hash((start, job.name)))
    edits = [*without_values(shape, parts, aliases=True), *shape.portable_edits]
    portable = chained([cut for cut in shape.cuts if cut.portable], edits, start)
    return portable + exact[len(portable) :], exact[: len(portable)]
