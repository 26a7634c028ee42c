"""Has the checkpoints of every pool in this process give way when descriptors, processes or memory run short."""

import time
from collections.abc import Callable
from typing import TypeVar

from .._base import fork
from .._base.errors import WorkerStartError
from .._base.machine import lacks_descriptors
from .._base.threads import unpatched

T = TypeVar("T")

_POLL_SECONDS = 0.002
_PATIENCE_SECONDS = 10  # a manager that has been asked never answers if the interpreter is ending

# For each pool that holds checkpoints, a call that asks it to drop them.
holders: fork.PerProcess[set[Callable[[], None]]] = fork.PerProcess(set)


def release_checkpoints() -> bool:
    """While this returns True, more will soon be free."""
    asked = list(holders.get())
    for drop in asked:
        drop()
    return bool(asked)


def with_room(call: Callable[[], T]) -> T:
    """For a call that needs descriptors or a thread. Not for a manager's thread, since it waits."""
    try:
        return call()
    except RuntimeError:  # how Python reports that a thread was refused
        pass
    except Exception as error:
        if not lacks_descriptors(error.__cause__ or error):
            raise
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while release_checkpoints() and time.monotonic() < deadline:
        unpatched(time, "sleep")(_POLL_SECONDS)
    return call()


def starting_thread(call: Callable[[], T]) -> T:
    """For a call that may start one of a pool's threads."""
    try:
        return with_room(call)
    except (OSError, RuntimeError) as error:
        raise WorkerStartError(f"cannot start the pool's thread: {error}") from None
