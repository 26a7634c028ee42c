"""What all of our threads need, and the helper threads that run code that may block."""

import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from .._system.greenlets import unpatched

T = TypeVar("T")

log = logging.getLogger("nvrtcpool")

# A signal that comes just before a wait begins, or to another thread, does not end the wait. So a caller's thread wakes
# this often, to let Python run the handler.
SIGNAL_SECONDS = 0.25
GRACE_SECONDS = 1.0  # that closing waits for the user's code, which may itself be waiting for the thread that closes


def new_queue() -> "queue.SimpleQueue[Any]":
    """Makes a queue between our threads. Unlike a future or an event, it has no lock that Ctrl-C can leave held."""
    made: queue.SimpleQueue[Any] = unpatched(queue, "SimpleQueue")()
    return made


def take(items: "queue.SimpleQueue[T]") -> T:
    """Waits for an item on a caller's thread, in a way that Ctrl-C can always interrupt."""
    while True:
        with suppress(queue.Empty):
            return items.get(timeout=SIGNAL_SECONDS)


def survive(call: Callable[[], object]) -> None:
    """Makes a call that no job waits for, and logs any exception, so that the thread can go on to its other calls."""
    try:
        call()
    except BaseException:
        with suppress(BaseException):  # it may be the logger that raises
            log.exception("an error on the thread %s", threading.current_thread().name)


class Helpers:
    """Runs calls that may block, in order, on at most `limit` threads, which end when there is nothing to do."""

    def __init__(self, name: str, limit: int, *, daemon: bool = True) -> None:
        self._name, self._limit, self._daemon = name, limit, daemon
        self._lock = threading.RLock()
        self._calls: deque[Callable[[], object]] = deque()
        self._threads: set[threading.Thread] = set()

    def run(self, call: Callable[[], object]) -> None:
        """Queues the call. If the system refuses even one thread, the caller's thread makes the call."""
        with self._lock:
            self._calls.append(call)
            if len(self._threads) >= self._limit:
                return
            thread = threading.Thread(target=self._work, name=f"nvrtcpool-{self._name}", daemon=self._daemon)
            try:
                thread.start()
            except RuntimeError:  # no more threads are to be had
                if self._threads:
                    return
            else:
                self._threads.add(thread)
                return
        self._work()

    def join(self, seconds: float | None = None) -> None:
        began = time.monotonic()
        with self._lock:
            threads = self._threads - {threading.current_thread()}
        for thread in threads:
            thread.join(None if seconds is None else max(began + seconds - time.monotonic(), 0))

    def _work(self) -> None:
        while call := self._next():
            survive(call)

    def _next(self) -> Callable[[], object] | None:
        with self._lock:
            if self._calls:
                return self._calls.popleft()
            self._threads.discard(threading.current_thread())
            return None
