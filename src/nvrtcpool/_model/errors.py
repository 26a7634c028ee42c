"""The errors that are a job's own fault, so that a search may skip it. A broken machine raises other errors."""

from __future__ import annotations

from signal import Signals
from typing import TYPE_CHECKING, Any, Literal, Protocol

from .._base.errors import ConfigError, Error
from .._base.records import public
from .binary import read_diagnostics
from .job import Job, JobGiven, StrPath

if TYPE_CHECKING:
    from .diagnostics import Diagnostic


class Reproducer(Protocol):
    """All that it takes to repeat a failure. It can be pickled."""

    def save(self, path: StrPath, error: CompileError) -> None: ...


@public
class CompileError(Error):
    """This job failed. `status` is NVRTC's name for the result, if it returned one."""

    def __init__(self, message: str, *, log: str = "", job: Job | None = None, status: str | None = None) -> None:
        super().__init__(message)
        self.log = log
        self.job: JobGiven | None = job
        self.status = status
        self.cached = False  # whether the cache or a pack remembered it
        self._seconds, self._supplement = 0.0, b""
        self._reproducer: Reproducer | None = None

    @property
    def diagnostics(self) -> tuple[Diagnostic, ...]:
        """The log's errors, warnings and remarks as records, in order."""
        return read_diagnostics(self.log, self._supplement)

    def __str__(self) -> str:
        return f"{self.args[0]}\n{self.log}".rstrip()

    def __setstate__(self, state: dict[str, Any] | None) -> None:
        """Restores a pickled error, also from the first release, which had another name for the reproducer."""
        for name, value in (state or {}).items():
            setattr(self, "_reproducer" if name == "_evidence" else name, value)

    def save(self, path: StrPath) -> None:
        """Writes the job, with the user's headers as they are now, to one file for `nvrtcpool replay`."""
        if self._reproducer is None:
            raise ConfigError("this error did not come from a pool, so it has no job to save")
        self._reproducer.save(path, self)


@public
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


@public
class CompileTimeout(CompileError):
    """The compile ran past its time-out, and was killed."""


@public
class CompileOutOfMemory(CompileError):
    """The compile passed the memory limit, or could not allocate."""


@public
class FlagRefused(ConfigError, CompileError):
    """The library does not take one of the job's flags."""


Status = Literal["ok", "error", "crash", "timeout", "memory"]
_STATUSES: dict[type, Status] = {CompilerCrash: "crash", CompileTimeout: "timeout", CompileOutOfMemory: "memory"}


def status_of(error: BaseException | None) -> Status:
    """Names an outcome with the word that reports and JSON use for it."""
    return "ok" if error is None else _STATUSES.get(type(error), "error")
