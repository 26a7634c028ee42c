"""Completes a compile error before it is stored and delivered.

The assembler names only a line of PTX, and PTX tells reliably where its lines come from only under `LINE_FLAGS`. So a
job with such an error is compiled once more with those flags, which fails in the same way and tells the lines. That is
an attempt like any other, so it can use a checkpoint, and its crash or time-out costs only the lines.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import cycle

from nvrtcpool_worker.common import files
from nvrtcpool_worker.common.supplement import LINE_FLAGS, Place, PtxLine, Supplement
from nvrtcpool_worker.common.wire import SUPPLEMENT, Compile, Hello, Result

from .._resolve.resolver import ResolvedJob
from .._workers.account import Account
from .._workers.submission import Reply
from . import advice
from .fallbacks import with_more_flags

_NUMBERED = r"(%[a-z]{1,2}|\$L__[A-Za-z]+)[\d_]+"  # such as %rd7 and $L__BB0_3, but not %clock64


class LineSearch:
    """A failure that waits for `attempt` to tell which lines of the source the assembler has refused."""

    def __init__(self, failure: Result, attempt: ResolvedJob, account: Account) -> None:
        self._failure, self.attempt, self._account = failure, attempt, account
        self._earlier_work = list(account.spans)

    def after(self, reply: Reply) -> Result:
        """Takes the attempt's reply, and returns the failure with its lines."""
        for span in self._account.spans:
            if span.what == "compile" and span not in self._earlier_work:
                span.what = "lines"  # or the log would take it for the job's own compile
        failure = self._failure
        if not isinstance(reply, Result) or not files.unchanged(failure.dependencies or (), self.attempt.directory):
            return failure._replace(dependencies=None)  # it is not kept, since another try may find the lines
        ours, theirs = (Supplement.decode(result.outputs.get(SUPPLEMENT)) for result in (failure, reply))
        return failure._replace(outputs=ours._replace(ptx_lines=_placed(ours.ptx_lines, theirs.ptx_lines)).as_output())


def completed(job: ResolvedJob, failure: Result, hello: Hello | None, account: Account) -> Result | LineSearch:
    """Returns a new failure as it should be stored, or else the search that has to come first."""
    request = job.request
    if not isinstance(request, Compile) or request.verbatim:
        return failure
    if hello and advice.misconfiguration(request, job.arch, failure, hello):
        return failure._replace(dependencies=None)  # a hit would not know NVRTC's release, and so not this cause
    if not Supplement.decode(failure.outputs.get(SUPPLEMENT)).ptx_lines:
        return failure
    if isinstance(attempt := with_more_flags(job, LINE_FLAGS), str):
        return failure
    return LineSearch(failure, replace(attempt, for_pack=False), account)


def _placed(lines: tuple[PtxLine, ...], twins: tuple[PtxLine, ...]) -> tuple[PtxLine, ...]:
    """Gives each line the place of its twin: the line of the second compile that has the same code.

    The two compiles may order and repeat code differently, so statements with equal code cannot always be told apart.
    They have the same fault, though. Unless they pair off in order, their places are dealt out in turn.
    """
    theirs, places = _by_code(twin for twin in twins if twin.place), dict[PtxLine, Place | None]()
    for code, ours in _by_code(lines).items():
        found = [twin.place for twin in theirs.get(code, ())]
        places |= zip(ours, found if len(found) == len(ours) else cycle(dict.fromkeys(found)), strict=False)
    return tuple(line._replace(place=places.get(line)) for line in lines)


def _by_code(lines: Iterable[PtxLine]) -> dict[str, list[PtxLine]]:
    """Groups lines by the code at fault, without the numbers that the compiler gives to registers and labels."""
    groups = defaultdict(list)
    for line in lines:
        groups[re.sub(_NUMBERED, r"\1", line.unfinished or line.text)].append(line)
    return groups
