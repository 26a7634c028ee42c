"""The future of one job.

It stays pending until it has an outcome, so that `cancel` works on a running compile. Users' callbacks never run on a
thread of the pool, where one that blocked would hold up time-outs and other jobs' results.
"""

from __future__ import annotations

import logging
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from . import _fork
from ._errors import PoolClosed

if TYPE_CHECKING:
    from ._binary import Binary
    from ._job import Job

_log = logging.getLogger("nvrtcpool")
_CALLBACK_GRACE_SECONDS = 1.0


class Pending:
    """One pool's unfinished futures in this process, and the threads that they depend on."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # guards `futures` and `closed`; a signal handler may enter it again
        self.futures: set[JobFuture] = set()
        self.closed = False
        self.pauses: list[int] = []  # the thread of each open `paused()` block
        self.callback_threads: set[threading.Thread] = set()

    def check_open(self) -> None:
        if self.closed:
            raise PoolClosed("the pool is closed: make a new one")

    def check_can_wait(self) -> None:
        if self.pauses and threading.get_ident() in self.pauses and not self.closed:
            raise RuntimeError("this thread holds the pool paused, so it would wait for a worker for ever")

    def close(self) -> list[JobFuture]:
        with self.lock:
            self.closed = True
            return list(self.futures.copy())

    def join_callbacks(self) -> None:
        """Lets quick callbacks finish. One that blocks may be waiting for the very thread that closes."""
        deadline = time.monotonic() + _CALLBACK_GRACE_SECONDS
        for thread in self.callback_threads.copy():
            with suppress(RuntimeError):  # our own thread
                thread.join(max(deadline - time.monotonic(), 0))


class JobFuture(Future["Binary"]):
    def __init__(self, job: Job | None, pending: Pending) -> None:
        self._epoch = _fork.epoch
        super().__init__()
        self.job = job
        self._pending = pending
        self._stop: Callable[[], None] | None = None
        self._callbacks: list[Callable[[Future[Binary]], object]] = []

    def start(self, stop: Callable[[], None]) -> None:
        """Counts this future among the pool's. `stop` is called if it is cancelled."""
        with self._pending.lock:
            self._pending.check_open()
            self._stop = stop
            self._pending.futures.add(self)

    def settle(self, outcome: Binary | BaseException) -> None:
        try:
            if isinstance(outcome, BaseException):
                self.set_exception(outcome)
            else:
                self.set_result(outcome)
        except InvalidStateError:  # cancelled meanwhile
            return
        self._stop = None
        self._pending.futures.discard(self)
        if self._callbacks:
            self._run_callbacks_aside()

    def watch(self, notify: Callable[[Future[Binary]], object]) -> None:
        """Like `add_done_callback`, for our own quick functions, which may run on the pool's threads."""
        super().add_done_callback(notify)

    def cancel(self) -> bool:
        if not super().cancel():
            return False
        with self._condition:
            stop, self._stop = self._stop, None
            if self._state == "CANCELLED":
                self.set_running_or_notify_cancel()  # without this, `wait` and `as_completed` would sleep on
        if stop:
            stop()
        self._pending.futures.discard(self)
        self._run_callbacks()
        return True

    def add_done_callback(self, fn: Callable[[Future[Binary]], object]) -> None:
        with self._condition:
            if not self.done():
                self._callbacks.append(fn)
                return
        super().add_done_callback(fn)

    def result(self, timeout: float | None = None) -> Binary:
        self._check_can_wait(timeout)
        try:
            return super().result(timeout)
        finally:
            del self  # the error's traceback would otherwise hold this future in a cycle

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._check_can_wait(timeout)
        return super().exception(timeout)

    def _check_can_wait(self, timeout: float | None) -> None:
        if self._pending.pauses and timeout is None and not self.done():
            self._pending.check_can_wait()

    def _run_callbacks_aside(self) -> None:
        def run() -> None:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGPIPE})  # inherited from the manager's thread
            try:
                self._run_callbacks()
            finally:
                self._pending.callback_threads.discard(thread)

        thread = threading.Thread(target=run, name="nvrtcpool-callback", daemon=True)
        self._pending.callback_threads.add(thread)
        try:
            thread.start()
        except RuntimeError:  # no more threads are to be had
            self._pending.callback_threads.discard(thread)
            self._run_callbacks()

    def _run_callbacks(self) -> None:
        with self._condition:
            callbacks, self._callbacks = self._callbacks, []
        for callback in callbacks:
            try:
                callback(self)
            except Exception:
                _log.exception("a callback of %r raised", self)

    # Every method of Future, and `wait` and `as_completed`, begin by taking this. That makes it the place to notice a
    # fork, after which the lock may be held for ever and no outcome can come.
    @property
    def _condition(self) -> threading.Condition:
        if self._epoch != _fork.epoch:
            self._epoch, self._own_condition = _fork.epoch, threading.Condition()
            self._waiters: list[Any] = []
            self._stop, self._callbacks = None, []
            if self._state == "PENDING":
                self._exception = PoolClosed("this job belongs to the process that this one was forked from")
                self._state = "FINISHED"
        return self._own_condition

    @_condition.setter
    def _condition(self, condition: threading.Condition) -> None:
        self._own_condition = condition
