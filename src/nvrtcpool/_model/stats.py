"""What a pool has done."""

from dataclasses import dataclass

from .._base.public import public


@public
@dataclass(frozen=True, kw_only=True)
class WorkerStats:
    pid: int
    busy: bool
    rss: int


@public
@dataclass(frozen=True, kw_only=True)
class Stats:
    """`compiled` counts the jobs that a worker answered, compile errors included."""

    workers: tuple[WorkerStats, ...] = ()
    spawned: int = 0
    compiled: int = 0
    cache_hits: int = 0
    crashes: int = 0
    timeouts: int = 0
