"""What a manager is doing at one moment, copied so that another thread can read it."""

from typing import NamedTuple

from .._checkpoints.checkpoint import Checkpoint
from .._checkpoints.router import CheckpointRouter
from .._model.outcomes import WorkerStats
from .._resolve.resolver import ResolvedJob
from .._workers.account import Span
from .._workers.manager import Manager
from .._workers.submission import RUNNING, JobState, Submission


class CheckpointStats(NamedTuple):
    """One checkpoint, as `nvrtcpool status` describes it."""

    name: str  # of the job for which it was made
    includes: list[str]
    state: str
    pid: int | None
    served: int
    saved: float  # seconds
    idle: float


class Activity(NamedTuple):
    """A manager's workers, jobs and checkpoints at one moment."""

    workers: tuple[WorkerStats, ...]
    running: dict[int | None, tuple[ResolvedJob, Span]]  # by the worker's pid
    waiting: list[tuple[ResolvedJob, JobState]]
    checkpoints: list[CheckpointStats]
    paused: bool


def activity_of(manager: Manager) -> Activity:
    """Copies what the manager is doing now. The manager's thread makes the copy, and the caller waits for it."""
    return manager.call(lambda: _copy(manager))


def _copy(manager: Manager) -> Activity:
    workers, router = manager.workers, manager.router
    running = {
        worker.process.pid: (worker.work.job, worker.span)
        for worker in workers.live
        if isinstance(worker.work, Submission) and worker.span
    }
    unfinished = manager.jobs.unfinished
    waiting = [(submission.job, submission.state) for submission in unfinished if submission.state is not RUNNING]
    checkpoints = router.checkpoints.all if isinstance(router, CheckpointRouter) else []
    described = [_checkpoint_stats(checkpoint, workers.now()) for checkpoint in checkpoints]
    return Activity(manager.stats_now().workers, running, waiting, described, workers.paused)


def _checkpoint_stats(checkpoint: Checkpoint, now: float) -> CheckpointStats:
    operands = (operand for cut, operand in checkpoint.outline.includes.items() if cut <= checkpoint.request.cut)
    return CheckpointStats(
        name=checkpoint.request.job.name,
        includes=[operand.decode(errors="replace") for operand in operands if operand],
        state=checkpoint.state.name.lower(),
        pid=checkpoint.worker.process.pid if checkpoint.worker else None,
        served=checkpoint.served,
        saved=round(checkpoint.profit, 3),
        idle=round(now - checkpoint.last_used, 3),
    )
