"""Compiles a job in this worker: with `--minimal`, or plainly.

If `--minimal` fails or leaves any doubt, the job is compiled again plainly, and only that result is reported.
What only some jobs need is imported when one does, so that a first result comes sooner.
"""

import os
import time

from ..common.flags import parse
from ..common.wire import OUT_OF_MEMORY, Compile, Result
from . import channel, minimal
from .attempt import Attempt, attempt
from .nvrtc import Nvrtc

_WHY_MINIMAL = "it needs nothing that --minimal leaves out"


class Compiler:
    def __init__(self, nvrtc: Nvrtc) -> None:
        self._nvrtc = nvrtc
        self._can_trace = True

    def compile(self, request: Compile) -> Result:
        try:
            os.chdir(request.directory)
        except OSError:  # deleted since the job was submitted
            os.chdir("/")
            request = request._replace(directory="/")
        flags = parse(request.flags)
        began = 0
        if request.track:
            from . import dependencies

            began = dependencies.start_clock(request)

        start, start_at = time.perf_counter(), time.time()
        may_be_minimal = request.accelerate and self._can_trace and minimal.suits(request, flags, self._nvrtc)
        done = (may_be_minimal and self._minimal(request)) or self._plain(request)
        result = done.result._replace(seconds=time.perf_counter() - start, parse_seconds=done.parsed_at - start_at)
        if request.track:
            result = result._replace(dependencies=dependencies.record(request, flags, done.trace, began))
        return result

    def _minimal(self, request: Compile) -> Attempt | None:
        done = attempt(self._nvrtc, request, ("--minimal",), traced=True)
        if done.result.status == OUT_OF_MEMORY or (not done.result.status and _read_only_toolkit(done, request)):
            return done._replace(result=done.result._replace(method="minimal", explanation=_WHY_MINIMAL))
        channel.send_started()
        return None

    def _plain(self, request: Compile) -> Attempt:
        done = attempt(self._nvrtc, request, traced=self._can_trace)
        if self._can_trace and done.result.status and done.trace is None and _blames_the_trace(done.result.log):
            done = attempt(self._nvrtc, request, traced=False)
            self._can_trace = _blames_the_trace(done.result.log)
        return done._replace(result=done.result._replace(explanation=request.why_plain))


def _read_only_toolkit(done: Attempt, request: Compile) -> bool:
    """The user's own header can have the name of a toolkit header that is known to work with `--minimal`."""
    return done.trace is not None and all(path.startswith(request.toolkit_dirs) for _, path in done.trace)


def _blames_the_trace(log: str) -> bool:
    return "Xcudafe" in log or "trace_includes" in log
