"""Chooses how to compile a job: with `--minimal`, through a precompiled header, or plainly.

A short cut that fails, or that leaves any doubt, is followed by the plain compile, whose result is the one reported.
What only some jobs need is imported when one does, so that a first result comes sooner.
"""

import os
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from . import minimal
from .attempt import Attempt, attempt
from .flags import Flag, parse
from .nvrtc import Nvrtc
from .wire import OUT_OF_MEMORY, Compile, Result

if TYPE_CHECKING:
    from .precompiled import PrecompiledHeaders


class Compiler:
    def __init__(self, nvrtc: Nvrtc) -> None:
        self._nvrtc = nvrtc
        self._can_trace = True
        self.precompiled: PrecompiledHeaders | None = None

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

            began = dependencies.start_clock(request, flags)

        start = time.perf_counter()
        done = self._accelerated(request, flags) if request.accelerate and self._can_trace else self._plain(request)
        result = done.result._replace(seconds=time.perf_counter() - start)
        if request.track:
            result = result._replace(dependencies=dependencies.record(request, flags, done.trace, began))
        return result

    def make_room(self) -> None:
        """What is kept for a precompiled header must not count against a job that does without one."""
        if self.precompiled:
            self.precompiled.release_memory()

    def _accelerated(self, request: Compile, flags: Sequence[Flag]) -> Attempt:
        if minimal.suits(request, flags, self._nvrtc):
            self.make_room()
            done = attempt(self._nvrtc, request, ("--minimal",), traced=True)
            if done.result.status == OUT_OF_MEMORY or (not done.result.status and _read_only_toolkit(done, request)):
                return done
            return self._plain(request)

        from . import prologue

        start = prologue.split(request.source)
        if start is None or self._nvrtc.version < (12, 8) or not prologue.allows(flags):
            return self._plain(request)
        from . import dependencies, precompiled

        self.precompiled = self.precompiled or precompiled.PrecompiledHeaders(self._nvrtc)
        if through_header := self.precompiled.compile(request, flags, start):
            return through_header
        began = dependencies.start_clock(request._replace(track=True), flags)
        done = self._plain(request)
        offer = self.precompiled.offer(request, flags, start, done, began)
        return done._replace(result=done.result._replace(offer=offer))

    def _plain(self, request: Compile) -> Attempt:
        self.make_room()
        done = attempt(self._nvrtc, request, traced=self._can_trace)
        if self._can_trace and done.result.status and done.trace is None and _blames_the_trace(done.result.log):
            done = attempt(self._nvrtc, request, traced=False)
            self._can_trace = _blames_the_trace(done.result.log)
        return done


def _read_only_toolkit(done: Attempt, request: Compile) -> bool:
    """The user's own header can go by the name of one that is known to work with `--minimal`."""
    return done.trace is not None and all(path.startswith(request.toolkit_dirs) for _, path in done.trace)


def _blames_the_trace(log: str) -> bool:
    return "Xcudafe" in log or "trace_includes" in log
