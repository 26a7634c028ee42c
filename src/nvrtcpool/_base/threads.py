"""What our threads have in common.

None ends in silence on an exception that nobody foresaw: a bug of ours, or a host that is out of memory. Either the job
that met the exception fails with it, or all jobs fail with `as_failure`.
"""

import _queue
import logging
import queue
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .errors import PoolClosed

_log = logging.getLogger("nvrtcpool")


def threads_are_real() -> bool:
    """gevent can patch `queue` and `os` and leave threads as they are, though those patches serve only greenlets."""
    return type(threading.Lock()).__module__ == "_thread"


def new_queue() -> "queue.SimpleQueue[Any]":
    return _queue.SimpleQueue() if threads_are_real() else queue.SimpleQueue()


def as_failure(exception: BaseException) -> PoolClosed:
    """The error for every job of a pool whose thread cannot go on."""
    error = PoolClosed(f"the pool's thread failed with {exception!r}: make a new pool")
    error.__cause__ = exception
    return error


def survive(call: Callable[[], object]) -> None:
    """For a call that no job waits for. What it raises is logged, since the thread has other calls to make."""
    try:
        call()
    except BaseException:
        with suppress(BaseException):  # it may be the logger that raises
            _log.exception("an error on the thread %s", threading.current_thread().name)
