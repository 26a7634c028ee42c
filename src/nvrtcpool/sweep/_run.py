"""Runs a sweep."""

import json
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from .. import Binary, CompileError, ConfigError, Job, Options, Outcome, Target
from . import _report
from ._fingerprint import fingerprint
from ._recipe import Recipe
from ._row import COLUMNS, Row, as_record, column_of, parameter_columns
from ._scratch import Scratch
from ._space import Space

_FAILED = ("error", "crash", "timeout", "memory")
_MAX_REFUSED = 64  # rows of refused configurations that may wait for their turn


class AnyPool(Protocol):
    def compile(self, source_or_job: str, **fields: Any) -> Binary: ...

    def map(self, jobs: Iterable[Job], *, ordered: bool) -> Generator[Outcome, None, None]: ...


def sweep(
    pool: AnyPool,
    job: Job | str,
    space: Space,
    *,
    archs: Sequence[str | int] = (),
    options: str | None = None,
    block: str | int | None = None,
    dynamic_shared: str | int = 0,
    kernel: str | None = None,
    out: str | os.PathLike[str] | None = None,
    report: str | os.PathLike[str] | None = None,
    resume: bool = False,
    keep: str | None = None,
    on_rejected: Callable[[Row], object] | None = None,
) -> Generator[Row, None, None]:
    """Yields a row for each configuration and architecture, as each finishes. Closing the iterator cancels the rest.

    The parameters become macros, and fill each {NAME} in the job's name expressions, in `options` and in `kernel`.

    Args:
        archs: By default, the job's or else the pool's.
        options: Text for `Options.parse`, added to the job's own options.
        block: The block for occupancy, such as "BX, BY". By default, the largest that the kernel can launch.
        dynamic_shared: Bytes of dynamic shared memory for occupancy, such as "TILE * TILE * 4".
        kernel: Whose resources to report. By default the first name expression's, else the kernel that the
            parameters change most.
        out: A folder for the binaries, each failure's log, and a bundle of each crash, time-out and memory error.
        report: A .csv, .jsonl or .html file, which is valid however the sweep ends.
        resume: Whether to repeat the failures in an existing `report` rather than compile them again. A failure
            of another source, or of other headers, macros or options, is compiled again.
        keep: A condition such as "registers <= 64". Only rows that meet it are yielded and reported.
        on_rejected: Is called with each of the other rows.
    """
    job = job if isinstance(job, Job) else Job(job)
    if resume and report is None:
        raise ConfigError("resuming needs the report to resume from")
    if report is not None:
        _report.format_of(Path(report))
    targets = _architectures(pool, job, [archs] if isinstance(archs, (str, int)) else archs)
    folder = None if out is None else Path(out)
    job = replace(job, arch=targets[0])
    recipe = Recipe(
        job, space, keep=keep, options=options, block=block, dynamic_shared=dynamic_shared, kernel=kernel, out=folder
    )
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
    shared = fingerprint(job, options, space.templates, pool)
    return _Sweep(pool, recipe, space, targets, shared, on_rejected or (lambda _: None)).rows(
        Path(job.name).name, None if report is None else Path(report), resume
    )


