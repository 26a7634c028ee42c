"""Says why two jobs with the same includes cannot share a checkpoint, and what would let them."""

from collections.abc import Iterator

from nvrtcpool_worker.common import prefix
from nvrtcpool_worker.common.flags import Flag, parse
from nvrtcpool_worker.common.wire import Compile, header_part

from .outline import Outline, flag_against_names, flag_against_sweeps, header_beside, without_values

OutlinedJob = tuple[Compile, Outline]


def mismatch(ours: OutlinedJob, theirs: OutlinedJob) -> str:
    """Empty if the difference is not the user's to mend."""
    difference = next(_differences(ours, theirs), None)
    return f"the same includes as {theirs[0].name}, but {difference}" if difference else ""


def _differences(ours: OutlinedJob, theirs: OutlinedJob) -> Iterator[str]:
    (job, outline), (other, _), cut = ours, theirs, max(ours[1].includes)
    if job.directory != other.directory:
        yield "another working directory: submit them from one directory"
    flags, other_flags = _settings(*ours), _settings(*theirs)
    if prefix.has_line_markers(job.source) and (job.name, job.flags) != (other.name, other.flags):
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
            yield f"the header {name} differs: include it after the costly headers"
    if len(set(job.name_expressions)) != len(set(other.name_expressions)):
        yield "another number of name expressions: give every job as many"
    if job.name != other.name and (against := flag_against_names(flags)):
        yield f"another name, under {' '.join(against.words)}: give the jobs one name"

    for (number, line), (_, other_line) in zip(_lines(*ours), _lines(*theirs), strict=False):
        if line != other_line:
            yield f"line {number} differs before them: move it after the includes"
    if job.name != other.name and cut >= outline.portable_cuts:
        number = job.source.count(b"\n", 0, prefix.shape_of(job).portable_end) + 1
        yield f"another name, and more than plain directives from line {number} on: begin with the includes"
    if found := header_beside(job):
        yield f"it finds {found} beside its source: keep that header in memory or in an include folder"


def _settings(job: Compile, outline: Outline) -> list[Flag]:
    """The flags, without the values that may differ."""
    return [Flag(flag.name, flag.macro, ()) if flag.macro in outline.values else flag for flag in parse(job.flags)]


def _lines(job: Compile, outline: Outline) -> Iterator[tuple[int, bytes]]:
    """The numbered lines up to the last include, without the values and the comments that may differ."""
    shape, is_portable = prefix.shape_of(job), max(outline.includes) < len(outline.wordings)
    edits = without_values(shape, outline.values, aliases=is_portable)
    if is_portable:
        comments = shape.portable_edits
        edits += (each._replace(text=b"\n" * job.source.count(b"\n", each.start, each.end)) for each in comments)
    (text,) = prefix.pieces(job.source, [max(shape.includes)], edits)
    return ((number, line) for number, line in enumerate(text.split(b"\n"), 1) if line or not is_portable)
