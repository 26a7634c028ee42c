"""`nvrtcpool sweep`."""

import os
import re
from argparse import Namespace
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from nvrtcpool_worker.common import flags

from .. import ConfigError, Job
from ..sweep import Row, Space
from ..sweep import sweep as run_sweep
from ..sweep._resume import left_out_of
from . import shared
from .findings import Findings
from .terminal import JOB_FAILED, progress, say

# How many times a condition may be tried, to count a space
_EFFORT_WHEN_ASKED, _EFFORT_FOR_PROGRESS = 10_000_000, 300_000


@shared.takes(*(name for name in shared.ALL if name != "fallback"))
def sweep(
    given: Namespace,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A CUDA C++ source.")],
    arch: Annotated[list[str] | None, Option(metavar="A[,A]", help="Default: the first GPU's.")] = None,
    params: Annotated[
        list[str] | None, Option("--param", metavar="N=V,V...", help="Values, and ranges: 1..8, 32..256:32, 16..256*2.")
    ] = None,
    templates: Annotated[
        list[str] | None, Option("--template", metavar="N=V,V...", help="A parameter that fills {N} and is no macro.")
    ] = None,
    configs: Annotated[Path | None, Option(metavar="FILE", help="Configurations: CSV, JSON, or a report.")] = None,
    where: Annotated[
        list[str] | None, Option(metavar="EXPR", help="Keep the configurations where this is true.")
    ] = None,
    keep: Annotated[list[str] | None, Option(metavar="EXPR", help="Report only the rows where this is true.")] = None,
    only_count: Annotated[bool, Option("--count", help="Print the size of the space, and compile nothing.")] = False,
    sample: Annotated[int | None, Option(metavar="N", min=1, help="Draw this many at random.")] = None,
    seed: Annotated[int, Option(metavar="N", help="For --sample.")] = 0,
    kernel: Annotated[str | None, Option(metavar="NAME", help="Whose resources to report.")] = None,
    block: Annotated[str | None, Option(metavar="EXPR", help="The block for occupancy, such as 'BX,BY'.")] = None,
    dynamic_shared: Annotated[str, Option(metavar="EXPR", help="Bytes of dynamic shared memory.")] = "0",
    out: Annotated[Path | None, Option(metavar="DIR", help="Keep the binaries, logs and crash bundles here.")] = None,
    reports: Annotated[
        list[Path] | None, Option("--report", metavar="FILE", help="Write a .csv, .jsonl or .html report.")
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Skip the failures that the report already holds.")] = False,
) -> None:
    """Compile FILE across a space. Parameters are macros, and fill {NAME} in --name-expression and --options."""
    report = reports[0] if reports else None
    if reports and len(reports) > 1:
        raise ConfigError("a sweep writes one report: give --report once, and run it again from the cache for another")
    places = shared.places_of(given)
    places.reads("a source", file)
    places.reads("the file of configurations", configs)
    places.writes("the report", report, report and left_out_of(report))
    options = ",".join(given.options)
    extra = re.findall(r"(?:^|,)\s*-*extra\s*=([^,]*)", options)  # the rest cannot be parsed until {NAME} is filled
    written = flags.files_written(flags.parse(extra))
    places.writes("the compiler's own output", *written)
    archs = shared.listed(arch or [shared.arch_in(options) or "native"])
    fields = shared.job_fields(given)
    space = Space(
        _parameters("--param", params),
        configs=configs,
        where=_all_of(where),
        templates={name: values or None for name, values in _parameters("--template", templates).items()},
        constants=fields["defines"],
    )
    space = space.sample(sample, seed) if sample else space
    job = Job.from_file(file, **fields)
    if only_count:
        say(space._size_in_words(_EFFORT_WHEN_ASKED))
        return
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
                    block=block,
                    dynamic_shared=dynamic_shared,
                    kernel=kernel,
                    out=out,
                    report=report,
                    resume=resume,
                    keep=_all_of(keep),
                    on_rejected=add,
                )
                with closing(rows):
                    for row in rows:
                        add(row, kept=True)
                findings.is_whole = True
        finally:
            if findings.summary.counts:
                findings.show(space, report)
    raise typer.Exit(0 if findings.summary.counts["ok"] else JOB_FAILED)


def _all_of(conditions: list[str] | None) -> str:
    return " and ".join(f"({each})" if len(conditions or ()) > 1 else each for each in conditions or ())


def _parameters(option: str, params: list[str] | None) -> dict[str, str]:
    """A template parameter without values is a column of the configurations."""
    parameters: dict[str, str] = {}
    for param in params or ():
        name, equals, values = map(str.strip, param.partition("="))
        if (not equals and option == "--param") or name in parameters:
            raise ConfigError(f"{option} {param}: give each parameter once, with its values, as in TILE=16,32")
        parameters[name] = values
    return parameters
