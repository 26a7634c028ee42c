"""`nvrtcpool run`. It reads its own arguments, so that a short command does not wait for Typer."""

import argparse
import errno
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

from .. import ConfigError
from .._run.command import CannotRun, exit_as
from .._run.run import Finished, with_own_server, with_server
from . import shared
from .terminal import BROKEN, complain, count_of, counts_text

if TYPE_CHECKING:
    from .._pack.recorder import Recorder

_NOT_EXECUTABLE, _NOT_FOUND = 126, 127  # as a shell has them
_MAX_REASONS = 5


def _read(words: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """Our arguments, and the command. The parser never sees the command, whose words may look like anything."""
    parser = argparse.ArgumentParser(
        "nvrtcpool run", "%(prog)s [options] [--] COMMAND...", shared.RUN_SUMMARY, allow_abbrev=False
    )
    verbose = parser.add_argument("-v", "--verbose", action="store_true", help="End with the counts, as on a terminal.")
    record = parser.add_argument("--record", metavar="FILE", help="Write the jobs, with their sources, to this pack.")
    actions = verbose, record, *shared.add_to(parser, shared.PACKS | shared.SERVER | shared.LOG | shared.POOL)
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
    if given.timeout == shared.DEFAULT_TIMEOUT:  # spelling out a default is allowed beside --server
        given.timeout = None
    if given.server and given.record is not None:
        raise ConfigError("--record needs a server of its own, which has no other program's jobs: leave out --server")
    if given.server and (given.packs or shared.pool_options_in(given)):
        raise ConfigError("with --server, the pool's options are the server's: give them to `nvrtcpool serve`")
    if given.record and os.path.realpath(given.record) in map(os.path.realpath, given.packs):
        raise ConfigError(
            f"{given.record} would lose the jobs that this run does not use: record another, and merge them"
        )
    shared.places_of(given).writes("the pack", given.record)
    shared.configure_log(given)

    counted = given.verbose or os.isatty(2)
    config = None if given.server else shared.server_config(given, given.record)
    try:
        if config:
            finished = with_own_server(command, config, counted=counted)
        else:
            finished = with_server(command, given.server, counted=counted)
    except CannotRun as error:
        if config and config.recorder:
            config.recorder.abandon()
        complain(f"cannot run {error.filename or repr('')}: {error.strerror}")
        sys.exit(_NOT_FOUND if error.errno == errno.ENOENT else _NOT_EXECUTABLE)
    if counted:
        complain(_last_line(finished))
    is_recorded = not (config and config.recorder) or _finish(config.recorder, quietly=not counted)
    exit_as(finished.status or BROKEN * (not is_recorded))


def _finish(recorder: "Recorder", *, quietly: bool) -> bool:
    """Whether the pack could be written."""
    try:
        count = recorder.finish()
    except ConfigError as error:
        complain(str(error))
        return False
    if not count:
        complain(f"no job was recorded in {recorder.path}. If the program has a cache of its own, empty that first")
    elif not quietly:
        complain(f"{count_of(count, 'job')} recorded in {recorder.path}")
    for reason, number in recorder.left_out.most_common(_MAX_REASONS):
        complain(f"{count_of(number, 'compile')} could not be recorded: {reason}")
    return True


def _last_line(finished: Finished) -> str:
    counts = finished.counts
    line = counts_text(vars(counts))
    if not finished.loaded_nvrtc:
        causes = "links NVRTC statically, as NVIDIA Warp does, uses a compiler other than NVRTC, or drops LD_PRELOAD"
        return f"{line}. No process loaded libnvrtc: perhaps the program {causes}"
    if not (counts.spawned or counts.compiled or counts.cache_hits or counts.crashes or counts.timeouts):
        causes = "its own cache may have had every kernel, or it may use a compiler other than NVRTC"
        return f"{line}. The program loaded libnvrtc. If it asked for no compile, {causes}"
    return line
