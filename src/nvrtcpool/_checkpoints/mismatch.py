"""Says why two jobs with the same includes cannot share a checkpoint, and what would let them."""

from collections.abc import Iterator
from itertools import pairwise

from nvrtcpool_worker.common import prefix, scanner
from nvrtcpool_worker.common.flags import Flag, parse
from nvrtcpool_worker.common.wire import Compile, header_part

from .outline import Outline, flag_against_names, flag_against_sweeps


def mismatches(job: Compile, outline: Outline, other: Compile, other_outline: Outline) -> Iterator[str]:
    """Each difference that is the user's to mend, with its cure. The first is the one to tell."""
    cut, shape = max(outline.includes), prefix.shape_of(job)
    if job.directory != other.directory:
        yield "another working directory: submit them from one directory"
    flags, other_flags = (  # without the values that may differ
        [Flag(flag.name, flag.macro, ()) if flag.macro in parts else flag for flag in parse(words)]
        for words, parts in ((job.flags, outline.parts), (other.flags, other_outline.parts))
    )
    if scanner.has_line_markers(job.source) and (job.name, job.flags) != (other.name, other.flags):
        yield "it has line markers, and another name or other flags: give the jobs one name and the same flags"
    for flag in (each for each in (*flags, *other_flags) if (each in flags) != (each in other_flags)):
        if flag.name == "include-path":
            yield f"the include folder {flag.value} differs: put what differs in an in-memory header or a macro"
        elif flag.macro and (against := flag_against_sweeps(flags)):
            yield f"the macro {flag.macro} differs under {' '.join(against.words)}: define it after the includes"
        elif flag.macro:
            yield f"the macro {flag.macro} differs: define it once in every job, to a simple value"
        else:
            yield f"the flag {' '.join(flag.words)} differs: only jobs with the same flags share a checkpoint"
    if flags != other_flags:
        yield "its flags or macros are in another order: give them in the same order"
    if list(job.headers) != list(other.headers):
        yield "other in-memory headers: give every job the same ones, in the same order"
    for name, text in job.headers.items():
        if text != other.headers.get(name) and header_part(name) not in outline.sweepable(cut):
            yield f"the header {name} differs: include it after the costly headers, and keep it under 4 MiB"
    if len(set(job.name_expressions)) != len(set(other.name_expressions)):
        yield "another number of name expressions: give every job as many"
    if job.name != other.name and (against := flag_against_names(flags)):
        yield f"another name, under {' '.join(against.words)}: give the jobs one name"
    if job.name != other.name and cut >= outline.portable_cuts:
        number = job.source.count(b"\n", 0, shape.portable_end) + 1
        yield f"another name, and more than plain directives from line {number} on: begin with the includes"
    if job.name != other.name and outline.beside:
        yield f"it finds {outline.beside} beside its source: keep that header in memory or in an include folder"
    for each, (start, end) in enumerate(pairwise(shape.ends[: cut + 1]), 1):
        if outline.prefixes[each : each + 1] != other_outline.prefixes[each : each + 1]:
            first, last = job.source.count(b"\n", 0, start) + 1, job.source.count(b"\n", 0, end)
            place = f"line {last}" if first == last else f"one of the lines {first} to {last}"
            yield f"{place} differs before them: move it after the includes"
