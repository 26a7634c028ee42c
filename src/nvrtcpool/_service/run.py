"""Runs a command so that every NVRTC compile in it, and in its children, goes to a server."""

import os
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from .._base.machine import temporary_folder
from .._base.threads import survive
from .._model.outcomes import Stats
from .._pool.config import PoolConfig
from . import shim
from .client import Remote
from .listener import listening
from .server import Server

_PASSED_ON = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
_FROM_THE_KERNEL = 0x80  # as a terminal's are, which reach the command too
_SHORT_ENOUGH = 60  # for the folder of a socket


def run(command: Sequence[str], server: Path | Callable[[], PoolConfig]) -> tuple[int, Stats, Stats]:
    """The command's exit status, negative for a signal, and the server's counts before and after it.

    The signals that it passes on stay blocked. Raises FileNotFoundError or PermissionError for a bad command.
    """
    parent = temporary_folder() if len(temporary_folder()) < _SHORT_ENOUGH else "/tmp"
    with tempfile.TemporaryDirectory(prefix="nvrtcpool-", dir=parent) as scratch:
        library = str(shim.build(Path(scratch)))
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*_PASSED_ON, signal.SIGCHLD})  # before any thread starts
        with _given(server) if isinstance(server, Path) else _own(server(), Path(scratch, "socket")) as (path, stats):
            auditors = dict.fromkeys([library, *filter(None, os.environ.get("LD_AUDIT", "").split(":"))])
            environment = {**os.environ, "LD_AUDIT": ":".join(auditors), "NVRTCPOOL_SERVER": str(path)}
            before, ignored_by_python = stats(), (signal.SIGPIPE, signal.SIGXFSZ)
            child = os.posix_spawnp(
                command[0], list(command), environment, setsigmask=mask, setsigdef=ignored_by_python
            )
            return _wait_for(child), before, stats()


def _wait_for(child: int) -> int:
    while True:
        received = signal.sigwaitinfo({*_PASSED_ON, signal.SIGCHLD})
        if received.si_signo != signal.SIGCHLD and received.si_code != _FROM_THE_KERNEL:
            os.kill(child, received.si_signo)
        pid, status = os.waitpid(child, os.WNOHANG)
        if pid:
            return os.waitstatus_to_exitcode(status)


@contextmanager
def _own(config: PoolConfig, path: Path) -> Iterator[tuple[Path, Callable[[], Stats]]]:
    with listening(path) as listener:
        server = Server(config, listener)
        thread = threading.Thread(target=survive, args=[server.serve], name="nvrtcpool-server")
        thread.start()
        try:
            yield path, server.engine.stats
        finally:
            server.stop()
            thread.join()


@contextmanager
def _given(path: Path) -> Iterator[tuple[Path, Callable[[], Stats]]]:
    remote = Remote(str(path.absolute()))
    try:
        remote.check()
        yield path.absolute(), remote.stats
    finally:
        remote.stop()
        remote.join()
