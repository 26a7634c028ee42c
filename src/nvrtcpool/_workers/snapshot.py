"""What a manager is doing at one moment, copied so that another thread can read it."""

from collections.abc import Iterable
from typing import NamedTuple

from .._checkpoints.checkpoint import Checkpoint
from .._model.outcomes import WorkerStats
from .._resolve.resolver import ResolvedJob
from .account import Span
from .submission import RUNNING, JobState, Submission
from .worker import WorkerState
from .worker_set import WorkerSet


class CheckpointStats(NamedTuple):
    name: str  # of the job for which it was made
    includes: list[str]
    state: str
    pid: int | None
    served: int
    saved: float  # seconds
    idle: float


class Snapshot(NamedTuple):
    workers: tuple[WorkerStats, ...]
    running: dict[int | None, tuple[ResolvedJob, Span]]  # by the worker's pid
    waiting: list[tuple[ResolvedJob, JobState]]
    checkpoints: list[CheckpointStats]
    paused: bool


def worker_stats(workers: WorkerSet) -> tuple[WorkerStats, ...]:
    return tuple(
        WorkerStats(
            pid=each.process.pid,
            busy=each.work is not None and each.state is not WorkerState.PARKED,
            rss=each.process.memory(workers.reader)[0],
        )
        for each in workers.live
        if each.process.pid
    )


def take(workers: WorkerSet, jobs: Iterable[Submission], checkpoints: Iterable[Checkpoint]) -> Snapshot:
    running = {
        each.process.pid: (each.work.job, each.span)
        for each in workers.live
        if isinstance(each.work, Submission) and each.span
    }
    waiting = [(each.job, each.state) for each in jobs if each.state is not RUNNING]
    described = [_checkpoint_stats(each, workers.now()) for each in checkpoints]
    return Snapshot(worker_stats(workers), running, waiting, described, workers.paused)


def _checkpoint_stats(checkpoint: Checkpoint, now: float) -> CheckpointStats:
    operands = (each for cut, each in checkpoint.outline.includes.items() if cut <= checkpoint.request.cut)
    return CheckpointStats(
        name=checkpoint.request.job.name,
        includes=[each.decode(errors="replace") for each in operands if each],
        state=checkpoint.state.name.lower(),
        pid=checkpoint.worker.process.pid if checkpoint.worker else None,
        served=checkpoint.served,
        saved=round(checkpoint.profit, 3),
        idle=round(now - checkpoint.last_used, 3),
    )
