"""Takes a resolved job to its reply. Each pool, and each server, has one engine.

    the caller's thread          a backend                  the delivery thread
    ┌──────────────────────┐     ┌────────────────────┐     ┌───────────────────────────────┐
    │ `look_up`: ask each  │     │ compile, and reply │     │ `_deliver`: submit a fallback │
    │ store. On a miss,    ├────►│ with a `Result` or ├────►│ if there is one. Else store   │
    │ `submit`             │     │ a `Death`          │     │ the result, answer the waiters│
    └──────────────────────┘     └────────────────────┘     └───────────────────────────────┘

Every job ends in `_end`, once, whether it is a hit, is answered, fails or is cancelled. That tells the observers.

A result is stored before its waiters are answered, so once a caller has a binary, the cache has it too. Only a job that
asks for it is answered first. The delivery thread reads and writes the stores' files, but runs none of the user's code.

An exception in the work for one compile fails that compile's jobs. Any other exception fails all jobs, and the engine.
"""

import dataclasses
import threading
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from nvrtcpool_worker.common import wire
from nvrtcpool_worker.common.reasons import WhyMissed

from .._base.errors import CLOSED, Error, PoolClosed
from .._base.loop import Loop
from .._base.threads import GRACE_SECONDS, Helpers, survive
from .._model.outcomes import Stats
from .._resolve.resolver import ResolvedJob
from .._system import per_process
from .._workers.account import Account, Span
from .._workers.backend import Backend
from .._workers.submission import Cause, Death, Reply, Stored
from .attachments import Ending, Found, Miss, Observer, Store
from .in_flight import InFlight, SharedCompile, Waiter, WaitingJob
from .results import with_pack_miss

_COUNTERS = "compiled", "cache_hits", "pack_hits", "crashes", "timeouts"
_DEATH_COUNTERS = {Cause.CRASH: ["crashes"], Cause.TIMEOUT: ["timeouts"]}
_RESULT_COUNTERS = {"compiled": ["compiled"], "cache": ["cache_hits"], "pack": ["cache_hits", "pack_hits"]}
_NOT_ASKED = Miss()
_HIT, _REFUSED = Account(), Account((WhyMissed.REFUSED(),))  # of the jobs that end at a store
_CALLBACK_THREADS = 16
_STORE_DELAY_SECONDS = 0.005  # for an early answer to get out, before storing competes for the interpreter's lock


