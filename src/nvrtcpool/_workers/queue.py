"""The jobs that wait, for any backend.

Higher priorities come first. Jobs of equal priority come in the order of their arrival. A server's clients take turns,
whatever their priorities.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from itertools import count
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from .._cuda.toolkit import Library
    from .submission import Submission


class Lane(NamedTuple):
    """Jobs share a worker only if their lanes are equal."""

    library: Library
    flags: str | None = None  # the flags that are unsafe for a shared worker; None before a worker's first job


class JobQueue:
    def __init__(self) -> None:
        # Each job's live entry. Withdrawn entries stay in the heaps until they surface.
        self._entries: dict[Submission, int] = {}
        self._heaps: dict[tuple[int, Lane], list[tuple[int, int, int, Submission]]] = {}
        self._numbers = count(1)
        self._last_turns: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, job: Submission, *, keeps_turn: bool = False) -> None:
        """A job that comes back keeps its rank among its equals. With `keeps_turn`, its client is next again."""
        if keeps_turn:
            self._last_turns.pop(job.job.client, None)
        entry = self._entries[job] = next(self._numbers)
        job.ticket = job.ticket or entry
        heap = self._heaps.setdefault((job.job.client, job.lane), [])
        heapq.heappush(heap, (-job.priority, job.ticket, entry, job))
        if len(heap) > 2 * len(self._entries) + 64:
            heap[:] = sorted(item for item in heap if self._entries.get(item[3]) == item[2])

    def promote(self, job: Submission, priority: int) -> None:
        job.priority = priority
        if job in self._entries:
            self.add(job)

    def withdraw(self, job: Submission) -> None:
        self._entries.pop(job, None)
        if not self._entries:
            self._heaps.clear()
            self._last_turns.clear()

    def take(self, job: Submission) -> None:
        """Withdraws the job, and ends its client's turn."""
        self._last_turns[job.job.client] = next(self._numbers)
        self.withdraw(job)

    def __iter__(self) -> Iterator[Submission]:
        return iter(list(self._entries))

    def heads(self) -> list[Submission]:
        """The next job of each client in each lane, the most urgent first."""
        for name, heap in list(self._heaps.items()):
            while heap and self._entries.get(heap[0][3]) != heap[0][2]:
                heapq.heappop(heap)
            if not heap:
                del self._heaps[name]
        firsts = ((self._last_turns.get(client, 0), heap[0]) for (client, _), heap in self._heaps.items())
        return [item[3] for _, item in sorted(firsts)]
