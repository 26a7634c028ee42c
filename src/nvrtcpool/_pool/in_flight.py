"""A pool's unfinished jobs in this process. Equal ones that the cache may keep share a compile."""

from __future__ import annotations

import heapq
import queue
import threading
from collections import Counter
from collections.abc import Callable, Hashable
from typing import NamedTuple

from .._base.errors import PoolClosed
from .._base.threads import new_queue
from .._resolve.backend import Backend, Reply, Submission
from .._resolve.outline import outline
from .._resolve.resolver import ResolvedJob
from .futures import JobFuture


class Waiter(NamedTuple):
    job: ResolvedJob
    priority: int
    late: bool  # it joined after the compile had begun, and so perhaps after a header was edited


class SharedCompile(Submission):
    __slots__ = (
        "_counts",
        "_priorities",
        "failures",
        "holders_ended",
        "identity",
        "key",
        "original",
        "turn",
        "waiters",
    )

    def __init__(self, job: ResolvedJob, priority: int, key: str | None) -> None:
        super().__init__(job, priority, outline=outline(job.request, job.toolkit.library))
        self.key, self.original = key, job  # `job` becomes each of its fallbacks in turn
        self.identity = key and (key, job.identity)  # the key alone is equal for jobs in different folders
        self.failures: list[Reply | str] = []  # of the original and each fallback so far, or why it was passed over
        self.turn = self.holders_ended = 0  # see `claims`
        self.waiters: dict[JobFuture, Waiter] = {}
        self._counts: Counter[int] = Counter()
        self._priorities: list[int] = []  # a heap of the negated ones; those that nobody has go when they surface

    @property
    def highest_priority(self) -> int:
        while not self._counts[-self._priorities[0]]:
            heapq.heappop(self._priorities)
        return -self._priorities[0]

    def fall_back(self, job: ResolvedJob) -> None:
        self.job, self.outline, self.false_starts = job, outline(job.request, job.toolkit.library), 0

    def join(self, future: JobFuture, job: ResolvedJob, priority: int) -> None:
        self.waiters[future] = Waiter(job, priority, self.dispatched)
        if not self._counts[priority]:
            heapq.heappush(self._priorities, -priority)
        self._counts[priority] += 1

    def leave(self, future: JobFuture) -> None:
        self._counts[self.waiters.pop(future).priority] -= 1


class InFlight:
    def __init__(self, backend: Backend, ask: Callable[[Submission], None]) -> None:
        self._backend, self._ask = backend, ask
        # Guards all below, and is never held across a wait. A signal handler may enter it again.
        self.lock = threading.RLock()
        self._compiles: dict[JobFuture, SharedCompile | None] = {}  # None while a future is being settled
        self._joinable: dict[Hashable, SharedCompile] = {}
        self._awaiting_none: list[queue.SimpleQueue[None]] = []
        self.closed = False
        self._failure: PoolClosed | None = None
        self.pauses: list[int] = []  # the thread of each open `paused()` block

    def check_open(self) -> None:
        if self._failure:
            raise PoolClosed(*self._failure.args) from self._failure.__cause__
        if self.closed:
            raise PoolClosed("the pool is closed: make a new one")

    def check_can_wait(self) -> None:
        if self.pauses and threading.get_ident() in self.pauses and not self.closed:
            raise RuntimeError("this thread holds the pool paused, so it would wait for a worker for ever")

    def has(self, job: ResolvedJob, key: str) -> bool:
        return bool(self._joinable) and (key, job.identity) in self._joinable

    def join(self, future: JobFuture, new: SharedCompile) -> None:
        """Joins a compile that is equal to `new`, or else queues that."""
        job, priority = new.job, new.priority
        with self.lock:
            if compile := self._joinable.get(new.identity):
                highest = compile.highest_priority
                compile.join(future, job, priority)
                self._compiles[future] = compile
                if priority > highest:
                    self._backend.promote(compile, priority)
                return
            new.join(future, job, priority)
            self._compiles[future] = new
            if new.identity:
                self._joinable[new.identity], new.ask = new, self._ask
            self._backend.submit(new)

    def withdraw(self, future: JobFuture) -> None:
        """The future has been settled or cancelled."""
        with self.lock:
            if compile := self._compiles.pop(future, None):
                highest = compile.highest_priority
                compile.leave(future)
                if not compile.waiters:
                    self._close_to_newcomers(compile)
                    self._backend.cancel(compile)
                elif compile.highest_priority != highest:
                    self._backend.promote(compile, compile.highest_priority)
            while self._awaiting_none and not self._compiles:
                self._awaiting_none.pop().put(None)

    def finish(self, compile: SharedCompile) -> dict[JobFuture, Waiter]:
        with self.lock:
            self._close_to_newcomers(compile)
            waiters, compile.waiters = compile.waiters, {}
            self._compiles.update(dict.fromkeys(waiters))
            return waiters

    def rejoin(self, future: JobFuture, waiter: Waiter, key: str | None) -> None:
        with self.lock:
            if future in self._compiles:
                self.join(future, SharedCompile(waiter.job, waiter.priority, key))

    def resubmit(self, compile: SharedCompile) -> None:
        with self.lock:
            if compile.waiters:
                self._backend.submit(compile)

    def close(self, failure: PoolClosed | None = None) -> None:
        with self.lock:
            self.closed, self._failure = True, self._failure or failure

    def wait_for_all(self) -> None:
        done: queue.SimpleQueue[None] = new_queue()
        with self.lock:
            if not self._compiles:
                return
            self._awaiting_none.append(done)
        done.get()

    def futures(self) -> list[JobFuture]:
        with self.lock:
            return list(self._compiles)

    def _close_to_newcomers(self, compile: SharedCompile) -> None:
        if self._joinable.get(compile.identity) is compile:
            del self._joinable[compile.identity]
