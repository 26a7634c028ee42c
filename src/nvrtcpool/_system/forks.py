"""What checkpoints need of the operating system, beyond what any worker needs."""

import _socket
import os
import re
import select
import struct
from contextlib import suppress

from . import per_process
from .greenlets import unpatched
from .process import Process

START_DESCRIPTORS = 2  # that a process takes while it starts, beyond `process.DESCRIPTORS`


class ForkedProcess(Process):
    """A copy of a checkpoint. Like any worker it is the child of the manager's thread, but it has to tell us its id."""

    def __init__(self, checkpoint: Process) -> None:
        """Asks the checkpoint for the fork. If none comes, the replies end. Raises OSError."""
        super().__init__()
        self._checkpoint = checkpoint
        with self._channels() as theirs:
            rights = _socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack("3i", *theirs, self.capture)
            kind = _socket.SOCK_STREAM | _socket.SOCK_NONBLOCK
            socket = _socket.socket(_socket.AF_UNIX, kind, 0, checkpoint.requests)
            try:
                socket.sendmsg([b"!"], [rights])
            finally:
                socket.detach()

    def is_suspended(self) -> bool:
        """Whether a signal has stopped the fork or, before the fork has told its id, its checkpoint."""
        return super().is_suspended() if self.pid else self._checkpoint.is_suspended()

    def has_spoken(self, *, block: bool) -> bool:
        """Whether its first reply, or the end of its replies, can be read. With `block`, it waits until then."""
        waiter = unpatched(select, "poll")()
        waiter.register(self.replies, select.POLLIN)
        return bool(waiter.poll(None if block else 0))


def reserve_descriptors(process: Process) -> None:
    """Holds a few more descriptors, so that the end of this process frees enough of them to start another."""
    with suppress(OSError), per_process.lock:
        for _ in range(START_DESCRIPTORS):
            process.resources.callback(per_process.close, per_process.own(os.dup(process.capture)))


def bytes_shared(process: Process) -> int:
    """Measures how much of the process's private memory is also counted for others that map the same pages.

    It takes milliseconds. psutil does not give this figure.
    """
    sizes = dict(re.findall(rb"(Anonymous|Pss_Anon): +(\d+)", process.read_figures("smaps_rollup")))
    return (int(sizes[b"Anonymous"]) - int(sizes[b"Pss_Anon"])) * 1024 if len(sizes) == 2 else 0
