"""Compile CUDA C++ with NVRTC in a pool of worker processes, where a crash costs one job."""

import sys

if sys.platform != "linux":
    raise ImportError(f"nvrtcpool runs on Linux only, and this is {sys.platform}. On Windows, use WSL 2.")

from ._binary import Binary
from ._cubin import Kernel
from ._errors import (
    CompileError,
    CompileOutOfMemory,
    CompilerCrash,
    CompileTimeout,
    ConfigError,
    Error,
    NvrtcUnavailable,
    PoolClosed,
    ToolUnavailable,
    WorkerStartError,
)
from ._job import Job
from ._map import Outcome
from ._options import Options
from ._pool import Pool, compile
from ._target import Target

__all__ = [
    "Binary",
    "CompileError",
    "CompileOutOfMemory",
    "CompileTimeout",
    "CompilerCrash",
    "ConfigError",
    "Error",
    "Job",
    "Kernel",
    "NvrtcUnavailable",
    "Options",
    "Outcome",
    "Pool",
    "PoolClosed",
    "Target",
    "ToolUnavailable",
    "WorkerStartError",
    "compile",
]

# Pickles and tracebacks then name the package, and not a private module that a later release may move.
for _name in __all__:
    globals()[_name].__module__ = __name__
del _name, sys
