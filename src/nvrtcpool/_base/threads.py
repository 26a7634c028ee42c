"""What our threads have in common.

None ends in silence on an exception that nobody foresaw: a bug of ours, or a host that is out of memory. Either the job
that met the exception fails with it, or all jobs fail with `as_failure`.
"""

import logging
import queue
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from types import ModuleType
from typing import Any

from .errors import PoolClosed

_log = logging.getLogger("nvrtcpool")


def unpatched(module: ModuleType, name: str) -> Any:
    """The form of a standard function or class that suits our threads.

    gevent can patch the standard library and leave threads as they are. Its patches then serve only greenlets: on
    another thread they hang, or open descriptors that are never closed.
    """
    if (monkey := sys.modules.get("gevent.monkey")) and not monkey.is_module_patched("threading"):
        return monkey.get_original(module.__name__, name)
    return getattr(module, name)


def new_queue() -> "queue.SimpleQueue[Any]":
    made: queue.SimpleQueue[Any] = unpatched(queue, "SimpleQueue")()
    return made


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
