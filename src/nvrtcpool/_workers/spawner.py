"""Starts and ends workers, and decides what a failed start means. Only the manager's thread calls it.

A start may fail because checkpoints hold the descriptors, processes or memory. So if any pool held checkpoints when the
start began, they are dropped and the start is tried again. Any other failure is reported, and the library makes do
with its other workers for a while. If it has none, its queued jobs fail, and its next job tries anew.
"""

import signal
from collections.abc import Callable

from .._base import room
from .._base.errors import Error, WorkerStartError, describe_exit
from .._cuda.toolkit import Library
from .scheduler import Scheduler
from .worker import RETIRED, Fault, Worker
from .worker_set import WorkerSet

_BACKOFF_SECONDS = 5.0
_MAX_KILLED_AGAIN = 3  # starts that may be killed in a row, beyond one for each worker

# The libraries that any pool has started a worker for. A broken library must not cost others their checkpoints.
_sound_libraries: set[Library] = set()


class Spawner:
    def __init__(self, scheduler: Scheduler, workers: WorkerSet, failed: Callable[[Error, Library], None]) -> None:
        self.spawned = 0
        self._scheduler, self._workers, self._failed = scheduler, workers, failed
        self._killed_starts = 0  # in a row
        self._began_beside_checkpoints = False  # the last spawn

    @property
    def is_waiting(self) -> bool:
        return not self._scheduler.can_spawn or bool(self._scheduler.failing)

    def spawn(self, library: Library) -> Worker | Error:
        """The caller passes an error on to `on_failed_spawn`, once its job is back in the queue."""
        self._began_beside_checkpoints = bool(room.holders.get())
        try:
            worker = self._workers.spawn(library)
        except WorkerStartError as error:
            return error
        worker.began_beside_checkpoints = self._began_beside_checkpoints
        self.spawned += 1
        return worker

    def kill(self, worker: Worker, fault: Fault = RETIRED) -> None:
        if worker in self._workers.live:
            self._scheduler.remove(worker)
            self._workers.kill(worker, fault)

    def resume_if_due(self, now: float) -> None:
        self._scheduler.can_spawn = True
        self._scheduler.failing = {each: until for each, until in self._scheduler.failing.items() if now < until}

    def resume_if_no_workers(self) -> None:
        for library in list(self._scheduler.failing):
            workers = *self._scheduler.workers, *(each.worker for each in self._workers.dying)
            if not any(worker.lane.library == library for worker in workers):
                del self._scheduler.failing[library]

    def on_hello(self, library: Library) -> None:
        self._killed_starts = 0
        _sound_libraries.add(library)

    def on_early_death(self, worker: Worker, fault: Fault) -> None:
        """A kill from outside says nothing about the next start, unless it keeps happening."""
        self._killed_starts += 1
        status = worker.process.exit_status
        by_chance = fault.blameless or (not fault.detail and status in (-signal.SIGKILL, -signal.SIGTERM))
        if by_chance and self._killed_starts <= self._scheduler.width + _MAX_KILLED_AGAIN:
            return
        if worker.lane.library in _sound_libraries and (room.release_checkpoints() or worker.began_beside_checkpoints):
            self._try_later()
        else:
            how = f"was killed because {fault.detail}" if fault.detail else describe_exit(status)
            self._give_up(self._workers.start_error(worker, how), worker.lane.library)

    def on_failed_spawn(self, error: Error, library: Library) -> None:
        if room.release_checkpoints() or self._began_beside_checkpoints or self._workers.dying:
            self._try_later()
        else:
            self._give_up(error, library)

    def _try_later(self) -> None:
        """At the next check of limits, when what is being freed may be free."""
        self._scheduler.can_spawn = False

    def _give_up(self, error: Error, library: Library) -> None:
        self._scheduler.failing[library] = self._workers.now() + _BACKOFF_SECONDS
        self._failed(error, library)