class Engine(Loop):
    name = "delivery"
    watches_descriptors = False

    def __init__(
        self, backend: Backend, stores: list[Store], observers: list[Observer], tally: Callable[[str], None] | None
    ) -> None:
        """`tally` hears of each count, except for the jobs that a server counts."""
        super().__init__()
        self.backend, self._stores, self._observers, self._tally = backend, stores, observers, tally
        self.in_flight = InFlight(backend, lambda compile, reply: self.post(partial(self._deliver, compile, reply)))
        for observer in observers:
            observer.while_none = self.in_flight.while_none
        self.accepts_jobs = True
        self.pausing_threads: list[int] = []  # one for each open `paused()` block
        self.for_logger, self.for_callbacks = Helpers("log", 1), Helpers("callback", _CALLBACK_THREADS)
        self._counts: Counter[str] = Counter()

    # Called from any thread.

    def look_up(self, job: ResolvedJob) -> Found:
        """Asks the stores in turn for the job's result. Anything but a `Miss` ends the job."""
        if not isinstance(found := self._ask_stores(job, quietly=False), Miss):
            self._end(job, found, _REFUSED if isinstance(found, Error) else _HIT)
        return found

    def submit(self, waiter: Waiter, job: ResolvedJob, priority: int, miss: Miss) -> None:
        """Has the backend compile a job that has missed. The waiter gets the reply, on the delivery thread."""
        with self.in_flight.lock:
            if not self.accepts_jobs:
                raise PoolClosed(CLOSED)
            self.start()
            self.in_flight.join(waiter, job, priority, miss)

    def withdraw(self, waiter: Waiter) -> None:
        """Cancels the waiter's job, unless the job has been answered."""
        if unanswered := self.in_flight.withdraw(waiter):
            job, account = unanswered
            self._end(job, self.error, account)

    def check_can_wait(self) -> None:
        """Raises RuntimeError if the calling thread has paused the pool, and so would wait for a job for ever."""
        if self.pausing_threads and threading.get_ident() in self.pausing_threads and self.accepts_jobs:
            raise RuntimeError("this thread holds the pool paused, so it would wait for a worker for ever")

    def stats(self) -> Stats:
        counts: dict[str, Any] = {name: self._counts[name] for name in _COUNTERS}
        return dataclasses.replace(self.backend.stats(), **counts)

    def stop(self, error: Error | None = None) -> None:
        self.backend.stop(error)
        super().stop(error)

    def join(self) -> None:
        self.backend.join()
        super().join()
        self.for_logger.join(GRACE_SECONDS)
        for store in self._stores:
            store.close()
        for observer in self._observers:
            observer.close()
        self.for_callbacks.join(GRACE_SECONDS)

    def _ask_stores(self, job: ResolvedJob, *, quietly: bool) -> Found:
        miss = _NOT_ASKED
        for store in self._stores:
            if not isinstance(found := store.look_up(job, quietly=quietly), Miss):
                return with_pack_miss(found, miss.of_packs)
            miss = Miss(miss.reasons + found.reasons, found.claim or miss.claim, found.of_packs or miss.of_packs)
        return miss

    def _end(self, job: ResolvedJob, ending: Ending, account: Account) -> None:
        """Tells the observers that a job has ended, and counts it if it was a hit."""
        if isinstance(ending, wire.Result) and ending.cached:
            self._count(ending, is_own=account is _HIT)
        for observer in self._observers:
            observer.on_end(job, ending, account)

    def _count(self, reply: Reply, *, is_own: bool = False) -> None:
        counters = _DEATH_COUNTERS.get(reply.cause, ()) if isinstance(reply, Death) else ()
        if isinstance(reply, wire.Result) and reply.status != wire.FILES_UNAVAILABLE:
            counters = _RESULT_COUNTERS[reply.origin]
        for counter in counters:
            with self.in_flight.lock:
                self._counts[counter] += 1
            if self._tally and (is_own or not self.backend.is_server):
                self._tally(counter)

    # On the delivery thread.

    def _deliver(self, compile: SharedCompile, reply: Reply | Stored) -> None:
        """Handles the backend's reply to one attempt: submits another attempt, or concludes the compile."""
        try:
            step = self._read_stored(compile) if isinstance(reply, Stored) else self._reply_or_attempt(compile, reply)
            if isinstance(step, ResolvedJob):
                self.in_flight.submit(compile, step)
                return
        except Exception as exception:
            self._conclude(compile, exception)
            return
        step = with_pack_miss(step, compile.pack_miss)
        fresh = step if compile.claim and isinstance(step, wire.Result) and not step.cached else None
        if fresh and fresh.status in (None, wire.FAILED) and fresh.dependencies is None:
            compile.account.misses += (WhyMissed.NOT_KEPT(),)
        if fresh and compile.job.answer_first:
            self._answer_all(compile, self.in_flight.take_waiters(compile), step)
            compile.is_answered = True
            self.call_later(_STORE_DELAY_SECONDS, partial(self._conclude, compile, step))
        else:
            self._conclude(compile, step)

    def _reply_or_attempt(self, compile: SharedCompile, reply: Reply) -> Reply | ResolvedJob:
        """Counts an attempt's reply. Returns the job's final reply, or else the next attempt to submit."""
        if compile.line_search:
            return compile.line_search.after(reply)
        if not (isinstance(reply, wire.Result) and reply.cached):
            self._count(reply)
        step = compile.attempts.after(reply) if compile.attempts else reply
        if isinstance(step, wire.Result) and step.status == wire.FAILED and not self.backend.is_server:
            with per_process.importing:
                from .compile_errors import completed
            done = completed(compile.job, step, self.backend.hellos.get(compile.job.toolkit.library), compile.account)
            if isinstance(done, wire.Result):
                return done
            compile.line_search, step = done, done.attempt
        return step

    def _read_stored(self, compile: SharedCompile) -> Reply | ResolvedJob:
        """Returns the result that was stored since the miss, or if that does not serve, the job to submit again."""
        assert compile.claim
        if submission := compile.submission:
            submission.has_run = True  # a job that joins from now on may see other headers
        if isinstance(found := compile.claim.look_again(compile.job), wire.Result):
            return found
        compile.account.misses = (*compile.account.misses[:-1], found)
        return submission.job if submission else compile.job

    def _conclude(self, compile: SharedCompile, ending: Reply | Exception) -> None:
        """Stores the result, gives up the claim, and answers whoever waits."""
        try:
            if compile.claim and isinstance(ending, wire.Result) and not ending.cached:
                compile.claim.keep(compile.job, ending)
        except Exception as exception:
            ending = exception
        self._answer_all(compile, self.in_flight.finish(compile), ending)

    def _answer_all(self, compile: SharedCompile, waiters: dict[Waiter, WaitingJob], ending: Reply | Exception) -> None:
        """Answers a compile's waiters. A waiter that joined late starts over if a header may have changed."""
        holds_for_late = False if compile.is_answered else None
        for index, (waiter, waiting) in enumerate(waiters.items()):
            account = compile.account  # only the first job has the work on its account
            if index or compile.is_answered:
                account = Account(account.misses, shared=True)
            try:
                if waiting.late and holds_for_late is None:
                    assert compile.claim
                    holds_for_late = not isinstance(ending, Reply) or compile.claim.still_holds(compile.job, ending)
                if waiting.late and not holds_for_late:
                    self._begin_again(waiter, waiting, account.spans)
                else:
                    self._answer(waiter, waiting.job, ending, account)
            except Exception as exception:
                self._answer(waiter, waiting.job, exception, account)

    def _answer(self, waiter: Waiter, job: ResolvedJob, ending: Reply | Exception, account: Account) -> None:
        self._end(job, ending, account)
        try:
            if isinstance(ending, Reply):
                waiter.answer(job, ending, account)
            else:
                waiter.fail(ending)
        except Exception as exception:
            waiter.fail(exception)
        self.in_flight.withdraw(waiter)

    def _begin_again(self, waiter: Waiter, waiting: WaitingJob, spans: list[Span]) -> None:
        """Looks a late waiter's job up again, and submits it anew on a miss, unless it has been cancelled."""
        if not isinstance(found := self._ask_stores(waiting.job, quietly=True), Miss):
            self._answer(waiter, waiting.job, found, Account(spans=spans))
            return
        with self.in_flight.lock:
            if waiter in self.in_flight.waiters:
                self.in_flight.join(waiter, waiting.job, waiting.priority, found).account.spans[:0] = spans
                return
        self._end(waiting.job, None, Account(found.reasons, spans))

    def _finish(self) -> None:
        """Fails the jobs that are left. Without an error, the pool is closing, and cancels them itself."""
        self.backend.stop(self.error)
        self.backend.join()  # so that a job that fails here has no worker any more
        with self.in_flight.lock:
            waiters = list(self.in_flight.waiters)
        for waiter in waiters if self.error else ():
            survive(partial(self.withdraw, waiter))
            survive(partial(waiter.fail, self.why_closed()))
