"""The unfinished jobs of one engine. Equal jobs that the cache may keep share one compile."""

import heapq
import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import NamedTuple, Protocol

from .._base.threads import new_queue, take
from .._cache import Claim, Miss
from .._resolve.resolver import ResolvedJob
from .._workers.account import Account
from .._workers.backend import Backend
from .._workers.submission import Reply, Stored, Submission
from .fallbacks import Attempts


class Waiter(Protocol):
    """A future, or a server's request. It is in flight until it is withdrawn, even after its answer."""

    def answer(self, job: ResolvedJob, reply: Reply, account: Account) -> None: ...

    def fail(self, exception: Exception) -> None: ...


class WaitingJob(NamedTuple):
    job: ResolvedJob
    priority: int
    late: bool  # it joined after the compile had begun, and so perhaps after a header was edited


class SharedCompile:
    def __init__(self, job: ResolvedJob, miss: Miss | None) -> None:
        self.job, self.attempts = job, Attempts(job)
        self.claim = miss and Claim(miss, job.timeout)
        self.identity = miss and (miss.key, job.identity)  # the key alone is equal for jobs in different folders
        self.account = Account(miss.reason if miss else "")
        self.submission: Submission | None = None  # of the current attempt
        self.waiting: dict[Waiter, WaitingJob] = {}
        self._counts: defaultdict[int, int] = defaultdict(int)
        self._priorities: list[int] = []  # a heap, negated; a priority that nobody has goes when it surfaces

    @property
    def priority(self) -> int:
        while not self._counts[-self._priorities[0]]:
            heapq.heappop(self._priorities)
        return -self._priorities[0]

    def join(self, waiter: Waiter, job: ResolvedJob, priority: int) -> None:
        late = self.submission is not None and (self.submission.has_run or self.submission.job is not self.job)
        self.waiting[waiter] = WaitingJob(job, priority, late)
        if not self._counts[priority]:
            heapq.heappush(self._priorities, -priority)
        self._counts[priority] += 1

    def leave(self, waiter: Waiter) -> WaitingJob:
        waiting = self.waiting.pop(waiter)
        self._counts[waiting.priority] -= 1
        return waiting


class InFlight:
    def __init__(self, backend: Backend, deliver: Callable[[SharedCompile, Reply | Stored], object]) -> None:
        self._backend, self._deliver = backend, deliver
        self.lock = threading.RLock()  # guards all below; a signal handler may enter it again
        self.waiters: dict[Waiter, SharedCompile | None] = {}  # None while a waiter is being answered
        self._joinable: dict[Hashable, SharedCompile] = {}
        self._awaiting_none: list[queue.SimpleQueue[None]] = []
        self._awaiting_any: list[queue.SimpleQueue[None]] = []  # the next withdrawal

    def join(self, waiter: Waiter, job: ResolvedJob, priority: int, miss: Miss | None) -> SharedCompile:
        """Joins an equal compile, or else submits a new compile."""
        new = SharedCompile(job, miss)
        with self.lock:
            compile = self._joinable.setdefault(new.identity, new) if new.identity else new
            before = compile.priority if compile.waiting else None
            compile.join(waiter, job, priority)
            self.waiters[waiter] = compile
            if compile.submission is None:
                self.submit(compile, job)
            elif compile.priority != before:
                self._backend.promote(compile.submission, priority)
        return compile

    def submit(self, compile: SharedCompile, attempt: ResolvedJob) -> None:
        """A fallback is a new submission, with the first submission's claim, rank and account."""
        with self.lock:
            if compile.waiting:
                deliver, claim = partial(self._deliver, compile), compile.claim
                ticket = compile.submission.ticket if compile.submission else 0
                compile.submission = Submission(attempt, compile.priority, deliver, claim, ticket, compile.account)
                self._backend.submit(compile.submission)

    def withdraw(self, waiter: Waiter) -> tuple[ResolvedJob, Account] | None:
        """None if the waiter has had its answer."""
        unanswered = None
        with self.lock:
            if compile := self.waiters.pop(waiter, None):
                before = compile.priority
                job = compile.leave(waiter).job
                unanswered = job, Account(compile.account.miss) if compile.waiting else compile.account
                if not compile.waiting:
                    self._close(compile, is_running=True)
                elif compile.submission and compile.priority != before:
                    self._backend.promote(compile.submission, compile.priority)
            while self._awaiting_none and not self.waiters:
                self._awaiting_none.pop().put(None)
            while self._awaiting_any:
                self._awaiting_any.pop().put(None)
        return unanswered

    def withdraw_if_waiting(self, waiter: Waiter) -> WaitingJob | None:
        """None if its compile has begun."""
        with self.lock:
            if not (compile := self.waiters.get(waiter)) or not compile.submission or compile.submission.has_run:
                return None
            waiting = compile.waiting[waiter]
            self.withdraw(waiter)
            return waiting

    def take_submission(self, compile: SharedCompile) -> Submission | None:
        """No job joins the compile from now on. The caller must withdraw the submission, which releases its claim."""
        with self.lock:
            submission, compile.submission = compile.submission, None
            self._close(compile, is_running=False)
            return submission

    def finish(self, compile: SharedCompile) -> dict[Waiter, WaitingJob]:
        with self.lock:
            self._close(compile, is_running=False)
            waiting, compile.waiting = compile.waiting, {}
            self.waiters.update(dict.fromkeys(waiting))
            return waiting

    def sharing(self) -> list[ResolvedJob]:
        """The jobs that wait for the compile of an equal job."""
        with self.lock:
            compiles = dict.fromkeys(filter(None, self.waiters.values()))
            return [each.job for compile in compiles for each in islice(compile.waiting.values(), 1, None)]

    def wait_for_all(self) -> None:
        done: queue.SimpleQueue[None] = new_queue()
        with self.lock:
            if not self.waiters:
                return
            self._awaiting_none.append(done)
        take(done)

    @contextmanager
    def while_none(self, test: Callable[[ResolvedJob], bool]) -> Iterator[None]:
        """Waits until no job that passes the test is in flight. No job can join inside the block."""
        while True:
            with self.lock:
                if not any(compile and test(compile.job) for compile in self.waiters.values()):
                    yield
                    return
                self._awaiting_any.append(withdrawn := new_queue())
            take(withdrawn)

    def _close(self, compile: SharedCompile, *, is_running: bool) -> None:
        if self._joinable.get(compile.identity) is compile:
            del self._joinable[compile.identity]
        submission, compile.submission = compile.submission, None
        if submission and (is_running or submission.claim):
            self._backend.withdraw(submission)
