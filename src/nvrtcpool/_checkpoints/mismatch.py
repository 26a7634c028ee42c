"""Says why two jobs with the same includes cannot share a checkpoint, and what would let them."""

from collections.abc import Iterator
from itertools import pairwise

from nvrtcpool_worker.common import prefix, scanner
from nvrtcpool_worker.common.flags import Flag, parse
from nvrtcpool_worker.common.reasons import WhyPlain
from nvrtcpool_worker.common.wire import Compile, Reason, header_part

from .outline import Outline, flag_against_names, flag_against_sweeps


def mismatches(job: Compile, outline: Outline, other: Compile, other_outline: Outline) -> Iterator[Reason]:
    """Yields each difference between the two jobs that the user could remove, with its cure. Report the first."""
    cut, shape = max(outline.includes), prefix.shape_of(job)
    if job.directory != other.directory:
        yield WhyPlain.OTHER_DIRECTORY(other.name)
    flags, other_flags = (  # without the values that may differ
        [Flag(flag.name, flag.macro, ()) if flag.macro in parts else flag for flag in parse(words)]
        for words, parts in ((job.flags, outline.parts), (other.flags, other_outline.parts))
    )
    if scanner.has_line_markers(job.source) and (job.name, job.flags) != (other.name, other.flags):
        yield WhyPlain.OTHER_WITH_MARKERS(other.name)
    for flag in (flag for flag in (*flags, *other_flags) if (flag in flags) != (flag in other_flags)):
        if flag.name == "include-path":
            yield WhyPlain.OTHER_FOLDER(other.name, flag.value)
        elif flag.macro and (against := flag_against_sweeps(flags)):
            yield WhyPlain.OTHER_MACRO_UNDER_FLAG(other.name, flag.macro, " ".join(against.words))
        elif flag.macro:
            yield WhyPlain.OTHER_MACRO(other.name, flag.macro)
        else:
            yield WhyPlain.OTHER_FLAG(other.name, " ".join(flag.words))
    if flags != other_flags:
        yield WhyPlain.OTHER_ORDER(other.name)
    if list(job.headers) != list(other.headers):
        yield WhyPlain.OTHER_HEADERS(other.name)
    for header, text in job.headers.items():
        if text != other.headers.get(header) and header_part(header) not in outline.sweepable(cut):
            yield WhyPlain.OTHER_HEADER_TEXT(other.name, header)
    if len(set(job.name_expressions)) != len(set(other.name_expressions)):
        yield WhyPlain.OTHER_EXPRESSIONS(other.name)
    if job.name != other.name and (against := flag_against_names(flags)):
        yield WhyPlain.OTHER_NAME_UNDER_FLAG(other.name, " ".join(against.words))
    if job.name != other.name and cut >= outline.portable_cuts:
        number = job.source.count(b"\n", 0, shape.portable_end) + 1
        yield WhyPlain.OTHER_NAME_AND_CODE(other.name, number)
    if job.name != other.name and outline.beside:
        yield WhyPlain.OTHER_NEIGHBOUR(other.name, outline.beside)
    for later, (start, end) in enumerate(pairwise(shape.ends[: cut + 1]), 1):
        if outline.prefixes[later : later + 1] != other_outline.prefixes[later : later + 1]:
            first, last = job.source.count(b"\n", 0, start) + 1, job.source.count(b"\n", 0, end)
            place = f"line {last}" if first == last else f"one of the lines {first} to {last}"
            yield WhyPlain.OTHER_LINE(other.name, place)
