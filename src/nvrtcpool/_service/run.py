"""Runs a command so that every NVRTC compile in it, and in its children, goes to a server."""

import os
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from nvrtcpool_worker.common.files import library_files, temporary_folder

from .._base.errors import ToolUnavailable
from .._base.threads import survive
from .._cache.libraries import digests_of
from .._cuda.toolkit import libraries_at_hand
from .._model.outcomes import Stats
from .._pool.config import PoolConfig
from .._resolve.overrides import overrides
from . import messages, shim
from .command import Command
from .connection import MAX_PATH_BYTES
from .dial import ask, greeted
from .frames import ProtocolError
from .listener import listening

_MAX_HASHED = 3


def with_own_server(words: Sequence[str], config: PoolConfig) -> tuple[int, Stats]:
    """The command's exit status, negative for a signal, and the counts of its jobs. Raises CannotRun."""
    with _socket_path() as path, listening(path) as listener:
        command = _start(words, path)
        from .server import Server  # the command need not wait for this: a compile would wait in the socket's queue

        try:
            server = Server(config, listener)
            (thread := threading.Thread(target=survive, args=[server.serve], name="nvrtcpool-server")).start()
        except (OSError, RuntimeError):  # the command has started, and can compile for itself
            listener.close()
            return command.wait(), Stats()
        if table := config.table:
            with suppress(RuntimeError):
                threading.Thread(target=_hash_libraries, args=[table.store.folder], daemon=True).start()
        status, counts = command.wait(), server.engine.stats()
        server.stop()
        thread.join()
        return status, counts


def with_server(words: Sequence[str], path: Path, *, counted: bool) -> tuple[int, Stats]:
    """As `with_own_server`. The counts are those of all the server's jobs meanwhile, and are made only if `counted`."""
    overrides()  # a bad one is best heard of now
    with greeted(str(path.absolute())) as (connection, _):  # which keeps the server from finding itself idle

        def counts(otherwise: Stats) -> Stats:
            with suppress(OSError, ProtocolError):
                return messages.read_stats(ask(connection, "stats")) if counted else otherwise
            return otherwise

        before, status = counts(Stats()), _start(words, path.absolute()).wait()
        after = vars(counts(before))
    return status, Stats(**{name: after[name] - count for name, count in vars(before).items() if name != "workers"})


def _hash_libraries(cache: Path) -> None:
    """A cache's first job waits 0.1 s for the digest of its NVRTC, unless that was taken while the command started."""
    with suppress(OSError, MemoryError):
        for library in list(dict.fromkeys(map(os.path.realpath, libraries_at_hand())))[:_MAX_HASHED]:
            digests_of(library_files(library), cache)


def _start(words: Sequence[str], socket: Path) -> Command:
    """Ours comes last, since a sanitizer or an allocator that is preloaded must stay first."""
    library, preloaded = str(shim.install()), os.environ.get("LD_PRELOAD", "")
    if library not in re.split("[ :]", preloaded):
        preloaded = f"{preloaded}:{library}" if preloaded else library
    return Command(words, {"LD_PRELOAD": preloaded, "NVRTCPOOL_SERVER": str(socket)})


@contextmanager
def _socket_path() -> Iterator[Path]:
    """In a new folder that only we can enter."""
    for parent in (temporary_folder(), "/tmp", "/var/tmp", "/dev/shm"):
        if len(os.fsencode(path := Path(parent, f"nvrtcpool-{os.urandom(6).hex()}", "socket"))) <= MAX_PATH_BYTES:
            with suppress(OSError):
                path.parent.mkdir(0o700)
                break
    else:
        raise ToolUnavailable("`run` has no folder for its socket: set TMPDIR to a folder with a short path")
    try:
        yield path
    finally:
        with suppress(OSError):
            path.parent.rmdir()
