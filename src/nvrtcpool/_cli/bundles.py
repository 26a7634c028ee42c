"""`nvrtcpool replay` and `nvrtcpool shrink`."""

import dataclasses
import math
import shlex
import time
from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from .. import CompileError, ConfigError, Error, Pool
from .._base.output import write_output
from .._resolve.harmless import dropped_flags
from .._system.machine import usable_cpus
from .._triage.bundle import Bundle
from .._triage.replay import replay as replay_bundle
from .._triage.report import write_report
from .._triage.shrink import Shrinker, shrinker
from .._triage.unpack import Unpacked, make_empty
from . import shared
from .outputs import contents_of, kind_of
from .terminal import JOB_FAILED, clock, complain, count_of, note, say

_LINE_SECONDS = 3
_BundleFile = Annotated[Path, typer.Argument(metavar="BUNDLE", help="A file from error.save(), compile or a sweep.")]
_Timeout = Annotated[float | None, Option("--timeout", metavar="SECONDS", help="Default: the job's own.")]


def _load(bundle: Path, timeout: float | None, given: Namespace) -> tuple[Bundle, dict[str, Any]]:
    """The bundle, and the arguments of a pool for it."""
    saved = Bundle.load(bundle)
    saved = saved if timeout is None else dataclasses.replace(saved, timeout=timeout)
    return saved, shared.pool_arguments(given) | {"timeout": saved.timeout, "cache": False}


@shared.takes("nvrtc", "options", "memory_limit")
def replay(
    given: Namespace,
    bundle: _BundleFile,
    unpack: Annotated[Path | None, Option(metavar="DIR", help="Write its files and a report here.")] = None,
    output: Annotated[Path | None, Option("-o", "--out", metavar="FILE", help="Write the binary here.")] = None,
    timeout: _Timeout = None,
) -> None:
    """Compile a saved failure again, perhaps with another NVRTC or other options. Exits with 1 if it still fails."""
    if unpack and (given.options or output):
        raise ConfigError("--unpack describes the job as it was saved, so it takes neither --options nor -o")
    places = shared.places_of(given)
    places.reads("the bundle", bundle)
    places.writes("the binary", output)
    saved, arguments = _load(bundle, timeout, given)
    arguments["workers"] = 1
    say(f"Saved with NVRTC {saved.nvrtc}: {saved.message}")
    if saved.note:
        say(saved.note)
    if dropped := dropped_flags(saved.request.flags):
        say(f"Left out, because they are not known to be harmless: {shlex.join(dropped)}")
    if unpack:
        unpacked = Unpacked(saved, unpack)
        note("Compiling it, to find the stage that fails. Ctrl-C leaves the rest of the report whole.")
        with ExitStack() as stack:
            try:
                compiler: Pool | Error = stack.enter_context(Pool(**arguments))
            except Error as error:  # the files can be read without NVRTC
                compiler = error
            say("\n".join(write_report(unpack, saved, unpacked, compiler)))
        say(f"Unpacked into {unpack}; see {unpack / 'README.txt'}")
        return
    with Pool(**arguments) as pool:
        say("Replaying with NVRTC {}.{} ({})".format(*pool.nvrtc.version, pool.nvrtc.path))
        text = ",".join(given.options)
        try:
            binary = replay_bundle(saved, pool, text, shared.arch_in(text))
        except CompileError as error:
            complain(str(error))
            raise typer.Exit(JOB_FAILED) from None
    say(f"It compiled in {binary.seconds:.2f} s\n{binary.log}".rstrip())
    if output:
        write_output(output, contents_of([binary], kind_of(output), output.name, ()))


@shared.takes("workers", "memory_limit", "nvrtc")
def shrink(
    given: Namespace,
    bundle: _BundleFile,
    out: Annotated[Path, Option(metavar="DIR", help="A new folder for the report.")],
    budget: Annotated[float, Option(metavar="SECONDS", min=0, help="Stop after this long.")] = math.inf,
    timeout: _Timeout = None,
) -> None:
    """Reduce a saved failure to a small source that fails in the same way. Ctrl-C keeps the best so far."""
    saved, arguments = _load(bundle, timeout, given)
    make_empty(out)
    with Pool(**arguments) as pool, shrinker(saved, pool, given.workers or usable_cpus(), budget) as search:
        try:
            search.reproduce()
            note(f"It reproduces: {search.result.message}")
            if not search.reduce(_Progress(search)):
                note("The budget is spent.")
        finally:
            if search.error is None:
                pool.close(cancel=True)
            else:
                unpacked = Unpacked(search.result, out, flat=True)
                search.error.save(out / "bundle.zip")
                say("\n".join(write_report(out, search.result, unpacked, pool)))
                say(f"{out / 'kernel.cu'} has {_size(search)}; see {out / 'README.txt'}")


class _Progress:
    def __init__(self, search: Shrinker) -> None:
        self._search = search
        self._began = self._printed = time.monotonic()

    def __call__(self, step: str) -> None:
        if (now := time.monotonic()) - self._printed >= _LINE_SECONDS:
            self._printed = now
            note(
                f"{clock(now - self._began)}  {_size(self._search)} after {self._search.tries:,} tries; cutting {step}"
            )


def _size(search: Shrinker) -> str:
    return f"{count_of(len(search.source.splitlines()), 'line')}, {len(search.source):,} characters"
