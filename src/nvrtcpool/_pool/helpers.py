"""Threads for code that may block, which the delivery thread must not run."""

import threading
import time
from collections import deque
from collections.abc import Callable

from .._base.threads import survive


class Helpers:
    """Calls begin in order, on at most `limit` threads, which end when there is nothing to do."""

    def __init__(self, name: str, limit: int, *, daemon: bool = True) -> None:
        self._name, self._limit, self._daemon = name, limit, daemon
        self._lock = threading.RLock()
        self._calls: deque[Callable[[], None]] = deque()
        self._threads: set[threading.Thread] = set()

    def run(self, call: Callable[[], None]) -> None:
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

    def _next(self) -> Callable[[], None] | None:
        with self._lock:
            if self._calls:
                return self._calls.popleft()
            self._threads.discard(threading.current_thread())
            return None
