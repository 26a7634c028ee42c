"""`nvrtcpool replay`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from .. import CompileError, Pool
from .._bundle.format import Bundle
from .._triage.replay import dropped_flags
from .._triage.replay import replay as replay_bundle
from . import common, pools
from .terminal import JOB_FAILED, complain, say


def replay(
    bundle: Annotated[Path, typer.Argument(metavar="BUNDLE", help="A file from error.save(), or from a sweep.")],
    nvrtc: common.Nvrtc = None,
    unpack: Annotated[Path | None, Option(metavar="DIR", help="Write its files here, and compile nothing.")] = None,
    timeout: Annotated[float | None, Option(metavar="SECONDS", help="Default: the job's own.")] = None,
    memory_limit: common.MemoryLimit = "auto",
) -> None:
    """Compile a saved failure again, perhaps with another NVRTC. Exits with 1 if it still fails."""
    saved = Bundle.load(bundle)
    say(f"Saved with NVRTC {saved.nvrtc}: {saved.message}")
    if saved.note:
        say(saved.note)
    if unpack:
        saved.unpack(unpack)
        say(f"Unpacked into {unpack}; see {unpack / 'README.txt'}")
        return
    if dropped := dropped_flags(saved):
        say(f"Left out, because they are not known to be harmless: {shlex.join(dropped)}")
    timeout = saved.timeout if timeout is None else timeout
    with pools.open_pool(1, timeout, memory_limit, False, nvrtc) as pool:
        assert isinstance(pool, Pool)
        say("Replaying with NVRTC {}.{} ({})".format(*pool.nvrtc.version, pool.nvrtc.path))
        try:
            binary = replay_bundle(saved, pool, timeout)
        except CompileError as error:
            complain(str(error))
            raise typer.Exit(JOB_FAILED) from None
    say(f"It compiled in {binary.seconds:.2f} s\n{binary.log}".rstrip())
