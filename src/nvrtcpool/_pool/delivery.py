"""The thread that takes a backend's replies: it stores each, builds its results, logs them and settles their futures.

Nothing that can block runs here. Callbacks, logging handlers and pruning have threads of their own, and a future whose
lock is held is tried again later. A result is stored first, so once a caller has a binary the cache has it too.

An exception in the work for one compile fails that compile's jobs. Any other exception fails all jobs, and the pool.
"""

import logging
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import InvalidStateError
from contextlib import suppress
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from nvrtcpool_worker.common import files, scanner, wire

from .._base.errors import Error, PoolClosed
from .._base.threads import as_failure, new_queue, survive
from .._cache import Table
from .._model.binary import Binary
from .._model.errors import CompileError, CompileOutOfMemory, CompilerCrash, CompileTimeout
from .._resolve.backend import Backend, Cause, Death, Deliver, Reply, Submission
from .._resolve.resolver import ResolvedJob
from .._workers import starting_thread
from .claims import Claims
from .futures import JobFuture
from .helpers import Helpers
from .in_flight import InFlight, SharedCompile, Waiter
from .rescue import final_reply
from .results import Build, wants_log, write_log

B = TypeVar("B", bound=Backend)

_log = logging.getLogger("nvrtcpool")

_CALLBACK_THREADS = 16
_GRACE_SECONDS = 1.0  # for callbacks and handlers at the end: one that blocks may be waiting for the thread that closes
_LOG_SECONDS = 0.05  # that a result waits for its log to be written
_RETRY_SECONDS = 0.001, 0.1  # the first and the longest wait for a future's lock


class _Postponed(NamedTuple):
    outcome: Binary | BaseException
    due: float
    delay: float


