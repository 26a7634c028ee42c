"""One call of the compiler, with all that came of it."""

import os
import time
from collections.abc import Sequence
from typing import NamedTuple

from . import printed
from .nvrtc import LibraryError, Nvrtc
from .wire import OUT_OF_MEMORY, Compile, Result


class Attempt(NamedTuple):
    result: Result
    trace: printed.Trace | None  # None unless it is known to be complete
    parse_seconds: float = 0.0
    pch_heap_wanted: int = 0


def attempt(nvrtc: Nvrtc, request: Compile, extra_flags: Sequence[str] = (), *, traced: bool) -> Attempt:
    flags = [*printed.TRACE_FLAGS] if traced else []
    # NVRTC's own cache ignores some options, and starts the CUDA driver even when the environment disables it.
    if nvrtc.version >= (12, 9):
        flags.append("--no-cache")
    flags += [*extra_flags, *request.flags, *(f"-I{folder}" for folder in request.toolkit_dirs)]

    began, began_at = time.perf_counter(), time.time()
    log, outputs, names, heap = b"", {}, {}, 0
    try:
        with nvrtc.program(request) as program:
            status = program.compile(flags)
            log = program.log()
            if status is None:
                outputs = program.outputs()
                names = {expression: program.lowered_name(expression) for expression in request.name_expressions}
            if any(flag.startswith("--create-pch") for flag in extra_flags):
                heap = program.pch_heap_wanted()
    except LibraryError as error:
        status, outputs = str(error), {}
    seconds = time.perf_counter() - began

    # The trace's last line is printed when the source has been parsed, so the capture's age says how long that took.
    parse_seconds = min(os.fstat(2).st_mtime - began_at, seconds)
    output, trace, complete = printed.take(2), printed.Trace(), False
    if traced:
        trace, complete, output = printed.split_trace(output, request.directory, request.headers)
    text = printed.readable(log) + printed.readable(output)
    if status and printed.reports_no_memory(text):
        status = OUT_OF_MEMORY
    return Attempt(Result(status, text, outputs, names, seconds), trace if complete else None, parse_seconds, heap)
