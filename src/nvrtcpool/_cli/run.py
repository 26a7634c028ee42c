"""`nvrtcpool run`."""

import errno
import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

from .. import ConfigError
from .._base.paths import absolute
from .._pool.config import PoolConfig
from .._pool.features import MATCH_VARIABLE, PACKS_VARIABLE
from .._run.command import CannotRun, exit_as
from .._run.run import Finished, with_own_server, with_server
from . import shared
from .parser import Parser
from .terminal import BROKEN, complain, count_of, counts_text

if TYPE_CHECKING:
    from .._pack.recorder import Recorder

_NOT_EXECUTABLE, _NOT_FOUND = 126, 127  # as a shell has them
_MAX_REASONS = 5


def _read(parser: Parser, words: Sequence[str]) -> Namespace:
    """Declares the arguments of `run`, and reads them. All that follows the program's name belongs to the program."""
    parser.usage = "%(prog)s [options] [--] COMMAND..."
    parser.operand("command", "COMMAND", "A program, and its arguments.", type=str, nargs="+")
    parser.switch("-v --verbose", "End with the counts, as on a terminal.")
    parser.option("--record", "FILE", "Write the jobs, with their sources, to this pack.")
    shared.add_options(parser, "packs", "pack_match", "server", "log", *shared.POOL)
    return parser.read(words, options_first=True)


def run(parser: Parser, words: Sequence[str]) -> NoReturn:
    """Runs a program with its compiles going to a server, and then exits with its status or dies by its signal."""
    given = _read(parser, words)
    if given.timeout == shared.DEFAULT_TIMEOUT:  # spelling out a default is allowed beside --server
        given.timeout = None
    if given.server and given.record is not None:
        raise ConfigError("--record needs a server of its own, which has no other program's jobs: leave out --server")
    if given.server and (given.packs or given.pack_match or shared.pool_options_in(given)):
        raise ConfigError("with --server, the pool's options are the server's: give them to `nvrtcpool serve`")
    if given.record and os.path.realpath(given.record) in map(os.path.realpath, given.packs):
        raise ConfigError(
            f"{given.record} would lose the jobs that this run does not use: record another, and merge them"
        )
    shared.places_of(given).writes("the pack", given.record)
    shared.configure_log(given)

    counted = given.verbose or os.isatty(2)
    config = None if given.server else shared.server_config(given)
    recorder = _open_recorder(given.record, config) if config and given.record is not None else None
    try:
        if config:
            finished = with_own_server(given.command, config, recorder, _for_pools(given), counted=counted)
        else:
            finished = with_server(given.command, given.server, counted=counted)
    except CannotRun as error:
        if recorder:
            recorder.abandon()
        complain(f"cannot run {error.filename or repr('')}: {error.strerror}")
        sys.exit(_NOT_FOUND if error.errno == errno.ENOENT else _NOT_EXECUTABLE)
    if counted:
        complain(_summary(finished, has_packs=bool(given.packs)))
    is_recorded = not recorder or _finish_recording(recorder, quietly=not counted)
    exit_as(finished.status or (0 if is_recorded else BROKEN))


def _for_pools(given: Namespace) -> dict[str, str]:
    """The variables that bring --pack and --pack-match to the pools that the command makes for itself."""
    paths = [str(absolute(path)) for path in given.packs]
    for path in [path for path in paths if os.pathsep in path]:
        complain(f"{path} cannot reach a Pool in the program, since {PACKS_VARIABLE} has {os.pathsep} between paths")
        paths.remove(path)
    listed = os.pathsep.join(filter(None, [*paths, os.environ.get(PACKS_VARIABLE)]))
    return {PACKS_VARIABLE: listed, MATCH_VARIABLE: given.pack_match or ""}


def _open_recorder(path: str, config: PoolConfig) -> "Recorder":
    from .._pack.recorder import Recorder

    return Recorder(path, config.features.keys)


def _finish_recording(recorder: "Recorder", *, quietly: bool) -> bool:
    """Writes the pack of --record, and says what it holds and lacks. Returns whether it could be written."""
    try:
        count = recorder.finish()
    except ConfigError as error:
        complain(str(error))
        return False
    if not count:
        advice = "" if recorder.left_out else ". If the program has a cache of its own, empty that first"
        complain(f"no job was recorded in {recorder.path}{advice}")
    elif not quietly:
        complain(f"{count_of(count, 'job')} recorded in {recorder.path}")
    for reason, number in recorder.left_out.most_common(_MAX_REASONS):
        complain(f"{count_of(number, 'compile')} could not be recorded: {reason}")
    return True


def _summary(finished: Finished, *, has_packs: bool) -> str:
    """The counts that `run` ends with. If no compile reached the server, the line suggests why."""
    counts = finished.counts
    line = counts_text(vars(counts), has_packs=has_packs)
    if not finished.loaded_nvrtc:
        causes = "links NVRTC statically, as NVIDIA Warp does, uses a compiler other than NVRTC, or drops LD_PRELOAD"
        return f"{line}. No process loaded libnvrtc: perhaps the program {causes}"
    if not (counts.spawned or counts.compiled or counts.cache_hits or counts.crashes or counts.timeouts):
        causes = "its own cache may have had every kernel, or it may use a compiler other than NVRTC"
        return f"{line}. The program loaded libnvrtc. If it asked for no compile, {causes}"
    return line
