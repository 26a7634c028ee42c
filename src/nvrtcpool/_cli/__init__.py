"""The `nvrtcpool` command.

It exits with 0 for success, 1 when a job failed, 2 for bad usage or a broken machine, and 130 on Ctrl-C.
"""

import functools
import io
import signal
import sys
from collections.abc import Callable

import typer

from .. import Error
from . import cache, compile, doctor, replay, service, sweep, targets
from .terminal import BROKEN, INTERRUPTED, complain


def _without_tracebacks(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def run(**arguments: object) -> None:
        try:
            command(**arguments)
        except BrokenPipeError:
            raise  # the reader has gone, as `head` does, and Typer leaves quietly
        except (Error, OSError) as error:
            complain(str(error))
            raise typer.Exit(BROKEN) from None
        except KeyboardInterrupt:
            complain("interrupted")
            raise typer.Exit(INTERRUPTED) from None

    return run


def _group(description: str, *commands: Callable[..., None]) -> typer.Typer:
    group = typer.Typer(help=description, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    for command in commands:
        group.command()(_without_tracebacks(command))
    return group


def main() -> None:
    app = _group(
        "Compile CUDA C++ with NVRTC in a pool of worker processes.",
        *(compile.compile, sweep.sweep, service.serve, replay.replay, doctor.doctor, targets.targets),
    )
    app.command(context_settings={"allow_interspersed_args": False})(_without_tracebacks(service.run))
    app.add_typer(_group("Look at the binary cache, or shrink it.", cache.info, cache.prune, cache.clear), name="cache")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a value or a path may not fit the locale
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a job scheduler, too, leaves a valid report
    app(prog_name="nvrtcpool")
