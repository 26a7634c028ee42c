"""`nvrtcpool sweep`."""

import os
import re
from argparse import Namespace
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from nvrtcpool_worker.common import flags

from .. import ConfigError, Job
from ..sweep import Row, Space
from ..sweep import sweep as run_sweep
from ..sweep._resume import left_out_of
from . import shared
from .findings import Findings
from .parser import Parser, number
from .terminal import JOB_FAILED, progress, say

# How often --where may be evaluated to count a space: for --count, and for the total of the progress bar.
_EFFORT_WHEN_ASKED, _EFFORT_FOR_PROGRESS = 10_000_000, 300_000


def _read(parser: Parser, words: Sequence[str]) -> Namespace:
    """Declares the arguments of `sweep`, and reads them."""
    parser.operand("file", "FILE", "A CUDA C++ source.")
    parser.option("--arch", "A[,A]", "Default: the first GPU's.", repeated=True)
    parser.option("--param", "N=V,V...", "Values, and ranges: 1..8, 32..256:32, 16..256*2.", repeated=True)
    parser.option("--template", "N=V,V...", "A parameter that fills {N} and is no macro.", repeated=True)
    parser.option("--configs", "FILE", "Configurations: CSV, JSON, or a report.", type=Path)
    parser.option("--where", "EXPR", "Keep the configurations where this is true.", repeated=True)
    parser.option("--keep", "EXPR", "Report only the rows where this is true.", repeated=True)
    parser.switch("--count", "Print the size of the space, and compile nothing.")
    parser.option("--sample", "N", "Draw this many at random.", type=number(int, 1))
    parser.option("--seed", "N", "For --sample. Default: 0.", type=number(int), default=0)
    parser.option("--kernel", "NAME", "Whose resources to report.")
    parser.option("--block", "EXPR", "The block for occupancy, such as 'BX,BY'.")
    parser.option("--dynamic-shared", "EXPR", "Bytes of dynamic shared memory. Default: 0.", default="0")
    parser.option("--out", "DIR", "Keep the binaries, logs and crash bundles here.", type=Path)
    parser.option("--report", "FILE", "Write a .csv, .jsonl or .html report.", type=Path, repeated=True)
    parser.switch("--resume", "Skip the failures that the report already holds.")
    pool_options = [name for name in shared.POOL if name != "fallback"]
    shared.add_options(parser, *shared.SOURCE, *pool_options, "log", "server", "ray")
    return parser.read(words)


def sweep(parser: Parser, words: Sequence[str]) -> int:
    """Compiles one source in each configuration of a space, and prints a summary. It fails only if none compiles."""
    given = _read(parser, words)
    report = given.report[0] if given.report else None
    if len(given.report) > 1:
        raise ConfigError("a sweep writes one report: give --report once, and run it again from the cache for another")
    places = shared.places_of(given)
    places.reads("a source", given.file)
    places.reads("the file of configurations", given.configs)
    places.writes("the report", report, report and left_out_of(report))
    options = ",".join(given.options)
    extra = re.findall(r"(?:^|,)\s*-*extra\s*=([^,]*)", options)  # the rest cannot be parsed until {NAME} is filled
    written = flags.files_written(flags.parse(extra))
    places.writes("the compiler's own output", *written)
    archs = shared.listed(given.arch or [shared.arch_in(options) or "native"])
    fields = shared.job_fields(given)
    space = Space(
        _parameters("--param", given.param),
        configs=given.configs,
        where=_all_of(given.where),
        templates={name: values or None for name, values in _parameters("--template", given.template).items()},
        constants=fields["defines"],
    )
    space = space.sample(given.sample, given.seed) if given.sample else space
    job = Job.from_file(given.file, **fields)
    if given.count:
        say(space._size_in_words(_EFFORT_WHEN_ASKED))
        return 0
    if (count := space.count(_EFFORT_FOR_PROGRESS)) == 0:
        raise ConfigError("--where leaves no configuration")

    findings = Findings()
    with shared.open_pool(given, has_fallbacks=False) as pool:
        if any(map(os.path.exists, written)):
            places.reads("a header", *pool._headers_named(replace(job, arch=archs[0]), guess=True))
        try:
            with progress(count and count * len(archs)) as advance:

                def add(row: Row, kept: bool = False) -> None:
                    findings.add(row, kept)
                    advance(row.status)

                rows = run_sweep(
                    pool,
                    job,
                    space,
                    archs=archs,
                    options=options,
                    block=given.block,
                    dynamic_shared=given.dynamic_shared,
                    kernel=given.kernel,
                    out=given.out,
                    report=report,
                    resume=given.resume,
                    keep=_all_of(given.keep),
                    on_rejected=add,
                )
                with closing(rows):
                    for row in rows:
                        add(row, kept=True)
                findings.is_whole = True
        finally:
            if findings.summary.counts:
                findings.show(space, report)
    return 0 if findings.summary.counts["ok"] else JOB_FAILED


def _all_of(conditions: list[str]) -> str:
    """One expression that is true where all the conditions are. It is empty if there are none."""
    return " and ".join(f"({condition})" if len(conditions) > 1 else condition for condition in conditions)


def _parameters(option: str, params: list[str]) -> dict[str, str]:
    """Maps the name in each NAME=VALUES of --param or --template to its values.

    A template parameter may come without values, and is then a column of the configurations.
    """
    parameters: dict[str, str] = {}
    for param in params:
        name, equals, values = map(str.strip, param.partition("="))
        if (not equals and option == "--param") or name in parameters:
            raise ConfigError(f"{option} {param}: give each parameter once, with its values, as in TILE=16,32")
        parameters[name] = values
    return parameters
