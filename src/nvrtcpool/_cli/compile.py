"""`nvrtcpool compile`."""

import argparse
import dataclasses
import json
import os
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from .. import Binary, CompileError, ConfigError, Job, Outcome
from .._cuda import fatbin
from .._cuda.symbols import first_kernel
from .._model.errors import status_of
from . import compile_arguments, shared
from .outputs import check_ending, contents_of, kind_of, rule
from .terminal import BROKEN, JOB_FAILED, complain, note, progress, say
from .variants import Variant, variants_of

_STREAM = Path("-")


@dataclasses.dataclass
class _Source:
    outputs: dict[str, Path]  # by kind
    outcomes: list[Outcome] = dataclasses.field(default_factory=list)  # of its architectures, so far


def compile(words: Sequence[str]) -> int:
    given = compile_arguments.read(words)
    kinds = list(dict.fromkeys(given.emit)) or [kind_of(given.output)]
    variants, fields = variants_of(given, kinds), given.fields
    sources = [
        Job(sys.stdin.buffer.read(), name="stdin.cu", tag=_Source(outputs), **fields)
        if file == _STREAM
        else Job.from_file(file, tag=_Source(outputs), **fields)
        for file, outputs in _outputs(given, kinds).items()
    ]
    jobs = [dataclasses.replace(job, options=each.options) for job in sources for each in variants]
    if "fatbin" in kinds:
        fatbin.library()  # its lack is best heard of now
    if given.out:
        given.out.mkdir(parents=True, exist_ok=True)

    status, complaints = 0, set()
    rules: dict[Path, list[str]] = {}  # by the file that gets them
    with shared.open_pool(given) as pool, progress(len(jobs)) as advance:
        for outcome in pool.map(jobs, ordered=False):
            source: _Source = outcome.job.tag
            source.outcomes.append(outcome)
            if not outcome.ok:
                status = max(status, BROKEN if isinstance(outcome.error, ConfigError) else JOB_FAILED)
                message = f"{outcome.error}{_save_if_died(outcome, variants)}"
                if given.json:
                    print(json.dumps(_record(outcome, message=message)), flush=True)
                elif message not in complaints:  # a bad option is the same for every file
                    complaints.add(message)
                    complain(message)
            if len(source.outcomes) == len(variants):
                _finish(source, variants, given, rules)
            advance("ok" if outcome.ok else "failed")
    for depfile, lines in rules.items():
        depfile.write_bytes(os.fsencode("".join(sorted(lines))))
    return status


def _outputs(given: argparse.Namespace, kinds: list[str]) -> dict[Path, dict[str, Path]]:
    """For each source, where each kind goes."""
    if given.output and (given.out or len(given.files) > 1 or len(kinds) > 1):
        raise ConfigError("-o names one output: give one FILE, one --emit and no --out")
    if given.output == _STREAM and (given.json or given.depfile or given.wants_rules):
        raise ConfigError("with -o -, standard output holds the binary: name a file to have --json or --depfile")
    sources = {file.resolve(): file for file in given.files}
    outputs: dict[Path, dict[str, Path]] = {}
    writers: dict[Path, Path] = {}
    for file in sources.values():
        stem = "stdin" if file == _STREAM else file.stem
        outputs[file] = {kind: given.output or (given.out or Path()) / f"{stem}.{kind}" for kind in kinds}
        for output in outputs[file].values():
            if writers.setdefault(output, file) != file:
                raise ConfigError(f"{writers[output]} and {file} would both be written to {output}: compile them apart")
    depfiles = [path for each in outputs.values() if (path := _depfile(given, each))]
    for output in (*writers, *depfiles):
        if output != _STREAM and output.resolve() in sources:
            raise ConfigError(f"{output} is a source, and would be overwritten: choose another output")
    rule_files = {path.resolve() for path in depfiles if not path.is_char_device()}
    if both := rule_files & {path.resolve() for path in writers}:
        raise ConfigError(f"{both.pop()} would get both the binary and the rule for make: give -MF another file")
    if given.output and not given.emit:
        check_ending(given.output)
    return outputs


def _depfile(given: argparse.Namespace, outputs: dict[str, Path]) -> Path | None:
    first = next(iter(outputs.values()))
    return given.depfile or (first.with_suffix(".d") if given.wants_rules and not first.is_char_device() else None)


def _finish(source: _Source, variants: list[Variant], given: argparse.Namespace, rules: dict[Path, list[str]]) -> None:
    """Writes the source's outputs, unless a compile has failed, and adds its rule for make, if one is wanted."""
    by_options = {id(each.job.options): each for each in source.outcomes}
    source.outcomes.clear()
    outcomes = [variant.corrected(by_options[id(variant.options)]) for variant in variants]
    name, binaries = outcomes[0].job.name, [each.binary for each in outcomes if each.binary]
    outputs = source.outputs if len(binaries) == len(variants) else {}
    for log in dict.fromkeys(each.log.rstrip() for each in binaries if each.log.strip() and not given.json):
        note(log)
    if outputs and not given.json and all(map(_is_empty, binaries)):
        complain(
            f"{name} gave no kernel. A template is compiled only for the arguments that you name, "
            "as in --name-expression 'scale<float>'."
        )
    for kind, path in outputs.items():
        contents = contents_of(binaries, kind, name, variants[0].options.flags())
        if path == _STREAM:
            sys.stdout.buffer.write(contents)
            sys.stdout.flush()
        else:
            path.write_bytes(contents)
        if not (given.json or given.output):
            say(str(path))
    for outcome in (each for each in outcomes if each.ok and given.json):
        print(json.dumps(_record(outcome, outputs={kind: str(path) for kind, path in outputs.items()})), flush=True)
    if outputs and (depfile := _depfile(given, outputs)):
        rules.setdefault(depfile, []).append(rule(name, outputs.values(), binaries, given.rule_target))


def _is_empty(binary: Binary) -> bool:
    """Relocatable code may rightly have functions alone."""
    return binary.ptx is not None and not first_kernel(binary.ptx) and b".visible .func" not in binary.ptx


def _save_if_died(outcome: Outcome, variants: list[Variant]) -> str:
    """What to add to the error's message."""
    if not isinstance(outcome.error, CompileError) or status_of(outcome.error) == "error":
        return ""
    output: Path = next(iter(outcome.job.tag.outputs.values()))
    stem = Path(Path(outcome.job.name).stem) if output == _STREAM or output.is_char_device() else output.with_suffix("")
    arch = next(each.name for each in variants if each.options is outcome.job.options)
    bundle = f"{stem}{f'.{arch}' * (len(variants) > 1)}.failure.zip"
    try:
        outcome.error.save(bundle)
    except OSError as error:
        return f"\nThe job could not be saved: {error}"
    return (
        f"\nThe job is saved in {bundle}."
        "\n  For a working binary, add --fallback."
        f"\n  For a small report to send to NVIDIA: nvrtcpool shrink {shlex.quote(bundle)} --out report"
    )


def _record(outcome: Outcome, **more: object) -> dict[str, object]:
    record: dict[str, object] = {"file": outcome.job.name, "status": status_of(outcome.error), **more}
    if (binary := outcome.binary) is None:
        return record | {"log": getattr(outcome.error, "log", "")}
    return record | {
        "lowered_names": dict(binary.lowered_names),
        "resources": {kernel.symbol: dataclasses.asdict(kernel) for kernel in binary.kernels.values()},
        **{name: getattr(binary, name) for name in ("log", "arch", "seconds", "cached", "method", "fallback")},
    }
