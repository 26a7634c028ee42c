"""Has the checkpoints of every pool in this process give way when descriptors, processes or memory run short."""

import errno
import time
from collections.abc import Callable
from typing import TypeVar

from .._base import fork

T = TypeVar("T")

_POLL_SECONDS = 0.002

# For each pool that holds checkpoints, a call that asks it to drop them, and says whether it will.
holders: fork.PerProcess[set[Callable[[], bool]]] = fork.PerProcess(set)


def release_checkpoints() -> bool:
    """While this returns True, more will soon be free."""
    return any([drop() for drop in list(holders.get())])  # noqa: C419  each must be asked


def with_room(call: Callable[[], T]) -> T:
    """For a call that needs descriptors, which checkpoints may hold. Not for a manager's thread, since it waits."""
    try:
        return call()
    except OSError as error:
        if error.errno not in (errno.EMFILE, errno.ENFILE):
            raise
    while release_checkpoints():
        time.sleep(_POLL_SECONDS)
    return call()
