"""The errors. A `CompileError` is the job's fault and a search may skip it; a broken machine is never one."""

from __future__ import annotations

import os
from signal import Signals
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._evidence import Evidence
    from ._job import Job


class Error(Exception):
    """The base of every error that nvrtcpool raises."""


class CompileError(Error):
    """This job failed. `status` is NVRTC's name for the result, if it returned one; `job` is None for a link."""

    def __init__(self, message: str, *, log: str = "", job: Job | None = None, status: str | None = None) -> None:
        super().__init__(message)
        self.log = log
        self.job = job
        self.status = status
        self._seconds = 0.0
        self._evidence: Evidence | None = None

    def __str__(self) -> str:
        return f"{self.args[0]}\n{self.log}".rstrip()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the job, with the user's headers as they are now, to one file for `nvrtcpool replay`."""
        from ._bundle import save

        if self._evidence is None:
            raise ConfigError("this error did not come from a pool, so it has no job to save")
        save(path, self._evidence, self)


class CompilerCrash(CompileError):
    """The worker died. `log` is what it printed. Both `signal` and `exit_code` are None if its status was lost."""

    def __init__(
        self,
        message: str,
        *,
        log: str = "",
        job: Job | None = None,
        signal: Signals | None = None,
        exit_code: int | None = None,
    ) -> None:
        super().__init__(message, log=log, job=job)
        self.signal = signal
        self.exit_code = exit_code


class CompileTimeout(CompileError):
    """The compile ran past its time-out, and was killed."""


class CompileOutOfMemory(CompileError):
    """The compile passed the memory limit, or could not allocate."""


class NvrtcUnavailable(Error):
    """The library was not found, cannot be loaded, or has no version."""


class ToolUnavailable(Error):
    """ptxas, nvdisasm or nvJitLink is missing or does not work."""


class WorkerStartError(Error):
    """No worker process could be started."""


class ConfigError(Error, ValueError):
    """A bad job, option or environment variable."""


class PoolClosed(Error):
    """The pool is closed, or the work belongs to the process that this one was forked from."""
