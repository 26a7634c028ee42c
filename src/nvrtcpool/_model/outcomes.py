"""What a pool reports: the outcome of each job in a `map`, and its own counts."""

from dataclasses import dataclass

from .._base.errors import ConfigError
from .._base.records import public
from .binary import Binary
from .errors import CompileError
from .job import JobGiven


@public
@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What came of one job: a `binary`, or an `error` that is the job's own."""

    job: JobGiven
    binary: Binary | None = None
    error: CompileError | ConfigError | None = None
    seconds: float = 0.0

    @property
    def ok(self) -> bool:
        return self.error is None

    def result(self) -> Binary:
        """Returns the binary, or raises the job's error, as a future does."""
        if self.error is not None:
            raise self.error.with_traceback(None)  # each raise would add to the traceback
        assert self.binary is not None
        return self.binary


@public
@dataclass(frozen=True, kw_only=True)
class WorkerStats:
    pid: int
    busy: bool
    rss: int


@public
@dataclass(frozen=True, kw_only=True)
class Stats:
    """`compiled` counts the jobs that a worker answered, compile errors included. `cache_hits` includes `pack_hits`."""

    workers: tuple[WorkerStats, ...] = ()
    spawned: int = 0
    compiled: int = 0
    cache_hits: int = 0
    pack_hits: int = 0
    crashes: int = 0
    timeouts: int = 0
