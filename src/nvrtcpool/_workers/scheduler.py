"""Decides which job runs next, and where. It does no I/O and reads no clock.

The rules:

1. At most `width` workers are busy.
2. Higher priorities start first, and equal ones in the order of their submission.
3. A worker serves one lane, that of its first job, because some flags change what NVRTC makes of later jobs.
4. An idle worker is used before a new one starts, and the last used first.
5. There are at most `width` workers, and one more for each further lane. Beyond that, an idle worker of another lane
   is replaced. To make that rare, a job for an idle worker may pass a few of equal priority whose lane is running.
"""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Generic, Protocol, TypeVar

_PASSING = 8  # how far, for each worker, a job may move up under rule 5


class Queued(Protocol):
    lane: str
    priority: int
    ticket: int  # 0 until it is first queued


class Slot(Protocol):
    lane: str | None


J = TypeVar("J", bound=Queued)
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
        # Each job's live entry. Withdrawn entries stay in the heaps until they surface.
        self._waiting: dict[J, int] = {}
        self._heaps: dict[str, list[tuple[int, int, int, J]]] = {}
        self._numbers = count(1)

    @property
    def workers(self) -> list[W]:
        return [*self.busy, *self.idle]

    @property
    def free(self) -> int:
        return max(self.width - len(self.busy), 0)

    def add(self, job: J) -> None:
        """A job that comes back, or whose priority has changed, keeps its place among its equals."""
        self.withdraw(job)
        entry = self._waiting[job] = next(self._numbers)
        job.ticket = job.ticket or entry
        heap = self._heaps.setdefault(job.lane, [])
        heapq.heappush(heap, (-job.priority, job.ticket, entry, job))
        if len(heap) > 2 * len(self._waiting) + 64:
            heap[:] = sorted(item for item in heap if self._waiting.get(item[3]) == item[2])

    def withdraw(self, job: J) -> bool:
        """Whether the job was waiting."""
        if self._waiting.pop(job, None) is None:
            return False
        if not self._waiting:
            self._heaps.clear()
        return True

    def withdraw_all(self) -> list[J]:
        return [job for job in list(self._waiting) if self.withdraw(job)]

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
        """The job no longer waits. The caller must `occupy` a worker for it, or `add` it again."""
        if not self._waiting or not self.free:
            return None
        first, *others = sorted(self._heads(), key=lambda job: (-job.priority, job.ticket))
        job, place = first, self.place(first.lane)
        if place and place.retire and any(worker.lane == first.lane for worker in self.workers):
            for other in others:
                near = other.priority == first.priority and other.ticket - first.ticket <= _PASSING * self.width
                if near and (worker := self._idle_in(other.lane)):
                    job, place = other, Place(worker)
                    break
        if place is None:
            return None
        self.withdraw(job)
        return job, place

    def place(self, lane: str) -> Place[W] | None:
        if not self.free:
            return None
        if worker := self._idle_in(lane):
            return Place(worker)
        lanes = {worker.lane for worker in self.workers} - {None, lane}
        if self.can_spawn and len(self.workers) < self.width + len(lanes):
            return Place()
        return Place(retire=self.idle[0]) if self.idle else None

    def _heads(self) -> Iterator[J]:
        for heap in self._heaps.values():
            while heap and self._waiting.get(heap[0][3]) != heap[0][2]:
                heapq.heappop(heap)
            if heap:
                yield heap[0][3]

    def _idle_in(self, lane: str) -> W | None:
        fitting = [worker for worker in reversed(self.idle) if worker.lane in (lane, None)]
        return max(fitting, key=lambda worker: worker.lane is not None, default=None)
