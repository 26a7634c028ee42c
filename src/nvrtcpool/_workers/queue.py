"""The jobs that wait, for any backend.

Higher priorities come first. Jobs of equal priority come in the order of their arrival. A server's clients take turns,
whatever their priorities.
"""

import heapq
from collections.abc import Iterator
from itertools import count

from .submission import Lane, Submission


class JobQueue:
    def __init__(self) -> None:
        # Each job's current entry. Outdated entries stay in the heaps until they reach the top.
        self._entries: dict[Submission, int] = {}
        self._heaps: dict[tuple[int, Lane], list[tuple[int, int, int, Submission]]] = {}
        self._numbers = count(1)
        self._last_turns: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, submission: Submission, *, keeps_turn: bool = False) -> None:
        """Queues a job. One that comes back keeps its old rank. With `keeps_turn`, its client is next again."""
        if keeps_turn:
            self._last_turns.pop(submission.job.client, None)
        entry = self._entries[submission] = next(self._numbers)
        submission.ticket = submission.ticket or entry
        heap = self._heaps.setdefault((submission.job.client, submission.lane), [])
        heapq.heappush(heap, (-submission.priority, submission.ticket, entry, submission))
        if len(heap) > 2 * len(self._entries) + 64:
            heap[:] = sorted(item for item in heap if self._entries.get(item[3]) == item[2])

    def promote(self, submission: Submission, priority: int) -> None:
        """Changes a job's priority, whether or not it is queued just now."""
        submission.priority = priority
        if submission in self._entries:
            self.add(submission)

    def withdraw(self, submission: Submission) -> None:
        self._entries.pop(submission, None)
        if not self._entries:
            self._heaps.clear()
            self._last_turns.clear()

    def take(self, submission: Submission) -> None:
        """Removes a job that is about to start, and sends its client to the back of the clients' turns."""
        self._last_turns[submission.job.client] = next(self._numbers)
        self.withdraw(submission)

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
