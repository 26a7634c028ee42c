"""How a configuration becomes a job, and its outcome a row."""

import dataclasses
import hashlib
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .. import (
    Binary,
    CompileError,
    CompileOutOfMemory,
    CompilerCrash,
    CompileTimeout,
    ConfigError,
    Job,
    Kernel,
    Options,
    Outcome,
    Target,
)
from ._expression import Config, Expression
from ._row import Row, Status

# A parameter with one of these names sets that option, besides being a macro.
_OPTION_PARAMETERS = ("maxrregcount", "minnctapersm", "maxntid")
_OUTPUTS = ("cubin", "ptx", "ltoir", "optixir", "tileir")
_PLACEHOLDER = re.compile(r"\{([A-Za-z_]\w*)\}")
_STATUSES: dict[type, Status] = {CompilerCrash: "crash", CompileTimeout: "timeout", CompileOutOfMemory: "memory"}
_DIAGNOSTIC = re.compile(r"(?:error|fatal)(?: #[\w-]+)?\s*: (.+)")


class Recipe:
    def __init__(
        self,
        job: Job,
        names: Sequence[str],
        *,
        options: str | None,
        block: str | int | None,
        dynamic_shared: str | int,
        kernel: str | None,
        out: Path | None,
    ) -> None:
        for text in (*job.name_expressions, options or "", kernel or ""):
            for name in _PLACEHOLDER.findall(text):
                if name not in names:
                    raise ConfigError(f"{text!r} uses {{{name}}}, which is not a parameter ({', '.join(names)})")
        if clash := job.defines.keys() & names:
            raise ConfigError(f"{min(clash)} is both a parameter and a fixed macro: keep one")
        self._job, self._kernel, self._out = job, kernel, out
        self._options = ",".join(
            [options or "", *(f"{name}={{{name}}}" for name in _OPTION_PARAMETERS if name in names)]
        )
        self._block = None if block is None else Expression(str(block), names, "the block size")
        self._dynamic_shared = Expression(str(dynamic_shared), names, "the dynamic shared memory")
        # What holds no parameter is the same for all, so a mistake in it stops the sweep before it starts.
        fixed = [item for item in re.split(r",(?!\s*[\d{])", self._options) if not _PLACEHOLDER.search(item)]
        self._fixed_options = ",".join(fixed)
        if job.arch is not None:
            Options.parse(self._fixed_options, job.arch)

    def common_options(self, arch: str | int) -> Options:
        return _combined(self._job.options, Options.parse(self._fixed_options, arch))

    def job(self, config: Config, arch: str) -> Job:
        """Raises `ConfigError` if the configuration fills an option with a bad value."""
        options: Any = self._job.options
        if self._options:
            options = _combined(options, Options.parse(_fill(self._options, config), arch))
        return dataclasses.replace(
            self._job,
            arch=arch,
            options=options,
            defines={**self._job.defines, **config},
            name_expressions=[_fill(expression, config) for expression in self._job.name_expressions],
            tag=config,
        )

    def row(self, outcome: Outcome) -> Row:
        config, arch, error = outcome.job.tag, str(outcome.job.arch), outcome.error
        row = Row(params=config, arch=arch, status="ok", seconds=round(outcome.seconds, 4), binary=outcome.binary)
        if outcome.binary is not None:
            return dataclasses.replace(
                row, **self._resources(outcome.job, outcome.binary), **self._keep(row, outcome.binary)
            )
        status, file = _STATUSES.get(type(error), "error"), None
        if self._out and isinstance(error, CompileError) and status != "error":
            file = f"{self._file_stem(row)}.zip"
            error.save(self._out / file)
        return dataclasses.replace(row, status=status, file=file, message=_cause(error))

    def _resources(self, job: Job, binary: Binary) -> dict[str, Any]:
        if (kernel := self._choose_kernel(job, binary)) is None:
            return {}
        block = _sizes(self._block(job.tag)) if self._block else (kernel.max_threads,)
        resources: dict[str, Any] = {
            "kernel": kernel.symbol,
            "registers": kernel.registers,
            "shared_bytes": kernel.shared_bytes,
            "stack_bytes": kernel.stack_bytes,
            "spill_bytes": kernel.spill_bytes,
            "code_digest": kernel.code_digest[:16],
            "block_threads": math.prod(block),
        }
        try:
            target = Target.of(binary.arch)
        except ConfigError:  # an architecture newer than our figures
            return resources
        (shared,) = _sizes(self._dynamic_shared(job.tag))
        if violations := target.violations(kernel, kernel.cluster_dims or 1, block, shared):
            return resources | {"blocks_per_sm": 0, "occupancy": 0.0, "message": f"cannot launch: {violations[0]}"}
        occupancy = target.occupancy(kernel, block, shared)
        return resources | {
            "blocks_per_sm": occupancy.blocks_per_sm,
            "occupancy": round(occupancy.fraction, 4),
            "limited_by": occupancy.limited_by,
        }

    def _choose_kernel(self, job: Job, binary: Binary) -> Kernel | None:
        if self._kernel and binary.cubin:
            if (name := _fill(self._kernel, job.tag)) not in binary.kernels:
                raise ConfigError(f"there is no kernel {name!r}; there are: {', '.join(binary.kernels) or 'none'}")
            return binary.kernels[name]
        named = [binary.kernels[name] for name in job.name_expressions if name in binary.kernels]
        return named[0] if named else max(binary.kernels.values(), key=lambda kernel: kernel.registers, default=None)

    def _keep(self, row: Row, binary: Binary) -> dict[str, Any]:
        kind = next((kind for kind in _OUTPUTS if getattr(binary, kind)), None)
        if self._out is None or kind is None:
            return {"cached": binary.cached}
        file = f"{self._file_stem(row)}.{kind}"
        (self._out / file).write_bytes(getattr(binary, kind))
        return {"cached": binary.cached, "file": file}

    def _file_stem(self, row: Row) -> str:
        """Readable and harmless whatever the values hold. The digest keeps names apart that cleaning made equal."""
        label = "-".join(
            [Path(self._job.name).stem, row.arch, *(f"{name}_{value}" for name, value in row.params.items())]
        )
        digest = hashlib.sha256(ascii((row.arch, sorted(row.params.items()))).encode()).hexdigest()[:12]
        return f"{re.sub(r'[^A-Za-z0-9_-]+', '_', label).lstrip('-')[:120]}-{digest}"


