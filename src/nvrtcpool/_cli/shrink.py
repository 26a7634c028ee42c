"""`nvrtcpool shrink`."""

import dataclasses
import math
import time
from pathlib import Path
from typing import Annotated

from typer import Option

from .. import Pool
from .._base.machine import usable_cpus
from .._bundle.format import Bundle
from .._bundle.unpack import Unpacked, make_empty
from .._triage.report import write_report
from .._triage.shrink import Shrinker, shrinker
from . import common, pools
from .terminal import clock, note, say

_LINE_SECONDS = 3


def shrink(
    bundle: common.BundleFile,
    out: Annotated[Path, Option(metavar="DIR", help="A new folder for the report.")],
    budget: Annotated[float, Option(metavar="SECONDS", min=0, help="Stop after this long.")] = math.inf,
    workers: common.Workers = None,
    timeout: common.OwnTimeout = None,
    memory_limit: common.MemoryLimit = "auto",
    nvrtc: common.Nvrtc = None,
) -> None:
    """Reduce a saved failure to a small source that fails in the same way. Ctrl-C keeps the best so far."""
    saved = Bundle.load(bundle)
    saved = saved if timeout is None else dataclasses.replace(saved, timeout=timeout)
    make_empty(out)
    width = workers or usable_cpus()
    with (
        Pool(width, **pools.pool_arguments(saved.timeout, memory_limit, False, nvrtc, False)) as pool,
        shrinker(saved, pool, width, budget) as search,
    ):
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
    lines = len(search.source.splitlines())
    return f"{lines:,} line{'s' * (lines != 1)}, {len(search.source):,} characters"
