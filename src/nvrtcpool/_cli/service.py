"""`nvrtcpool serve` and `nvrtcpool run`."""

import os
import resource
import signal
import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from .. import ConfigError
from .._pool.config import PoolConfig
from . import common, pools
from .terminal import complain, note

_NOT_EXECUTABLE, _NOT_FOUND = 126, 127  # as a shell has them


def serve(
    socket: Annotated[Path, Option("--socket", metavar="PATH", help="Where to listen.")],
    idle_exit: Annotated[float | None, Option(metavar="SECONDS", min=0, help="End after this long unused.")] = None,
    workers: common.Workers = None,
    timeout: common.Timeout = 300,
    memory_limit: common.MemoryLimit = "auto",
    cache: common.Cache = True,
    nvrtc: common.Nvrtc = None,
    std_headers: common.StdHeaders = False,
    fallback: common.Fallback = False,
) -> None:
    """Keep one pool for all your processes: see `run --server` and `nvrtcpool.connect`."""
    from .._service.listener import listening
    from .._service.server import Server

    engine = _engine(workers, timeout, memory_limit, cache, nvrtc, std_headers, fallback)
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with listening(socket) as listener:
        server = Server(engine, listener, idle_exit)
        server.stop_on(signal.SIGTERM)
        note(f"Listening on {socket}")
        server.serve()


def run(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="A program and its arguments.")],
    server: Annotated[Path | None, Option(metavar="PATH", help="Use the server on this socket.")] = None,
    workers: common.Workers = None,
    timeout: common.Timeout = 300,
    memory_limit: common.MemoryLimit = "auto",
    cache: common.Cache = True,
    nvrtc: common.Nvrtc = None,
    std_headers: common.StdHeaders = False,
    fallback: common.Fallback = False,
) -> None:
    """Run COMMAND with every NVRTC compile in it going through one pool, and exit as it does."""
    from .._service.run import run as run_command

    settings = workers, timeout, memory_limit, cache, nvrtc, std_headers, fallback
    if server and settings != (None, 300, "auto", True, None, False, False):
        raise ConfigError("with --server, the pool's options are the server's: give them to `nvrtcpool serve`")
    try:
        status, before, after = run_command(command, server or partial(_engine, *settings))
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


def _engine(
    workers: int | None,
    timeout: float,
    memory_limit: str,
    cache: bool,
    nvrtc: Path | None,
    std_headers: bool,
    fallback: bool,
) -> PoolConfig:
    arguments = pools.pool_arguments(timeout, memory_limit, cache, nvrtc, fallback)
    return PoolConfig(workers, **arguments, std_headers=std_headers, clients_bring_nvrtc=True)
