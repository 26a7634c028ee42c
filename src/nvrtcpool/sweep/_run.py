"""Runs a sweep."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from .. import Binary, CompileError, ConfigError, Job, Options, Outcome, Target
from .._base.places import Places
from .._model.job import AnyOptions
from . import _report
from ._recipe import Recipe
from ._resume import EarlierFailures, Records, key_of, left_out_of
from ._row import Row
from ._scratch import Scratch
from ._space import Space

_MAX_REFUSED = 64  # rows of refused configurations that may wait for their turn


class AnyPool(Protocol):
    """What a sweep needs of a pool, which may be of the user's own making."""

    def compile(self, source_or_job: str, *, arch: str | int | None, options: AnyOptions) -> Binary: ...

    def map(self, jobs: Iterable[Job], *, ordered: bool) -> Generator[Outcome, None, None]: ...


class AnyFingerprints(Protocol):
    """What our own pools know of a job. With another pool, no failure is known to stand."""

    def of(self, job: Job) -> str | None: ...

    def after(self, job: Job, error: CompileError) -> str | None: ...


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
        dynamic_shared: Bytes of dynamic shared memory for occupancy, such as "TILE * TILE * 4". It and `block`
            may also name the source's `__constant__` variables.
        kernel: Whose resources to report. By default the first name expression's, else the kernel that the
            parameters change most.
        out: A folder for the binaries, each failure's log, and a bundle of each crash, time-out and memory error.
        report: A .csv, .jsonl or .html file, which is valid however the sweep ends. But a file that holds something
            other than a report is replaced only by a sweep that runs to its end.
        resume: Whether to repeat the failures in an existing `report` rather than compile them again. A failure
            is compiled again if its source, headers, flags, limits or NVRTC have changed, or if `out` lacks its files.
        keep: A condition such as "registers <= 64". Only rows that meet it are yielded and reported.
        on_rejected: Is called with each of the other rows.
    """
    job = job if isinstance(job, Job) else Job(job)
    if resume and report is None:
        raise ConfigError("resuming needs the report to resume from")
    places = Places()
    places.reads("a source", job.name)
    places.reads("the file of configurations", space._file)
    if report is not None:
        _report.format_of(Path(report))
        places.writes("the report", report, left_out_of(Path(report)))
    targets = _architectures(pool, job, [archs] if isinstance(archs, (str, int)) else archs)
    folder = None if out is None else Path(out)
    job = replace(job, arch=targets[0])
    if report is not None and Path(report).exists():  # a header is kept even if no job gets as far as reading it
        places.reads("a header", *_headers_named(pool, job))
    recipe = Recipe(
        job,
        space,
        keep=keep,
        options=options,
        block=block,
        dynamic_shared=dynamic_shared,
        kernel=kernel,
        out=folder,
        places=places,
    )
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
    run = _Sweep(pool, recipe, space, targets, on_rejected or (lambda _: None))
    return run.rows() if report is None else run.reported(Path(report), Path(job.name).name, resume)


class _Sweep:
    def __init__(
        self, pool: AnyPool, recipe: Recipe, space: Space, archs: list[str], on_rejected: Callable[[Row], object]
    ) -> None:
        self._pool, self._recipe, self._space, self._archs = pool, recipe, space, archs
        self._on_rejected = on_rejected
        self._records: Records | None = None
        self._fingerprints: AnyFingerprints | None = None
        self._carried: Scratch | None = None
        self._accepted_archs: set[str] = set()  # those for which a job has ended, and not for a mistake in the sweep

    def rows(self) -> Generator[Row, None, None]:
        with closing(self._compiled()) as rows:
            yield from self._kept(rows)

    def reported(self, report: Path, title: str, resume: bool) -> Generator[Row, None, None]:
        self._fingerprints = getattr(self._pool, "_fingerprints", lambda: None)()
        earlier = EarlierFailures(report, self._space.names) if resume and report.exists() else None
        with Records(report, title, self._space.names) as records:
            self._records = records
            if earlier:
                yield from self._kept(self._carried_over(earlier))
            try:
                yield from self.rows()
            except (KeyboardInterrupt, GeneratorExit):
                if self._accepted_archs:  # or else there is no row to show for it
                    records.publish_early()
                raise
            records.publish()

    def _kept(self, rows: Iterable[Row]) -> Iterator[Row]:
        for row in rows:
            is_kept = self._recipe.keeps(row)
            if self._records:
                self._records.write(row, is_kept=is_kept)
                if self._is_accepted(row):
                    self._records.publish_early()
            if is_kept:
                yield row
            else:
                self._on_rejected(row)

    def _is_accepted(self, row: Row) -> bool:
        """Whether the rows up to this row show that no architecture, flag or name of the sweep was mistyped."""
        has_found_names = bool(row.kernel) or not self._recipe.names_parts_of_binaries
        return has_found_names and len(self._accepted_archs) == len(self._archs)

    def _points(self) -> Iterator[tuple[dict[str, str], str]]:
        return ((config, arch) for config in self._space for arch in self._archs)

    def _compiled(self) -> Generator[Row, None, None]:
        points = (point for point in self._points() if not self._carried or self._carried.get(key_of(*point)) is None)
        before: dict[str, str | None] = {}  # the fingerprints of the jobs that are under way
        refused: deque[Row] = deque()
        exhausted = False

        def jobs() -> Iterator[Job]:
            nonlocal exhausted
            for config, arch in points:
                try:
                    job = self._recipe.job(config, arch)
                    before[key_of(config, arch)] = self._fingerprint(job)
                    yield job
                except ConfigError as error:
                    refused.append(Row(params=config, arch=arch, status="error", message=str(error)))
                    if len(refused) >= _MAX_REFUSED:
                        return
            exhausted = True

        while not exhausted:
            with closing(self._pool.map(jobs(), ordered=False)) as outcomes:
                for outcome in self._recipe.kernel.settled(outcomes):
                    self._accept(outcome)
                    fingerprint = before.pop(key_of(outcome.job.tag, outcome.job.arch), None)
                    yield replace(self._recipe.row(outcome), fingerprint=self._confirmed(fingerprint, outcome))
                    while refused:
                        yield refused.popleft()
            while refused:
                yield refused.popleft()

    def _accept(self, outcome: Outcome) -> None:
        """Raises if NVRTC lacks the job's architecture, or refuses a flag that every configuration has."""
        if (arch := str(outcome.job.arch)) not in self._accepted_archs and isinstance(outcome.error, ConfigError):
            try:
                self._pool.compile("", arch=arch, options=self._recipe.common_options(arch))
            except CompileError as error:
                if isinstance(error, ConfigError):
                    raise
        self._accepted_archs.add(arch)

    def _fingerprint(self, job: Job) -> str | None:
        return self._fingerprints.of(job) if self._fingerprints else None

    def _confirmed(self, fingerprint: str | None, outcome: Outcome) -> str | None:
        """A header may have been edited while the job waited."""
        if not (self._fingerprints and isinstance(outcome.error, CompileError)):
            return fingerprint
        return fingerprint if fingerprint == self._fingerprints.after(outcome.job, outcome.error) else None

    def _carried_over(self, earlier: EarlierFailures) -> Iterator[Row]:
        self._carried, archs = Scratch(), set()
        for config, arch in self._points():
            if (row := earlier.find(config, arch)) and self._recipe.has_files_of(row):
                try:
                    now = self._fingerprint(self._recipe.job(config, arch))
                except ConfigError:  # it is refused again, at no cost
                    continue
                if row.fingerprint in (None, now):
                    self._carried.add(key_of(config, arch))
                    archs.add(arch)
                    yield replace(row, fingerprint=now)
        self._accepted_archs |= archs  # only now, since the earlier report must stay until all its failures are copied


def _headers_named(pool: AnyPool, job: Job) -> list[str]:
    """Only our own pools can tell. A job that they refuse is refused again, when it is compiled."""
    try:
        return getattr(pool, "_headers_named", lambda _: [])(job)
    except ConfigError:
        return []


def _architectures(pool: AnyPool, job: Job, archs: Sequence[str | int]) -> list[str]:
    """Under NVRTC's names for them, each once."""
    if not archs:
        return [pool.compile("", arch=job.arch, options=job.options).arch]
    names = (str(Options(arch=arch).arch) for arch in archs)
    return list(dict.fromkeys(Target.native().arch if name == "native" else name for name in names))
