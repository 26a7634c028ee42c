"""From a resolved job to its reply: packs, the cache, a backend, and the fallbacks. Each pool or server has an engine.

The caller's thread looks in the packs and the cache, and submits. The engine's own thread, the delivery thread, takes
each reply. It submits the next fallback, or stores the result and answers the waiters. So once a caller has a binary,
the cache has it too. That thread reads and writes the cache's files, but runs none of the user's code.

A program under `run` compiles one job after another, and knows nothing of the cache. So it is answered first, and its
result is stored a moment later. The job's claim lasts until then, and an equal job that comes sooner brings it forward.

Every job ends in `_end`, once, whether it is a hit, is answered, fails or is cancelled.

An exception in the work for one compile fails that compile's jobs. Any other exception fails all jobs, and the engine.
"""

import dataclasses
import logging
from collections import Counter
from contextlib import suppress
from functools import partial
from typing import Any

from nvrtcpool_worker.common import files, scanner, wire

from .._base.errors import CLOSED, ConfigError, Error, PoolClosed
from .._base.loop import Loop
from .._base.threads import Helpers, log, survive
from .._cache import Miss, Verdict, is_worth_keeping, why_uncacheable
from .._joblog import writer
from .._model.outcomes import Stats
from .._resolve.resolver import ResolvedJob
from .._workers.account import Account, Span
from .._workers.backend import Backend
from .._workers.submission import Cause, Death, Reply, Stored, Submission
from .config import PoolConfig, no_nvrtc
from .in_flight import InFlight, SharedCompile, Waiter, WaitingJob

AtOnce = wire.Result | Error  # a hit, or why the job cannot even be submitted

_COUNTERS = "compiled", "cache_hits", "crashes", "timeouts"
_DEATH_COUNTERS = {Cause.CRASH: "crashes", Cause.TIMEOUT: "timeouts"}
_STORE_DELAY_SECONDS = 0.005
_GRACE_SECONDS = 1.0  # for a logging handler at the end, which may be waiting for the thread that closes


