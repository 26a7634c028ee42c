"""Compile CUDA C++ with NVRTC in a pool of worker processes, where a crash costs one job."""

import sys
from typing import TYPE_CHECKING

if sys.platform != "linux":
    raise ImportError(f"nvrtcpool runs on Linux only, and this is {sys.platform}. On Windows, use WSL 2.")

from ._binary import Binary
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

if TYPE_CHECKING:
    from ._cubin import Kernel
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

_LAZY = {"Kernel": "._cubin", "Target": "._target"}  # compiling needs neither, and start-up time counts

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from importlib import import_module

        return getattr(import_module(_LAZY[name], __name__), name)

    def __dir__() -> list[str]:
        return __all__


# Tracebacks and pickles then name the package, and not a private module that a later release may move.
for _name in set(__all__) - _LAZY.keys():
    globals()[_name].__module__ = __name__
