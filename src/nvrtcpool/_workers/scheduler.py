"""Decides which job runs next, and where. It does no I/O and reads no clock.

The rules:

1. At most `width` workers are busy.
2. Higher priorities start first, and equal ones in the order of their submission.
3. A worker serves one lane, that of its first job, because some flags change what NVRTC makes of later jobs.
4. An idle worker is used before a new one starts, and the last used first.
5. There are at most `width` workers, and one more for each of up to two further lanes. Beyond that, an idle worker of
   another lane is replaced. To make that rare, a job for an idle worker may pass a few of equal priority whose lane is
   running.
"""

from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from .queue import J, JobQueue

_MAX_EXTRA = 2
_PASSING = 8  # how far, for each worker, a job may move up under rule 5


class Slot(Protocol):
    lane: str | None


W = TypeVar("W", bound=Slot)


@dataclass(frozen=True)
class Place(Generic[W]):
    """On `worker`, or on a new one if that is None, after ending `retire`."""

    worker: W | None = None
    retire: W | None = None


class Scheduler(Generic[J, W]):
    def __init__(self, width: int) -> None:
        self.width = width
        self.can_spawn = True  # off for a while after a failed start
        self.idle: list[W] = []  # the last used at the end
        self.busy: set[W] = set()
        self.asking: set[J] = set()  # each has a place, though no worker, while it asks whether to start
        self.queue: JobQueue[J] = JobQueue()

    @property
    def workers(self) -> list[W]:
        return [*self.busy, *self.idle]

    @property
    def free(self) -> int:
        return max(self.width - len(self.busy) - len(self.asking), 0)

    def occupy(self, worker: W, lane: str | None) -> None:
        self.remove(worker)
        self.busy.add(worker)
        worker.lane = lane

    def release(self, worker: W) -> None:
        self.busy.discard(worker)
        self.idle.append(worker)

    def remove(self, worker: W) -> None:
        self.busy.discard(worker)
        if worker in self.idle:
            self.idle.remove(worker)

    def next_step(self) -> tuple[J, Place[W]] | None:
        """The job no longer waits. The caller must `occupy` a worker for it, or queue it again."""
        if not self.queue or not self.free:
            return None
        first, *others = self.queue.heads()
        job, place = first, self.place(first.lane)
        if place and place.retire and any(worker.lane == first.lane for worker in self.workers):
            for other in others:
                near = other.priority == first.priority and other.ticket - first.ticket <= _PASSING * self.width
                if near and (worker := self._idle_in(other.lane)):
                    job, place = other, Place(worker)
                    break
        if place is None:
            return None
        self.queue.take(job)
        return job, place

    def place(self, lane: str) -> Place[W] | None:
        if not self.free:
            return None
        if worker := self._idle_in(lane):
            return Place(worker)
        lanes = {worker.lane for worker in self.workers} - {None, lane}
        if self.can_spawn and len(self.workers) < self.width + min(len(lanes), _MAX_EXTRA):
            return Place()
        return Place(retire=self.idle[0]) if self.idle else None

    def _idle_in(self, lane: str) -> W | None:
        # An unused worker has the pool's own library. The lane of a job for another begins with that one's path.
        lanes = (lane,) if lane.startswith("/") else (lane, None)
        fitting = [worker for worker in reversed(self.idle) if worker.lane in lanes]
        return max(fitting, key=lambda worker: worker.lane is not None, default=None)
