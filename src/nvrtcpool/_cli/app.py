"""The commands that Typer reads, which are all but `compile` and `run`."""

from collections.abc import Callable
from typing import Annotated

import typer

from . import bundles, log, machine, pack, serve, shared, status, sweep
from .compile_arguments import SUMMARY
from .terminal import say, without_tracebacks


def _group(description: str, *commands: Callable[..., None]) -> typer.Typer:
    group = typer.Typer(
        help=description,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # its tables cut words short on a narrow terminal
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for command in commands:
        short = (command.__doc__ or "").partition(". ")[0].removesuffix(".")
        group.command(short_help=short)(without_tracebacks()(command))
    return group


def compile() -> None:
    """It is here only to be listed."""


def run() -> None:
    """It is here only to be listed."""


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        say(f"nvrtcpool {version('nvrtcpool')}")
        raise typer.Exit


compile.__doc__, run.__doc__ = SUMMARY, shared.RUN_SUMMARY
app = _group(
    "Compile CUDA C++ with NVRTC in a pool of worker processes.",
    *(compile, sweep.sweep, run, pack.pack, serve.serve, status.status, log.log, bundles.replay, bundles.shrink),
    *(machine.doctor, machine.targets),
)
app.add_typer(_group("Look at the cache, or shrink it.", machine.info, machine.prune, machine.clear), name="cache")


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass
