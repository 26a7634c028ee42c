"""`nvrtcpool serve` and `nvrtcpool run`."""

import os
import resource
import signal
import sys
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from .. import ConfigError
from .._pool.config import PoolConfig
from . import shared
from .terminal import complain, note

_NOT_EXECUTABLE, _NOT_FOUND = 126, 127  # as a shell has them


@shared.takes(*shared.POOL)
def serve(
    given: Namespace,
    socket: Annotated[Path, Option("--socket", metavar="PATH", help="Where to listen.")],
    idle_exit: Annotated[float | None, Option(metavar="SECONDS", min=0, help="End after this long unused.")] = None,
) -> None:
    """Keep one pool for all your processes: see `run --server` and `nvrtcpool.connect`."""
    from .._service.listener import listening
    from .._service.server import Server

    config = _config(given)
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with listening(socket) as listener:
        server = Server(config, listener, idle_exit)
        server.stop_on(signal.SIGTERM)
        note(f"Listening on {socket}")
        server.serve()


@shared.takes(*shared.POOL)
def run(
    given: Namespace,
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="A program and its arguments.")],
    server: Annotated[Path | None, Option(metavar="PATH", help="Use the server on this socket.")] = None,
) -> None:
    """Run COMMAND with every NVRTC compile in it going through one pool, and exit as it does."""
    from .._service.run import run as run_command

    if server and any(getattr(given, name) != option.default for name, option in shared.POOL.items()):
        raise ConfigError("with --server, the pool's options are the server's: give them to `nvrtcpool serve`")
    try:
        status, before, after = run_command(command, server or partial(_config, given))
    except (FileNotFoundError, PermissionError) as error:
        complain(f"cannot run {error.filename}: {error.strerror}")
        raise typer.Exit(_NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE) from None
    if sys.stderr.isatty():
        counts = (
            getattr(after, name) - getattr(before, name) for name in ("compiled", "cache_hits", "crashes", "timeouts")
        )
        note("nvrtcpool: {:,} compiled, {:,} from the cache, {:,} crashed, {:,} timed out".format(*counts))
    if status < 0:  # our own parent should see what the command's would have
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
        os.kill(os.getpid(), -status)
    raise typer.Exit(status)


def _config(given: Namespace) -> PoolConfig:
    return PoolConfig(**shared.pool_arguments(given), std_headers=given.std_headers, clients_bring_nvrtc=True)
