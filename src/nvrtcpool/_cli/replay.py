"""`nvrtcpool replay`."""

import dataclasses
import shlex
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from .. import CompileError, ConfigError, Error, Pool
from .._bundle.format import Bundle
from .._bundle.unpack import Unpacked
from .._triage.replay import dropped_flags
from .._triage.replay import replay as replay_bundle
from .._triage.report import write_report
from . import common, pools
from .compile import contents_of, kind_of
from .terminal import JOB_FAILED, complain, note, say


def replay(
    bundle: common.BundleFile,
    nvrtc: common.Nvrtc = None,
    unpack: Annotated[Path | None, Option(metavar="DIR", help="Write its files and a report here.")] = None,
    options: common.OptionsText = None,
    output: Annotated[Path | None, Option("-o", "--out", metavar="FILE", help="Write the binary here.")] = None,
    timeout: common.OwnTimeout = None,
    memory_limit: common.MemoryLimit = "auto",
) -> None:
    """Compile a saved failure again, perhaps with another NVRTC or other options. Exits with 1 if it still fails."""
    if unpack and (options or output):
        raise ConfigError("--unpack describes the job as it was saved, so it takes neither --options nor -o")
    if output and output.resolve() == bundle.resolve():
        raise ConfigError(f"{output} is the bundle, and would be overwritten: choose another output")
    saved = Bundle.load(bundle)
    saved = saved if timeout is None else dataclasses.replace(saved, timeout=timeout)
    say(f"Saved with NVRTC {saved.nvrtc}: {saved.message}")
    if saved.note:
        say(saved.note)
    if dropped := dropped_flags(saved):
        say(f"Left out, because they are not known to be harmless: {shlex.join(dropped)}")
    arguments = pools.pool_arguments(saved.timeout, memory_limit, False, nvrtc, False)
    if unpack:
        unpacked = Unpacked(saved, unpack)
        note("Compiling it, to find the stage that fails. Ctrl-C leaves the rest of the report whole.")
        with ExitStack() as stack:
            try:
                compiler: Pool | Error = stack.enter_context(Pool(1, **arguments))
            except Error as error:  # the files can be read without NVRTC
                compiler = error
            say("\n".join(write_report(unpack, saved, unpacked, compiler)))
        say(f"Unpacked into {unpack}; see {unpack / 'README.txt'}")
        return
    with Pool(1, **arguments) as pool:
        say("Replaying with NVRTC {}.{} ({})".format(*pool.nvrtc.version, pool.nvrtc.path))
        text = ",".join(options or ())
        try:
            binary = replay_bundle(saved, pool, text, pools.arch_in(text))
        except CompileError as error:
            complain(str(error))
            raise typer.Exit(JOB_FAILED) from None
    say(f"It compiled in {binary.seconds:.2f} s\n{binary.log}".rstrip())
    if output:
        output.write_bytes(contents_of(binary, kind_of(output)))
