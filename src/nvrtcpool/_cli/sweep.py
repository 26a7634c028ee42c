"""`nvrtcpool sweep`."""

import time
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from .. import ConfigError, Job
from ..sweep import Row, Space, Summary
from ..sweep import sweep as run_sweep
from . import common, pools
from .terminal import JOB_FAILED, progress, say, show_table, tally

_COUNTING_SECONDS = 5  # a space that takes longer to count gets no estimate of the time left
_CAUSES_SHOWN = 10
_METHODS_SHOWN = 3


def sweep(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A CUDA C++ source.")],
    arch: Annotated[list[str] | None, Option(metavar="A[,A]", help="Default: the first GPU's.")] = None,
    params: Annotated[
        list[str] | None, Option("--param", metavar="N=V,V...", help="Values, and ranges: 1..8, 32..256:32, 16..256*2.")
    ] = None,
    configs: Annotated[Path | None, Option(metavar="FILE", help="Configurations as CSV, JSON or JSON Lines.")] = None,
    where: Annotated[list[str] | None, Option(metavar="EXPR", help="Keep those for which this is true.")] = None,
    defines: common.Defines = None,
    include_dirs: common.IncludeDirs = None,
    options_texts: common.OptionsText = None,
    name_expressions: common.NameExpressions = None,
    kernel: Annotated[str | None, Option(metavar="NAME", help="Whose resources to report.")] = None,
    block: Annotated[str | None, Option(metavar="EXPR", help="The block for occupancy, such as 'BX,BY'.")] = None,
    dynamic_shared: Annotated[str, Option(metavar="EXPR", help="Bytes of dynamic shared memory.")] = "0",
    out: Annotated[Path | None, Option(metavar="DIR", help="Keep the binaries and crash bundles here.")] = None,
    report: Annotated[Path | None, Option(metavar="FILE", help="Write a .csv, .jsonl or .html report.")] = None,
    resume: Annotated[bool, Option("--resume", help="Skip the failures that the report already holds.")] = False,
    workers: common.Workers = None,
    timeout: common.Timeout = 300,
    memory_limit: common.MemoryLimit = "auto",
    cache: common.Cache = True,
    nvrtc: common.Nvrtc = None,
    ray: common.Ray = None,
) -> None:
    """Compile FILE across a space. Parameters are macros, and fill {NAME} in --name-expression and --options."""
    if report and report.resolve() in {path.resolve() for path in (file, configs) if path}:
        raise ConfigError(f"the report would overwrite {report}: name another file")
    options = ",".join(options_texts or ())
    archs = [each for text in arch or [pools.arch_in(options) or "native"] for each in text.split(",")]
    condition = " and ".join(f"({each})" for each in where) if where and len(where) > 1 else "".join(where or ())
    space = Space(_parameters(params or []), configs=configs, where=condition)
    job = Job.from_file(
        file, defines=pools.macros(defines), include_dirs=include_dirs or (), name_expressions=name_expressions or ()
    )
    if (count := _count(space)) == 0:
        raise ConfigError("--where leaves no configuration")

    summary, methods = Summary(), Counter[tuple[str, str]]()
    with pools.open_pool(workers, timeout, memory_limit, cache, nvrtc, ray) as pool:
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
        )
        try:
            with closing(rows), progress(count and count * len(archs)) as advance:
                for row in rows:
                    summary.add(row)
                    if row.binary and not row.cached:
                        methods[row.binary.method, row.binary.explanation] += 1
                    advance(row.status)
        finally:
            if summary.counts:
                _show(summary, methods, space, report)
    raise typer.Exit(0 if summary.counts["ok"] else JOB_FAILED)


def _parameters(params: list[str]) -> dict[str, str]:
    parameters: dict[str, str] = {}
    for param in params:
        name, equals, values = map(str.strip, param.partition("="))
        if not equals or name in parameters:
            raise ConfigError(f"--param {param}: give each parameter once, with its values, as in TILE=16,32")
        parameters[name] = values
    return parameters


def _count(space: Space) -> int | None:
    count, deadline = 0, time.monotonic() + _COUNTING_SECONDS
    for _ in space:
        count += 1
        if time.monotonic() > deadline:
            return None
    return count


def _show(summary: Summary, methods: Counter[tuple[str, str]], space: Space, report: Path | None) -> None:
    say(f"{summary.counts.total():,} configurations: {tally(+summary.counts)}")
    if methods:
        ways = (f"{count:,} {method} ({why})" for (method, why), count in methods.most_common(_METHODS_SHOWN))
        say(f"Methods: {'; '.join(ways)}{'; and others' * (len(methods) > _METHODS_SHOWN)}")
    if summary.failures:
        say("\nFailures")
        for cause, count in summary.failures.most_common(_CAUSES_SHOWN):
            say(f"{count:>7,}  {cause}")
        if (more := len(summary.failures) - _CAUSES_SHOWN) > 0:
            say(f"         and {more} more causes")
    if best := [row for _, rows in sorted(summary.best.items()) for row in rows]:
        say("\nBest by occupancy and spills")
        columns = ["arch", *space.names, "occupancy", "limited by", "registers", "shared", "stack", "spills"]
        show_table(columns, map(_cells, best))
    say(f"\n{summary.duplicates:,} of {summary.counts['ok']:,} binaries are duplicates of another")
    if report:
        say(f"The report is in {report}")


def _cells(row: Row) -> list[object]:
    occupancy = None if row.occupancy is None else f"{row.occupancy:.0%}"
    resources = row.limited_by, row.registers, row.shared_bytes, row.stack_bytes, row.spill_bytes
    return [row.arch, *row.params.values(), occupancy, *resources]
