"""`nvrtcpool compile`."""

import dataclasses
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from .. import Binary, ConfigError, Job, Options
from . import common
from .terminal import BROKEN, JOB_FAILED, complain, note, progress, say


class Emit(str, Enum):
    cubin = "cubin"
    ptx = "ptx"
    ltoir = "ltoir"
    sass = "sass"


def compile(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="CUDA C++ sources.")],
    arch: Annotated[str | None, typer.Option(metavar="A", help="Such as sm_90. Default: the first GPU's.")] = None,
    defines: common.Defines = None,
    include_dirs: common.IncludeDirs = None,
    options: common.OptionsText = "",
    name_expressions: common.NameExpressions = None,
    emit: Annotated[Emit, typer.Option(help="What to write.")] = Emit.cubin,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write it.")] = Path(),
    workers: common.Workers = None,
    timeout: common.Timeout = 300,
    memory_limit: common.MemoryLimit = "auto",
    cache: common.Cache = True,
    nvrtc: common.Nvrtc = None,
    ray: common.Ray = None,
) -> None:
    """Compile each FILE to DIR/STEM.cubin. A file that fails does not stop the others."""
    typed = Options.parse(options, arch or common.arch_in(options) or "native")
    if emit is Emit.ltoir:
        typed = dataclasses.replace(typed, lto=True)
    fields = {
        "options": typed,
        "defines": common.macros(defines),
        "include_dirs": include_dirs or (),
        "name_expressions": name_expressions or (),
    }
    jobs = [Job.from_file(file, tag=output, **fields) for output, file in _outputs(files, out, emit).items()]
    out.mkdir(parents=True, exist_ok=True)

    status, complaints = 0, set()
    with common.open_pool(workers, timeout, memory_limit, cache, nvrtc, ray) as pool, progress(len(jobs)) as advance:
        for outcome in pool.map(jobs, ordered=False):
            if outcome.binary is not None:
                outcome.job.tag.write_bytes(_contents(outcome.binary, emit))
                if outcome.binary.log.strip():
                    note(outcome.binary.log.rstrip())
                say(str(outcome.job.tag))
            else:
                status = max(status, BROKEN if isinstance(outcome.error, ConfigError) else JOB_FAILED)
                if str(outcome.error) not in complaints:  # a bad option is the same for every file
                    complaints.add(str(outcome.error))
                    complain(str(outcome.error))
            advance("ok" if outcome.ok else "failed")
    raise typer.Exit(status)


def _outputs(files: list[Path], out: Path, emit: Emit) -> dict[Path, Path]:
    outputs: dict[Path, Path] = {}
    sources = {file.resolve() for file in files}
    for file in files:
        output = out / f"{file.stem}.{emit.value}"
        if outputs.setdefault(output, file).resolve() != file.resolve():
            raise ConfigError(f"{outputs[output]} and {file} would both be written to {output}: compile them apart")
        if output.resolve() in sources:
            raise ConfigError(f"{output} is a source, and would be overwritten: choose another --out")
    return outputs


def _contents(binary: Binary, emit: Emit) -> bytes:
    if emit is Emit.sass:
        return binary.disassemble().encode()
    contents: bytes | None = getattr(binary, emit.value)
    if contents is None:
        made = " or ".join(f"--emit {kind}" for kind in ("cubin", "ptx", "ltoir") if getattr(binary, kind))
        raise ConfigError(f"{binary.arch} with these options gives no {emit.value}" + (f": use {made}" if made else ""))
    return contents