def _fill(text: str, config: Config) -> str:
    return _PLACEHOLDER.sub(lambda match: config[match[1]], text)


def _combined(own: Any, swept: Options) -> Options:
    if isinstance(own, Options):
        given = {name: value for name, value in vars(swept).items() if value is not None}
        given["extra"] = (*own.extra, *swept.extra)
        return dataclasses.replace(own, **given)
    flags = own if isinstance(own, tuple) else [flag.decode() for flag in own.as_bytes("nvrtc")]
    return dataclasses.replace(swept, extra=(*flags, *swept.extra))


def _sizes(value: Any) -> tuple[int, ...]:
    sizes = value if isinstance(value, tuple) else (value,)
    if not all(isinstance(size, (int, float)) and size == int(size) for size in sizes):
        raise ConfigError(f"a block size or an amount of shared memory came to {value!r}, which is not a whole number")
    return tuple(map(int, sizes))


def _cause(error: Exception | None) -> str:
    """One line that is equal for failures of one kind."""
    if isinstance(error, CompilerCrash) and error.signal:
        return f"NVRTC was killed by {error.signal.name}"
    if isinstance(error, CompileTimeout):
        return "it ran past the time-out"
    if isinstance(error, CompileOutOfMemory):
        return "it ran out of memory"
    diagnostic = _DIAGNOSTIC.search(getattr(error, "log", ""))
    return (diagnostic[1] if diagnostic else str(error).partition("\n")[0]).strip()[:400]
