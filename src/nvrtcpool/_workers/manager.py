"""The backend whose workers are this process's children, and the thread that runs them.

                     ┌───────┐   ┌───────────┐   ┌──────┐   ┌────────┐   ┌────────┐
    a submission ──► │ queue ├──►│ scheduler ├──►│ gate ├──►│ router ├──►│ worker │
                     └───▲───┘   └───────────┘   └──────┘   └────────┘   └───┬────┘
                         │      lost before it had started  ┌─────────┐      │ a result, a passed limit
                         └──────────────────────────────────┤ monitor │◄─────┘ or a death
    its reply ◄─────────────────────────────────────────────┴─────────┘

Each step of the thread reads replies, checks the limits and hands out work. Only then does it pass the replies on, so
that no worker waits for them. It also starts every worker, because a worker dies with the thread that started it.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from nvrtcpool_worker.common import wire

from .._base.errors import Error, PoolClosed
from .._base.loop import Respond
from .._base.threads import survive
from .._cuda.toolkit import Library
from .._model.outcomes import Stats, WorkerStats
from .._resolve.memory import MemoryLimit
from .backend import Backend
from .gate import Gate
from .jobs import Jobs
from .monitor import Monitor
from .router import Parts, Router
from .scheduler import Opening, Scheduler
from .spawner import Spawner
from .submission import Submission
from .worker import Worker, WorkerState
from .worker_set import WorkerSet

_CHECK_SECONDS = 0.02
_REAP_SECONDS = 0.002


class Manager(Backend):
    name = "manager"

    def __init__(
        self,
        width: int,
        library: Library,
        limit: MemoryLimit,
        make_router: Callable[[Parts], Router] = Router,
        make_gate: Callable[[Jobs], Gate] = Gate,
        cache: Path | None = None,
    ) -> None:
        super().__init__(width)
        self.library = library  # the one for `warm`; each job names its own
        self._gate = make_gate(self.jobs)
        self._scheduler = Scheduler(width, self.jobs.queue, self._gate.kept_free)
        self.workers = WorkerSet(self, self._hear, limit, cache)
        self._spawner = Spawner(self._scheduler, self.workers, self._on_failed_start)
        parts = Parts(self.jobs, self._gate, self._scheduler, self.workers, self._spawner)
        self.router = make_router(parts)
        self._monitor = Monitor(parts, self.router, limit)
        self._warming: dict[Respond[object], int] = {}  # who waits for how many workers
        self._last_check = 0.0
        self._check_due: float | None = None  # None while there is nothing to watch

    def submit(self, submission: Submission) -> None:
        self.router.prepare(submission)
        super().submit(submission)

    def stats(self) -> Stats:
        with suppress(PoolClosed):
            if self._thread:
                return self.call(self.stats_now)
        return Stats(spawned=self._spawner.spawned)

    def is_warm(self, count: int) -> bool:
        return self._thread is not None and self.call(lambda: self._count_ready() >= count)

    # On the manager's thread.

    def _step(self) -> float | None:
        """Checks limits, reaps, hands out work and delivers. A job waits through three steps, so each must be quick."""
        workers = self.workers
        if self._check_due is not None and not workers.paused and (now := workers.now()) >= self._check_due:
            self._last_check = now
            self._spawner.resume_if_due(now)
            self._monitor.check_limits()
            self._gate.tend()
            self.router.tend(may_start_work=not self._stopping)
        if workers.dying:
            self._monitor.reap()
        self._gate.check_deferred()
        if not workers.paused and not self._stopping:
            self.router.dispatch()
            if self._warming:
                self._warm_up()
        seconds = self._plan_wait()
        self.jobs.deliver()  # last, so that the thread that it wakes does not have to wait for the interpreter's lock
        return seconds

    def _plan_wait(self) -> float | None:
        """Sets the time of the next check of limits, and returns how long the thread may sleep."""
        waits = [_REAP_SECONDS] if self.workers.dying else []
        self._check_due = self.router.end_step()
        if self._spawner.is_waiting or any(worker.needs_watching for worker in self.workers.live):
            self._check_due = self._last_check + _CHECK_SECONDS
        if self._check_due is not None and not self.workers.paused:
            waits.append(self._check_due - self.workers.now())
        if (gate_due := self._gate.next_check()) is not None:
            waits.append(gate_due - time.monotonic())
        return max(min(waits), 0) if waits else None

    def _hear(self, worker: Worker) -> None:
        if isinstance(message := self._monitor.hear(worker), wire.Hello) and (path := worker.lane.library.path):
            self.hellos[path] = message  # a worker without an NVRTC only links

    def _withdraw(self, submission: Submission) -> None:
        place = submission.at
        super()._withdraw(submission)
        if isinstance(place, Worker):
            self._spawner.kill(place)
        self._gate.release(submission)

    def _set_paused(self, paused: bool, respond: Respond[object]) -> None:
        (self.workers.pause if paused else self.workers.resume)()
        respond(None)

    def _on_failed_start(self, error: Error, library: Library) -> None:
        """Fails the queued jobs of a library for which no worker could start, unless it has other workers."""
        if library == self.library:
            self._end_warming(error)
        if not any(worker.lane.library == library for worker in self._scheduler.workers):
            for submission in self.jobs.queue:
                if submission.lane.library == library:
                    self.jobs.end(submission, error)

    def _finish(self) -> None:
        for close in (self.workers.kill_all, self._gate.close, self.router.close):
            survive(close)
        self._end_warming(self.error or PoolClosed("the pool was closed while it was warming"))
        super()._finish()

    def stats_now(self) -> Stats:
        busy, reader = self._scheduler.busy, self.workers.reader
        workers = tuple(
            WorkerStats(pid=worker.process.pid, busy=worker in busy, rss=worker.process.memory(reader)[0])
            for worker in self.workers.live
            if worker.process.pid
        )
        return Stats(workers=workers, spawned=self._spawner.spawned)

    # Starting workers ahead of their jobs.

    def warm(self, count: int, respond: Respond[object]) -> None:
        self._warming[respond] = count

    def _warm_up(self) -> None:
        """Starts the workers that `warm` has asked for, and responds to each caller whose workers are ready."""
        while self._warming and len(self._ordinary_workers()) < max(self._warming.values()):
            if isinstance(worker := self._spawner.worker_for(Opening(), self.library), Error):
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

    def _ordinary_workers(self) -> list[Worker]:
        workers = self._scheduler.workers
        return [worker for worker in workers if not worker.is_lent and worker.lane.library == self.library]

    def _count_ready(self) -> int:
        return sum(worker.state is not WorkerState.STARTING for worker in self._ordinary_workers())
