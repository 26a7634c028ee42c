"""Says why two jobs with the same includes cannot share a checkpoint, and what would let them."""

from collections.abc import Iterator

from nvrtcpool_worker.common import prefix, remainder
from nvrtcpool_worker.common.flags import Flag, parse
from nvrtcpool_worker.common.wire import Compile, header_part

from .outline import Outline, without_values

OutlinedJob = tuple[Compile, Outline]


def mismatch(ours: OutlinedJob, theirs: OutlinedJob) -> str:
    """Empty if the difference is not the user's to mend."""
    difference = next(_differences(ours, theirs), None)
    return f"the same includes as {theirs[0].name}, but {difference}" if difference else ""


def _differences(ours: OutlinedJob, theirs: OutlinedJob) -> Iterator[str]:
    (job, outline), (other, other_outline) = ours, theirs
    if job.directory != other.directory:
        yield "another working directory: submit them from one directory"
    flags, other_flags = _settings(*ours), _settings(*theirs)
    for flag in (each for each in (*flags, *other_flags) if (each in flags) != (each in other_flags)):
        if flag.name == "include-path":
            yield f"the include folder {flag.value} differs: put what differs in an in-memory header or a macro"
        elif flag.macro:
            yield f"the macro {flag.macro} differs: define it once in every job, to a simple value"
        else:
            yield f"the flag {' '.join(flag.words)} differs: only jobs with the same flags share a checkpoint"
    if flags != other_flags:
        yield "its flags or macros are in another order: give them in the same order"
    for name in job.headers | other.headers:
        if (
            job.headers.get(name) != other.headers.get(name)
            and header_part(name) not in outline.parts.keys() & other_outline.parts
        ):
            yield f"the header {name} differs: include it after the costly headers, and let it include nothing"
    if len(set(job.name_expressions)) != len(set(other.name_expressions)):
        yield "another number of name expressions: give every job as many"

    if job.name != other.name and any(flag.facts.lines for flag in flags):
        yield "another name, which its line tables hold: give the jobs one name"

    shape = prefix.shape_of(job)
    lines, other_lines = _lines(*ours), _lines(*theirs)
    for (number, line), (_, other_line) in zip(lines, other_lines, strict=False):
        if line != other_line:
            yield f"line {number} differs before them: move it after the includes"
    if job.name != other.name and not shape.cuts[-1].portable:
        number = job.source.count(b"\n", 0, shape.portable_end) + 1
        yield f"another name, and more than plain directives from line {number} on: begin with the includes"
    if found := remainder.beside(job, job.source[: shape.cuts[-1].end]):
        yield f"it finds {found[0]} beside its source: keep that header in an include folder"


def _settings(job: Compile, outline: Outline) -> list[Flag]:
    """The flags, without the values that may differ."""
    return [Flag(flag.name, flag.macro, ()) if flag.macro in outline.parts else flag for flag in parse(job.flags)]


def _lines(job: Compile, outline: Outline) -> Iterator[tuple[int, bytes]]:
    """The numbered lines of the longest prefix, without the values and the comments that may differ."""
    shape = prefix.shape_of(job)
    cut = shape.cuts[-1]
    edits = without_values(shape, outline.parts, aliases=cut.portable)
    if cut.portable:
        comments = shape.portable_edits
        edits += (each._replace(text=b"\n" * job.source.count(b"\n", each.start, each.end)) for each in comments)
    (text,) = prefix.pieces(job.source, [cut], edits)
    return ((number, line) for number, line in enumerate(text.split(b"\n"), 1) if line or not cut.portable)
