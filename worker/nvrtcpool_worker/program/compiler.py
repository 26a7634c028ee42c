"""Compiles a job in this worker: with `--minimal`, or plainly.

If a speed-up fails or leaves any doubt, the job is compiled again plainly, and only that result is reported.
What only some jobs need is imported when one does, so that a first result comes sooner.
"""

import time

from ..common import environment
from ..common.flags import parse
from ..common.wire import Compile, Result
from .attempt import Attempt, attempt
from .minimal import Minimal
from .nvrtc import Nvrtc


class Compiler:
    """Compiles one worker's jobs, and remembers from job to job whether `--minimal` and the include trace work."""

    def __init__(self, nvrtc: Nvrtc) -> None:
        self._nvrtc = nvrtc
        self._minimal = Minimal(nvrtc)
        self._can_trace = True

    def compile(self, request: Compile) -> Result:
        """Compiles a job in its working directory, and lists its dependencies if the request asks for them."""
        try:
            environment.enter(request.directory)
        except OSError:  # deleted since the job was submitted
            environment.enter("/")
            request = request._replace(directory="/")
        flags = parse(request.flags)
        began = 0
        if request.track:
            from . import dependencies

            began = dependencies.start_clock(request)

        start, start_at = time.perf_counter(), time.time()
        sped_up = self._minimal.compile(request, flags) if request.accelerate and self._can_trace else None
        done = sped_up or self._plain(request)
        self._minimal.note(done)
        result = done.result._replace(seconds=time.perf_counter() - start, parse_seconds=done.parsed_at - start_at)
        if request.track:
            result = result._replace(dependencies=dependencies.of_attempt(request, flags, done, began))
        return result

    def _plain(self, request: Compile) -> Attempt:
        """Compiles without a speed-up. If NVRTC refuses the flags for the include trace, it compiles without them."""
        done = attempt(self._nvrtc, request, traced=self._can_trace)
        if self._can_trace and done.result.status and done.trace is None and _blames_the_trace(done.result.log):
            done = attempt(self._nvrtc, request, traced=False)
            self._can_trace = _blames_the_trace(done.result.log)
        return done


def _blames_the_trace(log: str) -> bool:
    """Whether the log mentions the flags that ask for the include trace."""
    return "Xcudafe" in log or "trace_includes" in log
