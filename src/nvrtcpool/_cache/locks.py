"""Tells processes that share a cache which entries are being made, with no server and nothing to clean up.

Each key has ranges of bytes in one empty file, and whoever locks one makes the entry. The kernel frees it when its
holder dies. A holder shows that it is alive by lengthening its lock, which others can see. One that has stopped doing
so keeps its range, and the others turn to the key's next.
"""

import errno
import fcntl
import os
import struct
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from nvrtcpool_worker.common import linux

from .._base import fork
from .._base.files import file_mode, trusted_folder

_FLOCK = struct.Struct("hhqqi4x")
_LENGTH_BITS = 20


class Slot(NamedTuple):
    key: str
    turn: int = 0

    @property
    def start(self) -> int:
        return (int(self.key[:10], 16) + self.turn) << _LENGTH_BITS


class Locks:
    """Where the file cannot be opened or locked, every lock is granted."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._descriptor: int | None = None

    def take(self, slot: Slot, beats: int = 1) -> bool:
        try:
            self._lock(linux.F_OFD_SETLK, fcntl.F_WRLCK, slot, min(beats, 1 << _LENGTH_BITS))
        except OSError as error:
            return self._descriptor is None or error.errno not in (errno.EAGAIN, errno.EACCES)
        return True

    def release(self, slot: Slot) -> None:
        with suppress(OSError):
            self._lock(linux.F_OFD_SETLK, fcntl.F_UNLCK, slot, 1 << _LENGTH_BITS)

    def beats(self, slot: Slot) -> int:
        """Those of another holder, or 0 if there is none."""
        try:
            kind, _, _, length, _ = _FLOCK.unpack(self._lock(linux.F_OFD_GETLK, fcntl.F_WRLCK, slot, 1))
        except OSError:
            return 0
        return 0 if kind == fcntl.F_UNLCK else max(int(length), 1)

    def close(self) -> None:
        if self._descriptor is not None:
            descriptor, self._descriptor = self._descriptor, None
            fork.close(descriptor)

    def _lock(self, command: int, kind: int, slot: Slot, length: int) -> bytes:
        if self._descriptor is None:
            path = trusted_folder(self._folder) / "locks"
            with fork.lock:
                self._descriptor = fork.own(os.open(path, os.O_RDWR | os.O_CREAT, file_mode()))
        return fcntl.fcntl(self._descriptor, command, _FLOCK.pack(kind, os.SEEK_SET, slot.start, length, 0))
