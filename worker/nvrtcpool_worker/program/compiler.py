"""Compiles a job in this worker: with a precompiled header, with `--minimal`, or plainly.

If a speed-up fails or leaves any doubt, the job is compiled again plainly, and only that result is reported.
What only some jobs need is imported when one does, so that a first result comes sooner.
"""

import os
import time
from collections.abc import Callable, Sequence
from functools import cached_property

from ..common.flags import Flag, parse
from ..common.wire import Compile, Result
from .attempt import Attempt, attempt
from .minimal import Minimal
from .nvrtc import Nvrtc


class Compiler:
    def __init__(self, nvrtc: Nvrtc) -> None:
        self._nvrtc = nvrtc
        self._minimal = Minimal(nvrtc)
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
        done = self._sped_up(request, flags) or self._plain(request)
        self._minimal.note(done)
        result = done.result._replace(seconds=time.perf_counter() - start, parse_seconds=done.parsed_at - start_at)
        if request.track:
            result = result._replace(dependencies=dependencies.of_attempt(request, flags, done, began))
        return result

    def _sped_up(self, request: Compile, flags: Sequence[Flag]) -> Attempt | None:
        if not (request.accelerate and self._can_trace):
            return None
        return (self._with_precompiled_header if request.pch else self._minimal.compile)(request, flags)

    @cached_property
    def _with_precompiled_header(self) -> Callable[[Compile, Sequence[Flag]], Attempt | None]:
        from .precompiled import PrecompiledHeaders

        return PrecompiledHeaders(self._nvrtc).compile

    def _plain(self, request: Compile) -> Attempt:
        done = attempt(self._nvrtc, request, traced=self._can_trace)
        if self._can_trace and done.result.status and done.trace is None and _blames_the_trace(done.result.log):
            done = attempt(self._nvrtc, request, traced=False)
            self._can_trace = _blames_the_trace(done.result.log)
        return done._replace(result=done.result._replace(explanation=request.why_plain))


def _blames_the_trace(log: str) -> bool:
    return "Xcudafe" in log or "trace_includes" in log
