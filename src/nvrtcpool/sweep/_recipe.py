"""How a configuration becomes a job, and its outcome a row."""

import dataclasses
import hashlib
import math
import re
from pathlib import Path
from typing import Any

from .. import Binary, CompileError, ConfigError, Job, Options, Outcome, Target
from .._base.output import write_output
from .._base.places import Places
from .._base.text import macro_text
from .._model.binary import OUTPUTS
from .._model.errors import status_of
from .._model.reads import headers_read
from ._expression import Condition, Config, macro_values
from ._kernel import KernelChoice
from ._messages import cause_of, warnings_in
from ._row import COLUMNS, Row
from ._size import Size
from ._space import Space
from ._text import PLACEHOLDER, fill

# A parameter with one of these names sets that option, besides being a macro.
_OPTION_PARAMETERS = ("maxrregcount", "minnctapersm", "maxntid")


class Recipe:
    def __init__(
        self,
        job: Job,
        space: Space,
        *,
        options: str | None,
        block: str | int | None,
        dynamic_shared: str | int,
        kernel: str | None,
        keep: str | None,
        out: Path | None,
        places: Places,
    ) -> None:
        names, constants = space.names, macro_values(job.defines)
        for text in (*job.name_expressions, options or "", kernel or ""):
            for name in PLACEHOLDER.findall(text):
                if name not in names:
                    raise ConfigError(f"{text!r} uses {{{name}}}, which is not a parameter ({', '.join(names)})")
        if clash := job.defines.keys() & names:
            raise ConfigError(f"{min(clash)} is both a parameter and a fixed macro: keep one")
        self._job, self._templates, self._out, self._places = job, space.templates, out, places
        self.kernel = KernelChoice(job, kernel)
        self._keep = Condition(keep, [*names, *COLUMNS], "the condition on results", constants) if keep else None
        self._options = ",".join(
            [options or "", *(f"{name}={{{name}}}" for name in _OPTION_PARAMETERS if name in names)]
        )
        self._block = None if block is None else Size(str(block), names, "the block size", constants)
        self._dynamic_shared = Size(str(dynamic_shared), names, "the dynamic shared memory", constants)
        # A mistake in such a name shows only in the first binary.
        sizes = filter(None, (self._block, self._dynamic_shared))
        self.names_parts_of_binaries = bool(kernel) or any(size.other_names for size in sizes)
        # What holds no parameter is the same for all, so a mistake in it stops the sweep before it starts.
        fixed = [item for item in re.split(r",(?!\s*[\d{])", self._options) if not PLACEHOLDER.search(item)]
        self._fixed_options = ",".join(fixed)
        if job.arch is not None:
            Options.parse(self._fixed_options, job.arch)

    def common_options(self, arch: str | int) -> Options:
        return _combined(self._job.options, Options.parse(self._fixed_options, arch))

    def job(self, config: Config, arch: str) -> Job:
        """Raises `ConfigError` if the configuration fills an option with a bad value."""
        options: Any = self._job.options
        if self._options:
            options = _combined(options, Options.parse(fill(self._options, config), arch))
        return dataclasses.replace(
            self._job,
            arch=arch,
            options=options,
            defines={**self._job.defines, **{name: config[name] for name in config if name not in self._templates}},
            name_expressions=[fill(expression, config) for expression in self._job.name_expressions],
            tag=config,
        )

    def row(self, outcome: Outcome) -> Row:
        job, binary, error = outcome.job, outcome.binary, outcome.error
        self._places.reads("a header", *headers_read(outcome))
        row = Row(
            params=job.tag,
            arch=str(job.arch),
            status=status_of(error),
            seconds=round(outcome.seconds, 4),
            cached=binary.cached if binary else getattr(error, "cached", False),
            warnings=warnings_in(binary.log if binary else getattr(error, "log", "")),
            binary=binary,
            **self._resources(outcome, binary) if binary else {"message": cause_of(error, job)},
        )
        return dataclasses.replace(row, file=self._save(row, outcome)) if error or self.keeps(row) else row

    def _resources(self, outcome: Outcome, binary: Binary) -> dict[str, Any]:
        if binary.cubin is None:
            return {}
        if isinstance(kernel := self.kernel.of(outcome), str):
            return {"message": kernel}
        job = outcome.job
        block = self._block.of(job.tag, binary) if self._block else (kernel.max_threads,)
        shared, *more = self._dynamic_shared.of(job.tag, binary)
        if more:
            raise ConfigError(f"the dynamic shared memory came to {(shared, *more)}: it must be one number")
        resources: dict[str, Any] = {
            "kernel": kernel.symbol,
            "registers": kernel.registers,
            "shared_bytes": kernel.shared_bytes,
            "stack_bytes": kernel.stack_bytes,
            "spill_bytes": kernel.spill_bytes,
            "code_digest": kernel.code_digest[:16],
            "block_threads": math.prod(block),
            "dynamic_shared_bytes": shared,
        }
        try:
            target = Target.of(binary.arch)
        except ConfigError:  # an architecture newer than our figures
            return resources
        if violations := target.violations(kernel, kernel.cluster_dims or 1, block, shared):
            return resources | {"blocks_per_sm": 0, "occupancy": 0.0, "message": f"cannot launch: {violations[0]}"}
        occupancy = target.occupancy(kernel, block, shared)
        return resources | {
            "blocks_per_sm": occupancy.blocks_per_sm,
            "occupancy": round(occupancy.fraction, 4),
            "limited_by": occupancy.limited_by,
        }

    def keeps(self, row: Row) -> bool:
        """A result that the condition needs and the row lacks counts against the row."""
        if self._keep is None:
            return True
        results = {name: macro_text(value) for name in COLUMNS if (value := getattr(row, name)) is not None}
        results["warnings"] = " | ".join(row.warnings)
        try:
            return bool(self._keep({**results, **row.params}))
        except KeyError:
            return False

    def has_files_of(self, failure: Row) -> bool:
        """Whether nothing is missing from `out` that compiling it again would write."""
        endings = ("log",) if failure.status == "error" else ("log", "zip")
        stem = self._file_stem(failure)
        return self._out is None or (
            bool(failure.file) and all((self._out / f"{stem}.{each}").exists() for each in endings)
        )

    def _save(self, row: Row, outcome: Outcome) -> str | None:
        if self._out is None:
            return None
        stem = self._out / self._file_stem(row)

        def place(ending: str) -> Path:
            self._places.check_free(path := stem.with_suffix(f".{ending}"), "a row's file")
            return path

        if outcome.binary is not None:
            if (kind := next((kind for kind in OUTPUTS if getattr(outcome.binary, kind)), None)) is None:
                return None
            write_output(path := place(kind), getattr(outcome.binary, kind))
            return path.name
        write_output(path := place("log"), f"{outcome.error}\n".encode(errors="replace"))
        if isinstance(outcome.error, CompileError) and row.status != "error":
            outcome.error.save(path := place("zip"))
        return path.name

    def _file_stem(self, row: Row) -> str:
        """Readable and harmless whatever the values hold. The digest keeps names apart that cleaning made equal."""
        label = "-".join(
            [Path(self._job.name).stem, row.arch, *(f"{name}_{value}" for name, value in row.params.items())]
        )
        digest = hashlib.sha256(ascii((row.arch, sorted(row.params.items()))).encode()).hexdigest()[:12]
        return f"{re.sub(r'[^A-Za-z0-9_-]+', '_', label).lstrip('-')[:120]}-{digest}"


def _combined(own: Any, swept: Options) -> Options:
    if isinstance(own, Options):
        given = {name: value for name, value in vars(swept).items() if value is not None}
        given["extra"] = (*own.extra, *swept.extra)
        return dataclasses.replace(own, **given)
    flags = own if isinstance(own, tuple) else [flag.decode() for flag in own.as_bytes("nvrtc")]
    return dataclasses.replace(swept, extra=(*flags, *swept.extra))
