"""From a resolved job to its reply: the cache, a backend, and the fallbacks. Pools and servers each have an engine.

The caller's thread looks in the cache and submits. The engine's own thread, the delivery thread, takes each reply. It
submits the next fallback, or stores the result and answers the waiters. So once a caller has a binary, the cache has it
too. That thread reads and writes the cache's files, but runs none of the user's code.

An exception in the work for one compile fails that compile's jobs. Any other exception fails all jobs, and the engine.
"""

import dataclasses
import logging
from collections import Counter
from contextlib import suppress
from functools import partial
from typing import Any

from nvrtcpool_worker.common import files, scanner, wire

from .._base.errors import CLOSED, Error, PoolClosed
from .._base.loop import Loop
from .._base.threads import Helpers, log, survive
from .._cache import Miss, Table, Verdict
from .._model.outcomes import Stats
from .._resolve.resolver import ResolvedJob
from .._workers.backend import Backend
from .._workers.submission import Cause, Death, Reply, Stored
from .in_flight import InFlight, SharedCompile, Waiter, Wish

_COUNTERS = "compiled", "cache_hits", "crashes", "timeouts"
_DEATH_COUNTERS = {Cause.CRASH: "crashes", Cause.TIMEOUT: "timeouts"}
_GRACE_SECONDS = 1.0  # for a logging handler at the end, which may be waiting for the thread that closes


class Engine(Loop):
    name = "delivery"
    watches_descriptors = False

    def __init__(self, backend: Backend, table: Table | None) -> None:
        super().__init__()
        self.backend, self._table = backend, table
        self.in_flight = InFlight(backend, lambda compile, reply: self.post(partial(self._deliver, compile, reply)))
        self.accepts_jobs = True
        self.logs = Helpers("log", 1)
        self._pruning = Helpers("prune", 1, daemon=False)  # or a short program would never finish pruning
        self._counts: Counter[str] = Counter()

    def look_up(self, job: ResolvedJob) -> wire.Result | Miss | None:
        """None if the cache cannot keep the job's result."""
        if self._table and not job.settings.cacheable:
            log.debug("%s misses the cache: its flags write files, or read some that cannot be known", job.name)
        elif self._table:
            if isinstance(found := self._get(self._table, self._table.key(job), job), Miss):
                log.debug("%s misses the cache: %s", job.name, found.reason)
                self._table.store.report_trouble()
            return found
        return None

    def submit(self, waiter: Waiter, job: ResolvedJob, priority: int, miss: Miss | None) -> None:
        with self.in_flight.lock:
            if not self.accepts_jobs:
                raise PoolClosed(CLOSED)
            self.start()
            self.in_flight.join(waiter, job, priority, miss)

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
        self.logs.join(_GRACE_SECONDS)

    def _get(self, table: Table, key: str, job: ResolvedJob) -> wire.Result | Miss:
        if isinstance(found := table.get(key, job), wire.Result):
            self._count(found)
        return found

    def _count(self, reply: Reply) -> None:
        counter = _DEATH_COUNTERS.get(reply.cause) if isinstance(reply, Death) else None
        if isinstance(reply, wire.Result):
            counter = "cache_hits" if reply.cached else "compiled"
        if counter:
            with self.in_flight.lock:
                self._counts[counter] += 1

    def _deliver(self, compile: SharedCompile, reply: Reply | Stored) -> None:
        final: Reply | Stored | Exception = reply
        try:
            if reply is not Verdict.STORED:
                self._count(reply)
                step = reply if self.backend.runs_fallbacks else compile.attempts.after(reply)
                if isinstance(step, ResolvedJob):
                    self.in_flight.submit(compile, step)
                    return
                self._store(compile, final := step)
        except Exception as exception:
            final = exception
        still_holds = None
        for waiter, wish in self.in_flight.finish(compile).items():
            try:
                if wish.late and still_holds is None:
                    still_holds = _still_holds(wish.job, final)
                if final is Verdict.STORED or (wish.late and not still_holds):
                    self._begin_again(waiter, wish, compile)
                elif isinstance(final, (wire.Result, Death, Error)):
                    waiter.answer(wish.job, final)
                else:
                    waiter.fail(final)
            except Exception as exception:
                waiter.fail(exception)

    def _begin_again(self, waiter: Waiter, wish: Wish, compile: SharedCompile) -> None:
        assert self._table and compile.claim
        if isinstance(found := self._get(self._table, compile.claim.miss.key, wish.job), wire.Result):
            waiter.answer(wish.job, found)
            return
        with self.in_flight.lock:
            if waiter in self.in_flight.waiters:
                self.in_flight.join(waiter, wish.job, wish.priority, found)

    def _store(self, compile: SharedCompile, reply: Reply) -> None:
        if not (self._table and compile.claim and isinstance(reply, wire.Result)) or reply.status:
            return
        with suppress(MemoryError):  # the store has seen to the disk's faults, and the binary is good without it
            if reply.dependencies is not None:
                self._table.put(compile.claim.miss.key, compile.job, reply)
            elif log.isEnabledFor(logging.DEBUG):
                message = "%s is not kept: its files changed, or cannot all be known"
                self.logs.run(partial(log.debug, message, compile.job.name))
        if self._table.store.has_trouble:
            self.logs.run(self._table.store.report_trouble)
        if self._table.store.needs_pruning:
            self._pruning.run(self._table.store.keep_within_limit)

    def _finish(self) -> None:
        self.backend.stop(self.error)
        self.backend.join()  # so that a job that fails here has no worker any more
        with self.in_flight.lock:
            waiters = list(self.in_flight.waiters)
        for waiter in waiters if self.error else ():
            survive(partial(waiter.fail, self.why_closed()))


def _still_holds(job: ResolvedJob, reply: object) -> bool:
    """Whether a reply is true for a job that was submitted after the compile had begun."""
    if isinstance(reply, wire.Result) and reply.dependencies is not None:
        return files.unchanged(reply.dependencies, job.directory)
    return isinstance(reply, Exception) or isinstance(job.request, wire.Link) or not scanner.may_read_files(job.request)
