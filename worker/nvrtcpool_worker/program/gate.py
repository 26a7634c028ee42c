"""Stops NVRTC at an include, and copies the stopped process.

NVRTC opens a file only when it reaches the directive. We hold a lease on the gate, so that `open` raises SIGIO, and is
restarted when the handler returns. By then other text can lie behind the same path. The library is not patched.
"""

import _socket
import ctypes
import fcntl
import os
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from ..common import linux
from ..common.wire import GATE_FD, REPLY_FD, REQUEST_FD
from . import process

_libc = ctypes.PyDLL(None, use_errno=True)
_Handler = ctypes.CFUNCTYPE(None, ctypes.c_int)
_SIGCHLD, _SIGIO, _SIG_IGN = 17, 29, 1
_CLONE_PARENT = 0x8000
_DESCRIPTORS = struct.Struct("3i")


@contextmanager
def closed(reached: Callable[[], None]) -> Iterator[None]:
    """Within this block, opening the gate calls `reached`, which must call `open_on`. OSError if it cannot be so."""

    def handle(_: int) -> None:
        try:
            reached()
        except BaseException as error:  # ctypes would print it, and let NVRTC go on with an empty remainder
            os.write(2, f"{type(error).__name__}\n".encode())
            os._exit(1)

    handler = _Handler(handle)
    open_on(b"")
    try:
        _move(os.open(f"/proc/self/fd/{GATE_FD}", os.O_RDONLY), GATE_FD)  # a lease wants no writer
        _libc.signal(_SIGIO, handler)
        fcntl.fcntl(GATE_FD, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        yield
    finally:
        _libc.signal(_SIGIO, ctypes.c_void_p(_SIG_IGN))
        os.close(GATE_FD)


def open_on(text: bytes, target: int = GATE_FD) -> None:
    descriptor = linux.memory_file(b"nvrtcpool-remainder")
    with open(descriptor, "wb", closefd=False) as file:
        file.write(text)
    _move(descriptor, target)


def can_fork() -> bool:
    """A fork would lose other threads, and share the position in any file that NVRTC holds open."""
    return len(os.listdir("/proc/self/task")) == 1 and len(os.listdir("/proc/self/fd")) == GATE_FD + 2


def fork_on_request() -> None:
    """Returns only in a fork, which then has the channel and the capture that came with its request.

    A fork is the child of the pool's thread, like any worker. So the pool learns its exit status, it dies with the
    host, and it does not depend on this process.
    """
    host, requests = os.getppid(), _socket.socket(fileno=REQUEST_FD)
    while rights := requests.recvmsg(1, _socket.CMSG_SPACE(_DESCRIPTORS.size))[1]:
        descriptors = _DESCRIPTORS.unpack(rights[0][2])
        child = None
        with suppress(OSError):
            child = linux.system_call("clone", _CLONE_PARENT | _SIGCHLD, 0, 0, 0, 0)
        if child == 0:
            process.die_with(host)
            os.setpgid(0, 0)
            requests.detach()
            for descriptor, target in zip(descriptors, (REQUEST_FD, REPLY_FD, 2), strict=True):
                _move(descriptor, target)
            os.dup2(2, 1)
            return
        for descriptor in descriptors:  # if there is no fork, this tells the pool
            os.close(descriptor)
    os._exit(0)


def _move(descriptor: int, target: int) -> None:
    if descriptor != target:
        os.dup2(descriptor, target)
        os.close(descriptor)
