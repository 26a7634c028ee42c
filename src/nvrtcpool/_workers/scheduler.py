"""Decides which job runs next, and where. It does no I/O and reads no clock.

The rules:

1. At most `width` workers are busy.
2. Higher priorities start first. Jobs of equal priority start in the order of their submission.
3. A worker serves one lane, that of its first job, because some flags change what NVRTC makes of later jobs.
4. An idle worker is used before a new worker starts. The most recently used worker goes first.
5. There are at most `width` workers, and one more for each of up to two further lanes. Beyond that, an idle worker of
   another lane is replaced. To make that rare, a job for an idle worker may pass a few jobs of equal priority whose
   lane is running.
6. A library whose last start failed gets a new worker only in place of one of its own, and holds up no other library.
"""

from collections.abc import Container, Sized
from typing import NamedTuple

from .._cuda.toolkit import Library
from .queue import JobQueue
from .submission import Lane, Submission
from .worker import Worker

_MAX_EXTRA = 2
_PASSING = 8  # how far, for each worker, a job may move up under rule 5


class Opening(NamedTuple):
    """Where a job can run: on `worker`, or else on a new worker, once `retire` has been ended."""

    worker: Worker | None = None
    retire: Worker | None = None


class Scheduler:
    def __init__(self, width: int, queue: JobQueue, kept_free: Sized = ()) -> None:
        """An opening is kept free for each item of `kept_free`."""
        self.width = width
        self.can_spawn = True  # off for a moment when the machine is short of something
        self.failing: dict[Library, float] = {}  # the libraries whose last start failed, and when to try again
        self.idle: list[Worker] = []  # the last used at the end
        self.busy: dict[Worker, int] = {}  # each has the lowest number that was free
        self.queue, self._kept_free = queue, kept_free

    @property
    def workers(self) -> list[Worker]:
        return [*self.busy, *self.idle]

    @property
    def free(self) -> int:
        """How many more compiles may start."""
        return max(self.width - len(self.busy) - len(self._kept_free), 0)

    def occupy(self, worker: Worker, lane: Lane) -> None:
        self.remove(worker)
        self.busy[worker] = min(set(range(len(self.busy) + 1)).difference(self.busy.values()))
        worker.lane = lane

    def release(self, worker: Worker) -> None:
        self.busy.pop(worker, None)
        self.idle.append(worker)

    def remove(self, worker: Worker) -> None:
        self.busy.pop(worker, None)
        if worker in self.idle:
            self.idle.remove(worker)

    def next_step(self, passed_over: Container[int] = ()) -> tuple[Submission, Opening] | None:
        """Takes the next job that can start from the queue, unless its client is in `passed_over`."""
        if not self.queue or not self.free:
            return None
        heads = [submission for submission in self.queue.heads() if submission.job.client not in passed_over]
        if self.failing:
            heads = [submission for submission in heads if self.opening(submission.lane)]
        if not heads:
            return None
        first, *others = heads
        submission, opening = first, self.opening(first.lane)
        if opening and opening.retire and any(worker.lane == first.lane for worker in self.workers):
            for other in others:
                near = other.priority == first.priority and other.ticket - first.ticket <= _PASSING * self.width
                if near and (worker := self._idle_in(other.lane)):
                    submission, opening = other, Opening(worker)
                    break
        if opening is None:
            return None
        self.queue.take(submission)
        return submission, opening

    def opening(self, lane: Lane) -> Opening | None:
        """Finds where work of this lane can start now, by the rules 4 to 6. Returns None if it has to wait."""
        if not self.free:
            return None
        if worker := self._idle_in(lane):
            return Opening(worker)
        if lane.library in self.failing:
            return next((Opening(retire=idle) for idle in self.idle if idle.lane.library == lane.library), None)
        lanes = {worker.lane for worker in self.workers if worker.lane.flags is not None} - {lane}
        if self.can_spawn and len(self.workers) < self.width + min(len(lanes), _MAX_EXTRA):
            return Opening()
        return Opening(retire=self.idle[0]) if self.idle else None

    def _idle_in(self, lane: Lane) -> Worker | None:
        """The most recently used idle worker of this lane, or else one that has had no job yet."""
        for wanted in (lane, (lane.library, None)):
            for worker in reversed(self.idle):
                if worker.lane == wanted:
                    return worker
        return None