class Engine(Loop):
    name = "delivery"
    watches_descriptors = False

    def __init__(self, backend: Backend, config: PoolConfig) -> None:
        super().__init__()
        self.backend, self._table, self._packs, self._recorder = backend, config.table, config.packs, config.recorder
        self.in_flight = InFlight(backend, lambda compile, reply: self.post(partial(self._deliver, compile, reply)))
        self.accepts_jobs = True
        self.for_logger = Helpers("log", 1)
        self._pruning = Helpers("prune", 1, daemon=False)  # or a short program would never finish pruning
        self._counts: Counter[str] = Counter()
        self._unstored: dict[str, tuple[SharedCompile, wire.Result]] = {}  # answered already, by key

    def look_up(self, job: ResolvedJob) -> AtOnce | Miss | None:
        """None if the cache cannot keep the job's result."""
        if answer := self._ask_packs(job):
            self._end(job, answer, Account("it could not be compiled"))
            return answer
        if self._table and not job.settings.cacheable:
            log.debug("%s misses the cache: %s", job.name, why_uncacheable(job))
        elif self._table:
            if isinstance(found := self._table.get(self._table.keys.of(job), job), Miss):
                log.debug("%s misses the cache: %s", job.name, found.reason)
                self._table.store.report_trouble()
            else:
                self._end(job, found, Account())
            return found
        return None

    def submit(self, waiter: Waiter, job: ResolvedJob, priority: int, miss: Miss | None) -> None:
        with self.in_flight.lock:
            if not self.accepts_jobs:
                raise PoolClosed(CLOSED)
            self.start()
            if miss and (unstored := self._unstored.get(miss.key)):
                self._store(*unstored)  # the job's claim then finds the entry
            self.in_flight.join(waiter, job, priority, miss)

    def withdraw(self, waiter: Waiter) -> None:
        """This cancels its job, unless the job has been answered."""
        if unanswered := self.in_flight.withdraw(waiter):
            job, account = unanswered
            self._end(job, self.error, account)

    def stats(self) -> Stats:
        counts: dict[str, Any] = {name: self._counts[name] for name in _COUNTERS}
        return dataclasses.replace(self.backend.stats(), **counts)

    def stop(self, error: Error | None = None) -> None:
        self.backend.stop(error)
        super().stop(error)

    def join(self) -> None:
        self.backend.join()
        super().join()
        self._pruning.join()
        self.for_logger.join(_GRACE_SECONDS)
        writer.flush()

    def _ask_packs(self, job: ResolvedJob) -> AtOnce | None:
        if not self._packs:
            return None
        try:
            if isinstance(found := self._packs.look_up(job), wire.Result):
                return found
        except ConfigError as damage:
            return damage
        if not job.toolkit.library:
            return no_nvrtc(f"{job.name} for {job.arch} needs compiling, because {found}")
        log.debug("%s misses the packs: %s", job.name, found)
        return None

    def _end(self, job: ResolvedJob, ending: Reply | Exception | None, account: Account) -> None:
        """`ending` is None for a cancelled job."""
        if isinstance(ending, wire.Result) and ending.cached:
            self._count(ending)
        elif not account.miss:
            account.miss = why_uncacheable(job) if self._table else "the cache is off"
        if self._recorder and isinstance(ending, wire.Result):
            self._recorder.add(job, ending, self.in_flight.while_none)
        if job.log_files:
            writer.add(job, ending, self._with_packs_reason(job, ending, account), self._table)

    def _with_packs_reason(self, job: ResolvedJob, ending: object, account: Account) -> Account:
        """The packs are asked again, which spares every job without a log from carrying their reason."""
        if self._packs and not (isinstance(ending, wire.Result) and ending.cached):
            with suppress(Error):
                if isinstance(reason := self._packs.look_up(job), str) and reason not in account.miss:
                    return dataclasses.replace(account, miss=f"{reason}; {account.miss}")
        return account

    def _count(self, reply: Reply) -> None:
        counter = _DEATH_COUNTERS.get(reply.cause) if isinstance(reply, Death) else None
        if isinstance(reply, wire.Result) and reply.status != wire.FILES_UNAVAILABLE:
            counter = "cache_hits" if reply.cached else "compiled"
        if counter:
            with self.in_flight.lock:
                self._counts[counter] += 1

    def _deliver(self, compile: SharedCompile, reply: Reply | Stored) -> None:
        step: Reply | ResolvedJob | Exception
        try:
            step = self._read_stored(compile) if reply is Verdict.STORED else self._take(compile, reply)
            if isinstance(step, ResolvedJob):
                self.in_flight.submit(compile, step)
                return
        except Exception as exception:
            step = exception
        still_holds = None
        for index, (waiter, waiting) in enumerate(self.in_flight.finish(compile).items()):
            account = Account(compile.account.miss, shared=True) if index else compile.account  # one job has the work
            try:
                if waiting.late and still_holds is None:
                    still_holds = _still_holds(compile.job, step)
                if waiting.late and not still_holds:
                    self._begin_again(waiter, waiting, compile, account.spans)
                else:
                    self._answer(waiter, waiting.job, step, account)
            except Exception as exception:
                self._answer(waiter, waiting.job, exception, account)

    def _take(self, compile: SharedCompile, reply: Reply) -> Reply | ResolvedJob:
        """The final reply, once it is stored, or else the next fallback."""
        if not (isinstance(reply, wire.Result) and reply.cached):
            self._count(reply)
        step = reply if self.backend.runs_fallbacks else compile.attempts.after(reply)
        if isinstance(step, wire.Result) and is_worth_keeping(compile.job, step):
            request = compile.job.request
            if compile.claim and step.dependencies is None and not step.status:
                compile.account.miss += ", and its result cannot be kept"
            if compile.claim and isinstance(request, wire.Compile) and request.verbatim and len(compile.waiting) == 1:
                self._unstored[compile.claim.miss.key] = compile, step
                later = partial(self._store_late, compile, step, self.in_flight.take_submission(compile))
                self.call_later(_STORE_DELAY_SECONDS, later)
            else:
                self._store(compile, step)
        return step

    def _store_late(self, compile: SharedCompile, result: wire.Result, submission: Submission | None) -> None:
        assert compile.claim
        survive(partial(self._store, compile, result))
        self._unstored.pop(compile.claim.miss.key, None)
        if submission:
            self.backend.withdraw(submission)

    def _read_stored(self, compile: SharedCompile) -> Reply | ResolvedJob:
        """The entry that was stored after the job's miss, or if it does not suit, the job to submit again."""
        assert self._table and compile.claim
        if submission := compile.submission:
            submission.has_run = True  # a job that joins from now on may see other headers
        if isinstance(found := self._table.get(compile.claim.miss.key, compile.job), wire.Result):
            return found
        compile.claim.miss, compile.account.miss = found, found.reason
        return compile.attempts.current

    def _answer(self, waiter: Waiter, job: ResolvedJob, ending: Reply | Exception, account: Account) -> None:
        self._end(job, ending, account)
        try:
            if isinstance(ending, Reply):
                waiter.answer(job, ending, account)
            else:
                waiter.fail(ending)
        except Exception as exception:
            waiter.fail(exception)

    def _begin_again(self, waiter: Waiter, waiting: WaitingJob, compile: SharedCompile, spans: list[Span]) -> None:
        assert self._table and compile.claim
        if isinstance(found := self._table.get(compile.claim.miss.key, waiting.job), wire.Result):
            self._answer(waiter, waiting.job, found, Account(spans=spans))
            return
        with self.in_flight.lock:
            if waiter in self.in_flight.waiters:
                self.in_flight.join(waiter, waiting.job, waiting.priority, found).account.spans[:0] = spans
                return
        self._end(waiting.job, None, Account(found.reason, spans))

    def _store(self, compile: SharedCompile, reply: wire.Result) -> None:
        if not (self._table and compile.claim):
            return
        with suppress(MemoryError):  # the store has seen to the disk's faults, and the binary is good without it
            if reply.dependencies is not None:
                self._table.put(compile.claim.miss.key, compile.job, reply)
            elif log.isEnabledFor(logging.DEBUG):
                message = "%s is not kept: its files changed, or cannot all be known"
                self.for_logger.run(partial(log.debug, message, compile.job.name))
        if self._table.store.has_trouble:
            self.for_logger.run(self._table.store.report_trouble)
        if self._table.store.needs_pruning:
            self._pruning.run(self._table.store.keep_within_limit)

    def _finish(self) -> None:
        self.backend.stop(self.error)
        self.backend.join()  # so that a job that fails here has no worker any more
        with self.in_flight.lock:
            waiters = list(self.in_flight.waiters)
        for waiter in waiters if self.error else ():
            survive(partial(waiter.fail, self.why_closed()))


def _still_holds(job: ResolvedJob, reply: Reply | Exception) -> bool:
    """Whether a reply is true for a job that was submitted after the compile had begun."""
    if isinstance(reply, wire.Result) and reply.dependencies is not None:
        return files.unchanged(reply.dependencies, job.directory)
    return isinstance(reply, Exception) or isinstance(job.request, wire.Link) or not scanner.may_read_files(job.request)
