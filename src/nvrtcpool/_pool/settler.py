"""Settles a pool's futures on the delivery thread, without ever waiting there.

Callbacks and logging handlers run on helper threads. A future whose lock is held is tried again later.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from .._base.errors import Error
from .._base.threads import Helpers
from .._model.binary import Binary
from .._resolve.resolver import ResolvedJob
from .._workers.submission import Reply
from .engine import Engine
from .futures import JobFuture
from .results import to_result, wants_log, write_log

_CALLBACK_THREADS = 16
_LOG_SECONDS = 0.05  # that a result waits for its log to be written
_RETRY_SECONDS = 0.001, 0.1  # the first and the longest wait for a future's lock
_GRACE_SECONDS = 1.0  # that `close` waits for a future's lock, or for a callback, which may be waiting for `close`


class Settler:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.pauses: list[int] = []  # the thread of each open `paused()` block
        self._callbacks = Helpers("callback", _CALLBACK_THREADS)

    def check_can_wait(self) -> None:
        if self.pauses and threading.get_ident() in self.pauses and self.engine.accepts_jobs:
            raise RuntimeError("this thread holds the pool paused, so it would wait for a worker for ever")

    def answer(self, future: JobFuture, job: ResolvedJob, reply: Reply) -> None:
        outcome = to_result(future.job, job, reply, self.engine.backend.hellos.get(job.toolkit.library))
        if wants_log(job, outcome):
            self.engine.call_later(_LOG_SECONDS, partial(self.settle, future, outcome))
            self.engine.for_logger.run(partial(self._write_log, future, job, outcome))
        else:
            self.settle(future, outcome)

    def settle(self, future: JobFuture, outcome: Binary | BaseException, waited: float = 0) -> None:
        if future.unless_locked(partial(future.settle_without_callbacks, outcome)):
            if callbacks := future.take_callbacks():
                self._callbacks.run(callbacks)
        elif self.engine.closed:  # there will be no later try
            deadline = time.monotonic() + _GRACE_SECONDS
            self._callbacks.run(partial(_once_unlocked, future, partial(future.settle, outcome), deadline))
        else:
            delay = min(max(waited, _RETRY_SECONDS[0]), _RETRY_SECONDS[1])
            self.engine.call_later(delay, partial(self.settle, future, outcome, waited + delay))
            if waited < _GRACE_SECONDS:
                return
        self.engine.withdraw(future)

    def close(self, cancel: bool) -> None:
        engine = self.engine
        with engine.in_flight.lock:
            engine.accepts_jobs = False
        try:
            if not cancel:
                engine.backend.resume(None)
                engine.in_flight.wait_for_all()
        finally:
            engine.backend.stop()  # first, so that no waiting job starts when a running job is cancelled
            deadline = time.monotonic() + _GRACE_SECONDS
            for future in list(engine.in_flight.waiters):
                assert isinstance(future, JobFuture)
                _once_unlocked(future, future.cancel, deadline)
                engine.withdraw(future)
            engine.stop()
            engine.join()
            self._callbacks.join(_GRACE_SECONDS)

    def _write_log(self, future: JobFuture, job: ResolvedJob, outcome: Binary | Error) -> None:
        with suppress(Exception):  # a filter that raises; logging itself sees to a handler that raises
            write_log(job, outcome)
        self.engine.post(partial(self.settle, future, outcome))


def _once_unlocked(future: JobFuture, action: Callable[[], object], deadline: float) -> None:
    """A future whose lock stays held is left as it is."""
    while (locked := not future.unless_locked(lambda: None)) and time.monotonic() < deadline:
        time.sleep(_RETRY_SECONDS[0])
    if not locked:
        action()
