"""The jobs that wait, for any backend. Higher priorities come first, and equal ones in the order of their arrival."""

import heapq
from itertools import count
from typing import Generic, Protocol, TypeVar


class Queued(Protocol):
    priority: int
    ticket: int  # 0 until it is first queued

    @property
    def lane(self) -> str: ...


J = TypeVar("J", bound=Queued)


class JobQueue(Generic[J]):
    def __init__(self) -> None:
        # Each job's live entry. Withdrawn entries stay in the heaps until they surface.
        self._entries: dict[J, int] = {}
        self._heaps: dict[str, list[tuple[int, int, int, J]]] = {}
        self._numbers = count(1)

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, job: J) -> None:
        """A job that comes back keeps its place among its equals."""
        entry = self._entries[job] = next(self._numbers)
        job.ticket = job.ticket or entry
        heap = self._heaps.setdefault(job.lane, [])
        heapq.heappush(heap, (-job.priority, job.ticket, entry, job))
        if len(heap) > 2 * len(self._entries) + 64:
            heap[:] = sorted(item for item in heap if self._entries.get(item[3]) == item[2])

    def promote(self, job: J, priority: int) -> None:
        job.priority = priority
        if job in self._entries:
            self.add(job)

    def withdraw(self, job: J) -> bool:
        """Whether the job was waiting."""
        waited = self._entries.pop(job, None) is not None
        if not self._entries:
            self._heaps.clear()
        return waited

    def withdraw_all(self) -> list[J]:
        return [job for job in list(self._entries) if self.withdraw(job)]

    def heads(self) -> list[J]:
        """The next job of each lane, the most urgent first."""
        for lane, heap in list(self._heaps.items()):
            while heap and self._entries.get(heap[0][3]) != heap[0][2]:
                heapq.heappop(heap)
            if not heap:
                del self._heaps[lane]
        return [item[3] for item in sorted(heap[0] for heap in self._heaps.values())]
