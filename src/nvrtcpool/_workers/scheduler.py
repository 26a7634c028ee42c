"""Decides which job runs next, and where. It does no I/O and reads no clock.

The rules:

1. At most `width` workers are busy.
2. Higher priorities start first, and equal ones in the order of their submission.
3. A worker serves one lane, that of its first job, because some flags change what NVRTC makes of later jobs.
4. An idle worker is used before a new one starts: one that holds the job's precompiled header, else the last used.
5. There are at most `width` workers, and one more for each further lane. Beyond that, an idle worker of another lane
   is replaced. To make that rare, a job for an idle worker may pass a few of equal priority whose lane is running.
"""

import heapq
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Generic, Protocol, TypeVar

_PASSING = 8  # how far, for each worker, a job may move up under rule 5


class Queued(Protocol):
    lane: str
    family: bytes | None
    priority: int
    ticket: int  # 0 until it is first queued


class Slot(Protocol):
    lane: str | None
    holds: dict[bytes, int]


J = TypeVar("J", bound=Queued)
W = TypeVar("W", bound=Slot)


@dataclass(frozen=True)
class Step(Generic[J, W]):
    """Run `job` on `worker`, or on a new one if that is None, after ending `retire`."""

    job: J
    worker: W | None = None
    retire: W | None = None


class Scheduler(Generic[J, W]):
    def __init__(self, width: int) -> None:
        self.width = width
        self.can_spawn = True  # off for a while after a failed start
        self.idle: list[W] = []  # the last used at the end
        self.busy: set[W] = set()
        self.waiting_by_family: Counter[bytes | None] = Counter()
        # Each job's live entry. Withdrawn entries stay in the heaps until they surface.
        self._waiting: dict[J, int] = {}
        self._heaps: dict[str, list[tuple[int, int, int, J]]] = {}
        self._numbers = count(1)

    @property
    def workers(self) -> list[W]:
        return [*self.busy, *self.idle]

    def add(self, job: J) -> None:
        """A job that comes back, or whose priority has changed, keeps its place among its equals."""
        self.withdraw(job)
        entry = self._waiting[job] = next(self._numbers)
        job.ticket = job.ticket or entry
        self.waiting_by_family[job.family] += 1
        heap = self._heaps.setdefault(job.lane, [])
        heapq.heappush(heap, (-job.priority, job.ticket, entry, job))
        if len(heap) > 2 * len(self._waiting) + 64:
            heap[:] = sorted(item for item in heap if self._waiting.get(item[3]) == item[2])

    def withdraw(self, job: J) -> bool:
        """Whether the job was waiting."""
        if self._waiting.pop(job, None) is None:
            return False
        self.waiting_by_family[job.family] -= 1
        if not self.waiting_by_family[job.family]:
            del self.waiting_by_family[job.family]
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

    def next_step(self) -> Step[J, W] | None:
        """The step's job no longer waits. The caller must `occupy` a worker for it, or `add` it again."""
        if not self._waiting or len(self.busy) >= self.width:
            return None
        if step := self._choose(*sorted(self._heads(), key=lambda job: (-job.priority, job.ticket))):
            self.withdraw(step.job)
        return step

    def _choose(self, first: J, *others: J) -> Step[J, W] | None:
        if worker := self._idle_for(first):
            return Step(first, worker)
        lanes = {worker.lane for worker in self.workers} - {None}
        if self.can_spawn and len(self.workers) < self.width + len(lanes - {first.lane}):
            return Step(first)
        if first.lane in lanes:
            for job in others:
                near = job.priority == first.priority and job.ticket - first.ticket <= _PASSING * self.width
                if near and (worker := self._idle_for(job)):
                    return Step(job, worker)
        return Step(first, retire=self.idle[0]) if self.idle else None

    def _heads(self) -> Iterator[J]:
        for heap in self._heaps.values():
            while heap and self._waiting.get(heap[0][3]) != heap[0][2]:
                heapq.heappop(heap)
            if heap:
                yield heap[0][3]

    def _idle_for(self, job: J) -> W | None:
        fitting = [worker for worker in reversed(self.idle) if worker.lane in (job.lane, None)]
        return max(fitting, key=lambda worker: (job.family in worker.holds, worker.lane is not None), default=None)