class Delivery(Generic[B]):
    def __init__(self, make_backend: Callable[[Deliver], B], table: Table | None, build: Build) -> None:
        self.backend = make_backend(self._post_reply)
        self.in_flight = InFlight(self.backend, self._post_question)
        self.counts: Counter[str] = Counter()
        self._table, self._build = table, build
        self._claims = Claims(table, self.backend, self.in_flight, self._find) if table else None
        self._steps: queue.SimpleQueue[Callable[[], None] | None] = new_queue()
        self._thread: threading.Thread | None = None
        self._postponed: dict[JobFuture, _Postponed] = {}
        self._callbacks = Helpers("callback", _CALLBACK_THREADS)
        self._logs = Helpers("log", 1)
        self._pruning = Helpers("prune", 1, daemon=False)  # or a short program would never finish one

    def start(self) -> None:
        """The caller holds the lock of `in_flight`."""
        if self._thread is None:
            starting_thread(self._start_thread)

    def _start_thread(self) -> None:
        self._thread = threading.Thread(target=self._serve, name="nvrtcpool-delivery", daemon=True)
        try:
            self._thread.start()
        except RuntimeError:
            self._thread = None
            raise

    def stop(self) -> None:
        """Due after the backend's `stop`. It does not block."""
        self._steps.put(None)

    def join(self) -> None:
        self.backend.join()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()
        self._pruning.join()
        self._logs.join(_GRACE_SECONDS)
        self._callbacks.join(_GRACE_SECONDS)

    def _post_reply(self, submission: Submission, reply: Reply) -> None:
        self._steps.put(partial(self._deliver, submission, reply))

    def _post_question(self, submission: Submission) -> None:
        assert self._claims and isinstance(submission, SharedCompile)
        self._steps.put(partial(self._claims.ask, submission))

    def _serve(self) -> None:
        try:
            self._take_steps()
        except BaseException as exception:
            self._fail_all(as_failure(exception))

    def _fail_all(self, failure: PoolClosed) -> None:
        """It does without `_settle`, which may be what has failed."""

        def fail(future: JobFuture) -> None:
            with suppress(InvalidStateError):
                future.set_exception(failure)

        self.in_flight.close(failure)
        survive(partial(self.backend.stop, failure))
        if self._claims:
            survive(self._claims.close)
        for future in self.in_flight.futures():
            self._callbacks.run(partial(fail, future))
            survive(partial(self.in_flight.withdraw, future))

    def _take_steps(self) -> None:
        while self._take_step():
            pass
        self.backend.join()  # its last replies may have come after the request to stop
        deadline = time.monotonic() + _GRACE_SECONDS
        while not self._steps.empty() or (self._postponed and time.monotonic() < deadline):
            self._take_step()
        for compile in self._claims.close() if self._claims else ():
            self._deliver(compile, PoolClosed("the pool ended while this job waited for another process"))

    def _take_step(self) -> bool:
        step: Callable[[], None] | None = self._retry
        times = [each.due for each in self._postponed.values()]
        due = min(
            times if self._claims is None or self._claims.due is None else [*times, self._claims.due], default=None
        )
        if due is None or due > time.monotonic():
            with suppress(queue.Empty):
                step = self._steps.get(timeout=due and max(due - time.monotonic(), 0))
        if step:
            step()
        return step is not None

    def _find(self, compile: SharedCompile) -> bool:
        assert self._table and compile.key
        compile.dispatched = True
        try:
            found = self._table.get(compile.key, compile.job)
        except Exception as exception:
            self._fail(compile, exception)
            return True
        if isinstance(found, wire.Result):
            self._deliver(compile, found)
        return isinstance(found, wire.Result)

    def _deliver(self, compile: Submission, reply: Reply) -> None:
        assert isinstance(compile, SharedCompile)
        cached = isinstance(reply, wire.Result) and reply.cached
        if not cached:
            self.counts[_counter(reply)] += 1
        try:
            if (final := final_reply(compile, reply)) is None:
                self.in_flight.resubmit(compile)
                return
            if self._table and compile.key and isinstance(final, wire.Result) and not final.status and not cached:
                self._store(self._table, compile.key, compile.original, final)
        except Exception as exception:
            self._fail(compile, exception)
            return
        waiters = self._finish(compile)
        with self.in_flight.lock:
            self.counts["cache_hits"] += len(waiters) * cached
        still_holds = None
        for future, waiter in waiters.items():
            try:
                if waiter.late and still_holds is None:
                    still_holds = _still_holds(compile.job, final)
                if waiter.late and not still_holds:
                    self.in_flight.rejoin(future, waiter, compile.key)
                else:
                    self._answer(future, waiter.job, final)
            except Exception as exception:
                self._settle(future, exception)

    def _finish(self, compile: SharedCompile) -> dict[JobFuture, Waiter]:
        if self._claims:
            self._claims.release(compile)
        return self.in_flight.finish(compile)

    def _fail(self, compile: SharedCompile, exception: Exception) -> None:
        for future in self._finish(compile):
            self._settle(future, exception)

    def _answer(self, future: JobFuture, job: ResolvedJob, reply: Reply) -> None:
        outcome = self._build(future.job, job, reply, self.backend.hello_of(job.toolkit.library))
        if wants_log(job, outcome):
            self._postponed[future] = _Postponed(outcome, time.monotonic() + _LOG_SECONDS, 0)
            self._logs.run(partial(self._write_log, future, job, outcome))
        else:
            self._settle(future, outcome)

    def _store(self, table: Table, key: str, job: ResolvedJob, result: wire.Result) -> None:
        with suppress(MemoryError):  # the store has seen to the disk's faults, and the binary is good without it
            if result.dependencies is not None:
                table.put(key, job, result)
            elif _log.isEnabledFor(logging.DEBUG):
                self._logs.run(
                    partial(_log.debug, "%s is not kept: its files changed, or cannot all be known", job.name)
                )
        if table.store.has_trouble:
            self._logs.run(table.store.report_trouble)
        if table.store.needs_pruning:
            self._pruning.run(table.store.keep_within_limit)

    def _write_log(self, future: JobFuture, job: ResolvedJob, outcome: Binary | Error) -> None:
        with suppress(Exception):  # a filter that raises; logging itself sees to a handler that does
            write_log(job, outcome)
        self._steps.put(partial(self._resume, future))

    def _retry(self) -> None:
        if self._claims:
            self._claims.tick()
        now = time.monotonic()
        for future in [future for future, each in self._postponed.items() if each.due <= now]:
            self._resume(future)

    def _resume(self, future: JobFuture) -> None:
        if postponed := self._postponed.pop(future, None):
            self._settle(future, postponed.outcome, postponed.delay)

    def _settle(self, future: JobFuture, outcome: Binary | BaseException, waited: float = 0) -> None:
        first, longest = _RETRY_SECONDS
        if not future.settle_unless_locked(outcome):
            delay = min(max(2 * waited, first), longest)
            self._postponed[future] = _Postponed(outcome, time.monotonic() + delay, delay)
            if delay < longest:
                return
        self.in_flight.withdraw(future)  # `close` does not wait for one whose lock seems to be lost
        if future.has_callbacks_due:
            self._callbacks.run(future.run_callbacks)


def _counter(reply: Reply) -> str:
    """A backend whose workers are pools of their own replies with their errors."""
    cause = reply.cause if isinstance(reply, Death) else None
    if cause is Cause.CRASH or isinstance(reply, CompilerCrash):
        return "crashes"
    if cause is Cause.TIMEOUT or isinstance(reply, CompileTimeout):
        return "timeouts"
    answered = isinstance(reply, (wire.Result, CompileError)) and not isinstance(reply, CompileOutOfMemory)
    return "compiled" if answered else ""


def _still_holds(job: ResolvedJob, reply: Reply) -> bool:
    request = job.request
    if isinstance(reply, wire.Result) and reply.dependencies is not None:
        return files.unchanged(reply.dependencies, job.directory)
    if isinstance(request, wire.Link) or (isinstance(reply, Error) and not isinstance(reply, CompileError)):
        return True
    return not scanner.may_read_files(request)
