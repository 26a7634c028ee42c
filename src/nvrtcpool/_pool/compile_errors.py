"""Completes a compile error before it is stored and delivered.

The assembler names only a line of PTX, and PTX says where its lines come from only under `-lineinfo`. So a job with
such an error is compiled once more with that flag, which fails in the same way and tells the lines. That is an attempt
like any other, so it can use a checkpoint, and its crash or time-out costs only the lines.
"""

from dataclasses import replace

from nvrtcpool_worker.common import files
from nvrtcpool_worker.common.supplement import PtxLine, Supplement
from nvrtcpool_worker.common.wire import SUPPLEMENT, Compile, Hello, Result

from .._resolve.resolver import ResolvedJob
from .._workers.submission import Reply
from . import advice
from .fallbacks import with_more_flags

_WITHOUT_DIGITS = str.maketrans("", "", "0123456789")


class LineSearch:
    """A failure that waits for `attempt` to tell which lines of the source the assembler has refused."""

    def __init__(self, failure: Result, attempt: ResolvedJob) -> None:
        self._failure, self.attempt = failure, attempt

    def after(self, reply: Reply) -> Result:
        """Takes the attempt's reply, and returns the failure with its lines, as far as both compiles agree on them."""
        failure = self._failure
        if not isinstance(reply, Result) or not files.unchanged(failure.dependencies or (), self.attempt.directory):
            return failure._replace(dependencies=None)  # it is not kept, since another try may find the lines
        ours, theirs = (Supplement.decode(result.outputs.get(SUPPLEMENT)) for result in (failure, reply))
        lines = list(ours.ptx_lines)
        for index, (line, twin) in enumerate(zip(ours.ptx_lines, theirs.ptx_lines, strict=False)):
            if _code_of(line) != _code_of(twin):
                break
            lines[index] = line._replace(place=twin.place)
        return failure._replace(outputs=ours._replace(ptx_lines=tuple(lines)).as_output())


def completed(job: ResolvedJob, failure: Result, hello: Hello | None) -> Result | LineSearch:
    """Returns a new failure as it should be stored, or else the search that has to come first."""
    request = job.request
    if not isinstance(request, Compile) or request.verbatim:
        return failure
    if hello and advice.misconfiguration(request, job.arch, failure, hello):
        return failure._replace(dependencies=None)  # a hit would not know NVRTC's release, and so not this cause
    lines = Supplement.decode(failure.outputs.get(SUPPLEMENT)).ptx_lines
    if not lines or any(line.place for line in lines):
        return failure
    if isinstance(attempt := with_more_flags(job, ("--generate-line-info",)), str):
        return failure
    return LineSearch(failure, replace(attempt, for_pack=False))


def _code_of(line: PtxLine) -> str:
    """The code at fault, without the numbers of its registers, which line tables can change."""
    return (line.unfinished or line.text).translate(_WITHOUT_DIGITS)
