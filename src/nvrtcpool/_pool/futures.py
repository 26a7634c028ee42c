"""The future of one job. It stays pending until it has an outcome, so that `cancel` works on a running compile."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import TYPE_CHECKING

from .._base.errors import PoolClosed
from .._base.threads import SIGNAL_SECONDS, log
from .._model.binary import Binary
from .._model.job import Job
from .._resolve.resolver import ResolvedJob
from .._workers.account import Account
from .._workers.submission import Reply

if TYPE_CHECKING:
    from .settler import Settler

_futures: weakref.WeakSet[JobFuture] = weakref.WeakSet()

Callback = Callable[["Future[Binary]"], object]


class JobFuture(Future[Binary]):
    def __init__(self, job: Job | None, settler: Settler) -> None:
        super().__init__()
        self.job = job
        self._settler = settler
        self._cancel_unannounced = [True]  # popped by one of the threads that race to cancel
        self._settled_by: int | None = None
        self._callbacks_due: list[Callback] = []
        _futures.add(self)

    def answer(self, job: ResolvedJob, reply: Reply, account: Account) -> None:
        self._settler.answer(self, job, reply)

    def fail(self, exception: Exception) -> None:
        self._settler.settle(self, exception)

    def settle(self, outcome: Binary | BaseException) -> None:
        with suppress(InvalidStateError):  # cancelled meanwhile
            if isinstance(outcome, BaseException):
                self.set_exception(outcome)
            else:
                self.set_result(outcome)

    def unless_locked(self, action: Callable[[], object]) -> bool:
        """Whether it ran the action. A Ctrl-C in `done` or `wait` can leave our lock, or a waiter's, held for ever."""
        if not self._condition.acquire(blocking=False):
            return False
        try:
            if free := not self._waiters or all(_can_be_set(waiter.event) for waiter in self._waiters):
                action()
            return free
        finally:
            self._condition.release()

    def settle_without_callbacks(self, outcome: Binary | BaseException) -> None:
        """The user's callbacks are left for `take_callbacks`."""
        self._settled_by = threading.get_ident()
        self.settle(outcome)
        self._settled_by = None

    def take_callbacks(self) -> Callable[[], None] | None:
        """A function that runs the user's callbacks that `settle` left, if there are any."""
        callbacks, self._callbacks_due = self._callbacks_due, []

        def run() -> None:
            for callback in callbacks:
                try:
                    callback(self)
                except BaseException:  # even SystemExit, which would end a thread that other callbacks need
                    log.exception("a callback of %r raised", self)

        return run if callbacks else None

    def watch(self, notify: Callback) -> None:
        """Like `add_done_callback`, for our own quick functions, which may run on the delivery thread."""
        super().add_done_callback(notify)

    def add_done_callback(self, fn: Callback) -> None:
        def call(future: Future[Binary]) -> None:
            assert isinstance(future, JobFuture)
            if future._settled_by == threading.get_ident():
                future._callbacks_due.append(fn)
            else:
                if future.cancelled():
                    future._announce_cancel()  # before a callback that may block
                fn(future)

        super().add_done_callback(call)

    def cancel(self) -> bool:
        if cancelled := super().cancel():
            self._announce_cancel()
        return cancelled

    def result(self, timeout: float | None = None) -> Binary:
        self._wait_unless_limited(timeout)
        try:
            return super().result(timeout)
        finally:
            del self  # the error's traceback would otherwise hold this future in a cycle

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._wait_unless_limited(timeout)
        return super().exception(timeout)

    def _announce_cancel(self) -> None:
        try:
            self._cancel_unannounced.pop()
        except IndexError:
            return
        self._settler.engine.withdraw(self)
        self.set_running_or_notify_cancel()  # without this, `wait` and `as_completed` would sleep on

    def _wait_unless_limited(self, timeout: float | None) -> None:
        if timeout is None and self._settler.pauses and not self.done():
            self._settler.check_can_wait()
        while timeout is None:
            with suppress(futures.TimeoutError):
                super().exception(SIGNAL_SECONDS)
                return


def _can_be_set(event: object) -> bool:
    """Whether `event.set()` would return at once. Only the standard library's events have a lock: gevent's do not."""
    if (condition := getattr(event, "_cond", None)) is None:
        return True
    if not condition.acquire(blocking=False):
        return False
    condition.release()
    return True


def _after_fork() -> None:
    """In the child, no outcome can come, and a thread that no longer exists may hold a future's lock."""
    for future in list(_futures):
        future._condition._at_fork_reinit()  # type: ignore[attr-defined]
        future._cancel_unannounced.clear()
        if not future.done():
            Future.__init__(future)  # which forgets the parent's waiters and callbacks
            future.set_exception(PoolClosed("this job belongs to the process that this one was forked from"))


os.register_at_fork(after_in_child=_after_fork)
