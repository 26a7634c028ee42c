"""`nvrtcpool run`. It reads its own arguments, so that a short command does not wait for Typer."""

import argparse
import errno
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from .. import ConfigError
from .._service.command import CannotRun, exit_as
from .._service.run import with_own_server, with_server
from . import shared
from .terminal import complain, note

_NOT_EXECUTABLE, _NOT_FOUND = 126, 127  # as a shell has them


def _read(words: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """Our arguments, and the command. The parser never sees the command, whose words may look like anything."""
    parser = argparse.ArgumentParser(
        "nvrtcpool run", "%(prog)s [options] [--] COMMAND...", shared.RUN_SUMMARY, allow_abbrev=False
    )
    server = parser.add_argument("--server", metavar="PATH", type=Path, help="Use the server on this socket.")
    actions = server, *shared.add_to(parser, shared.POOL)
    take_values = {name for action in actions if action.nargs != 0 for name in action.option_strings}
    end = 0
    while end < len(words) and words[end].startswith("-") and words[end] != "--":
        end += 1 + (words[end] in take_values)
    given, command = parser.parse_args(words[:end]), list(words[end:])
    if command[:1] == ["--"]:
        del command[0]
    if not command:
        parser.error("COMMAND is missing")
    return given, command


def run(words: Sequence[str]) -> NoReturn:
    given, command = _read(words)
    if given.server and any(getattr(given, name) != option.default for name, option in shared.POOL.items()):
        raise ConfigError("with --server, the pool's options are the server's: give them to `nvrtcpool serve`")

    on_terminal = os.isatty(2)
    try:
        if given.server:
            status, counts = with_server(command, given.server, counted=on_terminal)
        else:
            status, counts = with_own_server(command, shared.server_config(given))
    except CannotRun as error:
        complain(f"cannot run {error.filename or repr('')}: {error.strerror}")
        sys.exit(_NOT_FOUND if error.errno == errno.ENOENT else _NOT_EXECUTABLE)
    if on_terminal:
        note(
            f"nvrtcpool: {counts.compiled:,} compiled, {counts.cache_hits:,} from the cache, "
            f"{counts.crashes:,} crashed, {counts.timeouts:,} timed out"
        )
    exit_as(status)
