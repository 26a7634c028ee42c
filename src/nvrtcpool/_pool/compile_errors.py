"""Completes a compile error before it is stored and delivered.

The assembler names only a line of PTX, and PTX tells reliably where its lines come from only under `LINE_FLAGS`. So a
job with such an error is compiled once more with those flags, which fails in the same way and tells the lines. That is
an attempt like any other, so it can use a checkpoint, and its crash or time-out costs only the lines.
"""

import re
from collections import defaultdict
from dataclasses import replace
from itertools import chain, cycle

from nvrtcpool_worker.common import files, messages
from nvrtcpool_worker.common.supplement import LINE_FLAGS, Place, PtxLine, Supplement
from nvrtcpool_worker.common.wire import SUPPLEMENT, Compile, Hello, Result

from .._resolve.resolver import ResolvedJob
from .._workers.account import Account
from .._workers.submission import Reply
from . import advice
from .fallbacks import with_more_flags

_NUMBERED = r"(%(?:r[sdq]?|fd?|p)|\$L__[A-Za-z]+)[\d_]+"  # the compiler's own registers and labels, such as %rd7

_Faults = dict[str, dict[str, list[PtxLine]]]  # refused lines, by their code and then by what the assembler said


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
        supplement = Supplement.decode(failure.outputs[SUPPLEMENT])
        places = _places(_by_fault(failure), _by_fault(reply))
        lines = tuple(line._replace(place=places.get(line)) for line in supplement.ptx_lines)
        return failure._replace(outputs=supplement._replace(ptx_lines=lines).as_output())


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


def _places(ours: _Faults, theirs: _Faults) -> dict[PtxLine, Place]:
    """Gives each of our lines the place of a line with the same fault in the second compile.

    The two compiles may order and repeat code differently, so statements with one fault cannot always be told apart.
    Unless they pair off in order, their places are dealt out in turn.
    """
    places: dict[PtxLine, Place] = {}
    for code, by_messages in ours.items():
        alike = theirs.get(code, {})
        for said, lines in by_messages.items():
            # Without its semicolon, a statement gets messages about whatever follows it, and those can differ.
            found = [twin.place for twin in alike.get(said) or chain(*alike.values()) if twin.place]
            places |= zip(lines, found if len(found) == len(lines) else cycle(dict.fromkeys(found)), strict=False)
    return places


def _by_fault(result: Result) -> _Faults:
    """Groups the lines that a compile's assembler refused. It leaves out the numbers that differ between compiles."""
    said, faults = defaultdict[int | None, str](str), _Faults()
    for message in messages.read(result.log):
        said[message.ptx_line] += message.text
    for line in Supplement.decode(result.outputs.get(SUPPLEMENT)).ptx_lines:
        code, words = (re.sub(_NUMBERED, r"\1", text) for text in (line.unfinished or line.text, said[line.number]))
        faults.setdefault(code, {}).setdefault(words, []).append(line)
    return faults
