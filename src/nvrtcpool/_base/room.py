"""When descriptors, processes or memory run short, every pool in this process drops its checkpoints."""

import time
from collections.abc import Callable
from typing import TypeVar

from .._system import per_process
from .._system.machine import lacks_descriptors
from .threads import unpatched

T = TypeVar("T")

_POLL_SECONDS = 0.002
_GIVE_UP_SECONDS = 10  # a manager never drops its checkpoints if the interpreter is ending

# For each pool that holds checkpoints, a call that asks it to drop them.
holders: per_process.PerProcess[set[Callable[[], None]]] = per_process.PerProcess(set)


def release_checkpoints() -> bool:
    """Tells each pool to drop its checkpoints. True if any pool still holds some."""
    drops = list(holders.get())
    for drop in drops:
        drop()
    return bool(drops)


def with_room(call: Callable[[], T]) -> T:
    """For a call that needs descriptors or a thread. Not for a manager's thread, since it waits."""
    try:
        return call()
    except RuntimeError:  # how Python reports that a thread was refused
        pass
    except Exception as error:
        if not lacks_descriptors(error.__cause__ or error):
            raise
    deadline = time.monotonic() + _GIVE_UP_SECONDS
    while release_checkpoints() and time.monotonic() < deadline:
        unpatched(time, "sleep")(_POLL_SECONDS)
    return call()
