"""The unfinished jobs of one engine. Equal jobs whose result can be stored share one compile."""

import heapq
import queue
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple, Protocol

from .._base.threads import new_queue, take
from .._resolve.resolver import ResolvedJob
from .._workers.account import Account
from .._workers.backend import Backend
from .._workers.submission import Reply, Stored, Submission
from .attachments import Miss

if TYPE_CHECKING:
    from .compile_errors import LineSearch
    from .fallbacks import Attempts


class Waiter(Protocol):
    """Who waits for a job: a future, or a server's request. The delivery thread calls one of these, once."""

    def answer(self, job: ResolvedJob, reply: Reply, account: Account) -> None: ...

    def fail(self, exception: Exception) -> None: ...


class WaitingJob(NamedTuple):
    job: ResolvedJob
    priority: int
    late: bool  # it joined after the compile had begun, and so perhaps after a header was edited


class SharedCompile:
    """One compile, through all of its fallbacks, and the jobs that wait for it. It has their highest priority."""

    def __init__(self, job: ResolvedJob, miss: Miss) -> None:
        self.job, self.claim, self.account, self.pack_miss = job, miss.claim, Account(miss.reasons), miss.of_packs
        # What a job must have to join. The key alone is equal for jobs in different folders.
        self.identity: Hashable = (miss.claim.key, job.identity) if miss.claim else None
        self.attempts: Attempts | None = None  # if the job has fallbacks
        self.line_search: LineSearch | None = None  # if the assembler has refused the job
        self.is_answered = False  # already, though its result is not yet stored
        self.submission: Submission | None = None  # of the current attempt
        self.waiting: dict[Waiter, WaitingJob] = {}
        self._counts: defaultdict[int, int] = defaultdict(int)
        self._priorities: list[int] = []  # a heap, negated; a priority that nobody has goes when it reaches the top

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

    def join(self, waiter: Waiter, job: ResolvedJob, priority: int, miss: Miss) -> SharedCompile:
        """Adds the waiter to an equal compile, or else submits a new compile."""
        compile = SharedCompile(job, miss)
        if job.fallbacks and not self._backend.is_server:
            from .fallbacks import Attempts  # loaded already, when the fallbacks were checked

            compile.attempts = Attempts(job)
        with self.lock:
            if miss.claim:
                compile = self._joinable.get(miss.claim.key) or self._joinable.setdefault(compile.identity, compile)
            before = compile.priority if compile.waiting else None
            compile.join(waiter, job, priority)
            self.waiters[waiter] = compile
            if compile.submission is None:
                self.submit(compile, job)
            elif compile.priority != before:
                self._backend.promote(compile.submission, priority)
        return compile

    def submit(self, compile: SharedCompile, attempt: ResolvedJob) -> None:
        """Submits an attempt to the backend. Every attempt has the same claim, rank and account."""
        with self.lock:
            if compile.waiting:
                deliver, claim = partial(self._deliver, compile), compile.claim
                ticket = compile.submission.ticket if compile.submission else 0
                compile.submission = Submission(attempt, compile.priority, deliver, claim, ticket, compile.account)
                self._backend.submit(compile.submission)

    def withdraw(self, waiter: Waiter) -> tuple[ResolvedJob, Account] | None:
        """Forgets a waiter, and stops its compile if no other waits for it. Returns its job, if that had no answer."""
        unanswered = None
        with self.lock:
            if compile := self.waiters.pop(waiter, None):
                before = compile.priority
                job = compile.leave(waiter).job
                is_shared = compile.waiting or compile.is_answered
                unanswered = job, Account(compile.account.misses) if is_shared else compile.account
                if not is_shared:
                    self._close(compile, is_running=True)
                elif compile.waiting and compile.submission and compile.priority != before:
                    self._backend.promote(compile.submission, compile.priority)
            while self._awaiting_none and not self.waiters:
                self._awaiting_none.pop().put(None)
            while self._awaiting_any:
                self._awaiting_any.pop().put(None)
        return unanswered

    def withdraw_if_waiting(self, waiter: Waiter) -> WaitingJob | None:
        """Withdraws a waiter and returns its job, unless its compile has begun."""
        with self.lock:
            if not (compile := self.waiters.get(waiter)) or not compile.submission or compile.submission.has_run:
                return None
            waiting = compile.waiting[waiter]
            self.withdraw(waiter)
            return waiting

    def take_waiters(self, compile: SharedCompile) -> dict[Waiter, WaitingJob]:
        """Takes the waiters, to answer them before the result is stored. Until then, any job with its key can join."""
        with self.lock:
            if compile.claim and self._joinable.get(compile.identity) is compile:
                del self._joinable[compile.identity]
                compile.identity = compile.claim.key
                self._joinable[compile.identity] = compile
            return self._take(compile)

    def finish(self, compile: SharedCompile) -> dict[Waiter, WaitingJob]:
        """Ends a compile, which releases its claim, and takes its waiters to be answered."""
        with self.lock:
            self._close(compile, is_running=False)
            return self._take(compile)

    def sharing(self) -> list[ResolvedJob]:
        """The jobs that wait for the compile of an equal job."""
        with self.lock:
            compiles = dict.fromkeys(filter(None, self.waiters.values()))
            return [waiting.job for compile in compiles for waiting in islice(compile.waiting.values(), 1, None)]

    def wait_for_all(self) -> None:
        done: queue.SimpleQueue[None] = new_queue()
        with self.lock:
            if not self.waiters:
                return
            self._awaiting_none.append(done)
        take(done)

    @contextmanager
    def while_none(self, test: Callable[[ResolvedJob], bool], wait: bool) -> Iterator[bool]:
        """Yields whether no job that passes the test is in flight, and can `wait` for that. No job joins meanwhile."""
        while True:
            with self.lock:
                is_clear = not any(compile and test(compile.job) for compile in self.waiters.values())
                if is_clear or not wait:
                    yield is_clear
                    return
                self._awaiting_any.append(withdrawn := new_queue())
            take(withdrawn)

    def _take(self, compile: SharedCompile) -> dict[Waiter, WaitingJob]:
        """Removes all waiters from a compile, and marks them as being answered."""
        waiting = {waiter: compile.leave(waiter) for waiter in list(compile.waiting)}
        self.waiters.update(dict.fromkeys(waiting))
        return waiting

    def _close(self, compile: SharedCompile, *, is_running: bool) -> None:
        """Lets no more jobs join the compile, and withdraws its submission if that runs or has a claim."""
        if self._joinable.get(compile.identity) is compile:
            del self._joinable[compile.identity]
        submission, compile.submission = compile.submission, None
        if submission and (is_running or submission.claim):
            self._backend.withdraw(submission)