class _Sweep:
    def __init__(
        self,
        pool: AnyPool,
        recipe: Recipe,
        space: Space,
        archs: list[str],
        shared: str,
        on_rejected: Callable[[Row], object],
    ) -> None:
        self._fingerprint, self._on_rejected = shared, on_rejected
        self._pool, self._recipe, self._space, self._archs = pool, recipe, space, archs
        self._failed_before: Scratch | None = None

    def rows(self, title: str, report: Path | None, resume: bool) -> Generator[Row, None, None]:
        if report is None:
            with closing(self._compiled()) as rows:
                yield from self._kept(rows)
            return
        resuming = resume and report.exists()
        if resuming:
            self._read_failures(report)
        # The old report stays until all that is carried over from it is in the new report.
        path = report.with_name(f"{report.name}.partial") if resuming else report
        params = [column_of(name) for name in self._space.names]
        with ExitStack() as stack:
            write = stack.enter_context(_report.writing(path, _report.format_of(report), title, params, COLUMNS))
            if resuming:
                stack.callback(path.unlink, missing_ok=True)
                for row in self._kept(self._carried_over()):
                    write(as_record(row))
                    yield row
                path.replace(report)
            for row in self._kept(stack.enter_context(closing(self._compiled()))):
                write(as_record(row))
                yield row

    def _kept(self, rows: Iterable[Row]) -> Iterator[Row]:
        for row in (replace(row, fingerprint=self._fingerprint) for row in rows):
            if self._recipe.keeps(row):
                yield row
            else:
                self._on_rejected(row)

    def _points(self) -> Iterator[tuple[dict[str, str], str]]:
        return ((config, arch) for config in self._space for arch in self._archs)

    def _compiled(self) -> Generator[Row, None, None]:
        points = (point for point in self._points() if self._earlier_failure(*point) is None)
        refused: deque[Row] = deque()
        exhausted, usable = False, set()

        def jobs() -> Iterator[Job]:
            nonlocal exhausted
            for config, arch in points:
                try:
                    yield self._recipe.job(config, arch)
                except ConfigError as error:
                    refused.append(Row(params=config, arch=arch, status="error", message=str(error)))
                    if len(refused) >= _MAX_REFUSED:
                        return
            exhausted = True

        while not exhausted:
            with closing(self._pool.map(jobs(), ordered=False)) as outcomes:
                for outcome in self._recipe.kernel.settled(outcomes):
                    if isinstance(outcome.error, ConfigError) and outcome.job.arch not in usable:
                        self._check_common_flags(str(outcome.job.arch))
                        usable.add(outcome.job.arch)
                    yield self._recipe.row(outcome)
                    while refused:
                        yield refused.popleft()
            while refused:
                yield refused.popleft()

    def _check_common_flags(self, arch: str) -> None:
        """Raises if NVRTC lacks the architecture, or refuses a flag that every configuration has."""
        try:
            self._pool.compile("", arch=arch, options=self._recipe.common_options(arch))
        except CompileError as error:
            if isinstance(error, ConfigError):
                raise

    def _read_failures(self, report: Path) -> None:
        self._failed_before = Scratch()
        for record in _report.read(report):
            columns = parameter_columns(record)
            if set(columns.values()) != set(self._space.names):
                raise ConfigError(
                    f"{report} is not a report of these parameters, so it cannot be resumed: name another"
                )
            config = {name: record.pop(column) for column, name in columns.items()}
            # The first release's reports have no fingerprint.
            if record.get("status") in _FAILED and record.get("fingerprint", self._fingerprint) == self._fingerprint:
                self._failed_before.add(_key(config, record.get("arch")), json.dumps(record))

    def _earlier_failure(self, config: Mapping[str, str], arch: str) -> str | None:
        return self._failed_before.get(_key(config, arch)) if self._failed_before else None

    def _carried_over(self) -> Iterator[Row]:
        for config, arch in self._points():
            if earlier := self._earlier_failure(config, arch):
                record = json.loads(earlier)
                yield Row(
                    params=config,
                    arch=arch,
                    status=record["status"],
                    seconds=float(record.get("seconds") or 0),
                    file=record.get("file") or None,
                    message=record.get("message"),
                    warnings=tuple(filter(None, (record.get("warnings") or "").split(" | "))),
                )


def _key(config: Mapping[str, str], arch: object) -> str:
    return json.dumps([arch, sorted(config.items())])


def _architectures(pool: AnyPool, job: Job, archs: Sequence[str | int]) -> list[str]:
    """Under NVRTC's names for them, each once."""
    if not archs:
        return [pool.compile("", arch=job.arch, options=job.options).arch]
    names = (str(Options(arch=arch).arch) for arch in archs)
    return list(dict.fromkeys(Target.native().arch if name == "native" else name for name in names))
