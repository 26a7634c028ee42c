"""The server's socket, and its place in the file system."""

import fcntl
import os
import socket
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .._base.errors import ConfigError
from .connection import MAX_PATH_BYTES


@contextmanager
def listening(path: Path) -> Iterator[socket.socket]:
    """Replaces a socket that nobody listens on, and nothing else."""
    if len(os.fsencode(path)) > MAX_PATH_BYTES:
        raise ConfigError(f"{path} is too long for a socket: choose a path of at most {MAX_PATH_BYTES} bytes")
    with socket.socket(socket.AF_UNIX) as listener:
        with _alone_in(path.parent):
            _remove_stale(path)
            os.fchmod(listener.fileno(), 0o600)  # which the file gets at its making
            listener.bind(str(path))
            listener.listen(socket.SOMAXCONN)
            ours = path.lstat()
        listener.setblocking(False)
        try:
            yield listener
        finally:
            with suppress(OSError):
                if os.path.samestat(path.lstat(), ours):
                    path.unlink()


def _remove_stale(path: Path) -> None:
    if not os.path.lexists(path):
        return
    if not stat.S_ISSOCK(path.lstat().st_mode):
        raise ConfigError(f"{path} exists and is no socket: choose another path")
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(str(path))
        except ConnectionRefusedError:
            path.unlink()
            return
        except BlockingIOError:  # it is alive, and busy
            pass
    raise ConfigError(f"a server is already listening on {path}: use that one, or choose another path")


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """Of two servers that start together, one must see the other's socket as live."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
