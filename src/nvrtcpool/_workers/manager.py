"""The thread that runs a pool's workers.

Each step reads replies, checks the limits and hands out work. Only then does it pass the replies on, so that no worker
waits for them. It also starts every worker, because a worker dies with the thread that started it.
"""

import time
from contextlib import suppress

from nvrtcpool_worker.common import wire

from .._base import room
from .._base.errors import Error, PoolClosed
from .._base.loop import Respond
from .._base.threads import survive
from .._cache import Claims, Locks, Table
from .._checkpoints.checkpoint_set import POOL_KEEPS_SECONDS, CheckpointSet
from .._checkpoints.outline import outline_of
from .._checkpoints.policy import CheckpointPolicy
from .._cuda.toolkit import Library
from .._model.outcomes import Stats
from .._resolve.memory import MemoryLimit
from .._system.machine import free_descriptors, usable_memory
from . import snapshot
from .backend import Backend
from .dispatcher import Dispatcher
from .local_jobs import LocalJobs
from .monitor import Monitor
from .scheduler import Scheduler
from .spawner import Spawner
from .submission import Submission
from .worker import Worker, WorkerState
from .worker_set import WorkerSet

_CHECK_SECONDS = 0.02
_REAP_SECONDS = 0.002


class Manager(Backend):
    name = "manager"
    _jobs: LocalJobs

    def __init__(
        self,
        width: int,
        library: Library,
        limit: MemoryLimit,
        table: Table | None,
        keep_seconds: float = POOL_KEEPS_SECONDS,
    ) -> None:
        """An unused checkpoint is kept for `keep_seconds`, while memory allows."""
        self.library = library  # the one for `warm`; each job names its own
        self._claims = Claims(table, Locks(table.store.entries)) if table else None
        policy = CheckpointPolicy(usable_memory, free_descriptors)
        super().__init__(width, LocalJobs(policy, self._claims))
        self._scheduler = Scheduler(width, self._jobs.queue, self._jobs.being_read)
        self._workers = WorkerSet(self, self._hear, limit, table.store.folder if table else None)
        self._spawner = Spawner(self._scheduler, self._workers, self._on_failed_start)
        self._checkpoints = CheckpointSet(policy, self._jobs, self._workers, self._spawner, keep_seconds)
        parts = self._jobs, self._scheduler, self._workers, self._spawner, self._checkpoints
        self._dispatcher, self._monitor = Dispatcher(*parts), Monitor(*parts)
        self._warming: dict[Respond[object], int] = {}
        self._last_check = 0.0
        self._check_due: float | None = None  # None while there is nothing to watch

    def submit(self, submission: Submission) -> None:
        submission.outline = outline_of(submission.job.request, submission.lane.library)  # on the caller's time
        super().submit(submission)

    def stats(self) -> Stats:
        with suppress(PoolClosed):
            if self._thread:
                return self.call(self._stats)
        return Stats(spawned=self._spawner.spawned)

    def take_snapshot(self) -> snapshot.Snapshot:
        return self.call(lambda: snapshot.take(self._workers, self._jobs.unfinished, self._checkpoints.all))

    def is_warm(self, count: int) -> bool:
        return self._thread is not None and self.call(lambda: self._count_ready() >= count)

    def warm(self, count: int, respond: Respond[object]) -> None:
        self._warming[respond] = count

    def _stats(self) -> Stats:
        return Stats(workers=snapshot.worker_stats(self._workers), spawned=self._spawner.spawned)

    def _withdraw(self, job: Submission) -> None:
        if job in self._jobs.unfinished:
            self._dispatcher.cancel(job)
        self._jobs.release_claim(job)

    def _set_paused(self, paused: bool, respond: Respond[object]) -> None:
        (self._workers.pause if paused else self._workers.resume)()
        respond(None)

    def _give_way(self) -> None:
        self.post(self._checkpoints.give_way)

    def _hear(self, worker: Worker) -> None:
        if isinstance(message := self._monitor.hear(worker), wire.Hello):
            self.hellos[worker.lane.library.path] = message
            self._spawner.on_hello(worker.lane.library)
        if isinstance(message, (wire.Hello, wire.Forked)):
            self._dispatcher.on_ready(worker)

    def _step(self) -> float | None:
        """Most steps have one thing to do, and a job waits through three steps, so each part is guarded."""
        jobs, workers = self._jobs, self._workers
        if self._check_due is not None and not workers.paused and (now := workers.now()) >= self._check_due:
            self._last_check = now
            self._spawner.resume_if_due(now)
            self._monitor.check_limits()
            self._checkpoints.expire()
            jobs.tend_claims()
            if not self._stopping:
                self._dispatcher.make_checkpoint_beside()
        if workers.dying:
            self._monitor.reap()
        if jobs.deferred:
            jobs.check_deferred()
        if not workers.paused and not self._stopping:
            self._dispatcher.dispatch()
            if self._warming:
                self._warm_up()
        if self._checkpoints.all:
            room.holders.get().add(self._give_way)
        elif not (workers.dying and self._checkpoints.has_dying_processes):
            room.holders.get().discard(self._give_way)
        seconds = self._longest_wait()
        jobs.deliver()  # last, so that the thread that it wakes does not have to wait for the interpreter's lock
        return seconds

    def _longest_wait(self) -> float | None:
        """It also sets the time of the next check of limits."""
        now, waits = self._workers.now(), [_REAP_SECONDS] if self._workers.dying else []
        self._check_due = self._checkpoints.next_expiry if self._checkpoints.all else None
        if self._spawner.is_waiting or any(worker.needs_watching for worker in self._workers.live):
            self._check_due = self._last_check + _CHECK_SECONDS
        if self._check_due is not None and not self._workers.paused:
            waits.append(self._check_due - now)
        if self._jobs.deferred:
            waits.append(self._jobs.next_check - time.monotonic())
        return max(min(waits), 0) if waits else None

    def _finish(self) -> None:
        survive(self._workers.kill_all)
        if self._claims:
            survive(self._claims.close)
        room.holders.get().discard(self._give_way)
        self._end_warming(self.error or PoolClosed("the pool was closed while it was warming"))
        super()._finish()

    def _plain_workers(self) -> list[Worker]:
        return [each for each in self._scheduler.workers if each.is_plain and each.lane.library == self.library]

    def _count_ready(self) -> int:
        return sum(worker.state is not WorkerState.STARTING for worker in self._plain_workers())

    def _warm_up(self) -> None:
        while self._warming and len(self._plain_workers()) < max(self._warming.values()):
            if isinstance(worker := self._spawner.spawn(self.library), Error):
                self._spawner.on_failed_spawn(worker, self.library)
                break
            self._scheduler.release(worker)
        for respond, count in list(self._warming.items()):
            if self._count_ready() >= count:
                del self._warming[respond]
                respond(None)

    def _end_warming(self, error: Error) -> None:
        while self._warming:
            self._warming.popitem()[0](error)

    def _on_failed_start(self, error: Error, library: Library) -> None:
        """The library's workers carry on. If there are none, its queued jobs fail, and are not retried."""
        if library == self.library:
            self._end_warming(error)
        if not any(worker.lane.library == library for worker in self._scheduler.workers):
            for job in self._jobs.queue:
                if job.lane.library == library:
                    self._jobs.end(job, error)
