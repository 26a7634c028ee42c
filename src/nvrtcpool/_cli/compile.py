"""`nvrtcpool compile`. It reads its own arguments, so that it takes NVRTC's flags and starts without Typer."""

import argparse
import dataclasses
import json
import os
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nvrtcpool_worker.common import flags

from .. import CompileError, ConfigError, Job, Options, Outcome
from .._cuda import fatbin
from .._model.errors import status_of
from . import shared
from .outputs import KINDS, contents_of, kind_of, rule
from .terminal import BROKEN, JOB_FAILED, complain, note, progress, say

SUMMARY = "Compile each FILE to DIR/STEM.cubin. A file that fails does not stop the others."
_STREAM = Path("-")


@dataclasses.dataclass
class _Source:
    outputs: dict[str, Path]  # by kind
    outcomes: list[Outcome] = dataclasses.field(default_factory=list)  # of its architectures, so far


def _parser() -> tuple[argparse.ArgumentParser, dict[str, bool]]:
    """The parser, and whether each of its options takes a value."""
    parser = argparse.ArgumentParser(
        prog="nvrtcpool compile",
        usage="%(prog)s FILE... [options] [NVRTC's own flags]",
        description=SUMMARY,
        epilog="Other flags go to NVRTC, as in: nvrtcpool compile k.cu -arch=sm_80 -std=c++17 -lineinfo -o k.cubin",
        allow_abbrev=False,
    )
    actions = []

    def option(names: str, help: str, **how: Any) -> None:
        actions.append(parser.add_argument(*names.split(), help=help, **how))

    many: dict[str, Any] = {"action": "append", "default": []}
    parser.add_argument("files", metavar="FILE", nargs="+", type=Path, help="A source, or - for standard input.")
    option("--arch", "Such as sm_90, or several for a fatbin. Default: the first GPU's.", metavar="A[,A]", **many)
    option("--emit", f"One or more of {', '.join(KINDS)}.", metavar="KIND", choices=KINDS, **many)
    option("--out", "Where to write.", metavar="DIR", type=Path)
    option("-o", "Write the one output here, or with - to standard output.", metavar="FILE", dest="output", type=Path)
    option("--depfile", "Write a rule for make with the headers read.", metavar="FILE", type=Path)
    option("--json", "Print a line of JSON for each file.", action="store_true")
    actions += shared.add_to(parser, shared.ALL)
    takes_value = {name: action.nargs != 0 for action in actions for name in action.option_strings}
    return parser, takes_value | {"-h": False, "--help": False}


def _read(words: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """Our arguments, and NVRTC's flags."""
    parser, takes_value = _parser()
    ours: list[str] = []
    files: list[str] = []
    theirs: list[str] = []
    rest = iter(words)
    for word in rest:
        if word == "--":
            files += rest
        elif word == "-" or not word.startswith("-"):
            files.append(word)
        elif takes_value.get(word):
            ours.append(word if (value := next(rest, None)) is None else f"{word}{'=' * (word[1] == '-')}{value}")
        elif word.partition("=")[0] in takes_value or re.match(r"-[DI]|-j\d", word):
            ours.append(word)
        else:
            theirs += (word, next(rest, "")) if flags.awaits_value(word) else (word,)
    return parser.parse_args([*ours, *["--"] * bool(files), *files]), theirs


def compile(words: Sequence[str]) -> int:
    given, own_flags = _read(words)
    kinds = list(dict.fromkeys(given.emit)) or [kind_of(given.output)]
    variants, fields = _options(given, own_flags, kinds), shared.job_fields(given)
    sources = [
        Job(sys.stdin.buffer.read(), name="stdin.cu", tag=_Source(outputs), **fields)
        if file == _STREAM
        else Job.from_file(file, tag=_Source(outputs), **fields)
        for file, outputs in _outputs(given, kinds).items()
    ]
    jobs = [dataclasses.replace(job, options=options) for job in sources for options in variants]
    if "fatbin" in kinds:
        fatbin.library()  # its lack is best heard of now
    if given.out:
        given.out.mkdir(parents=True, exist_ok=True)

    status, complaints, rules = 0, set(), []
    with shared.open_pool(given) as pool, progress(len(jobs)) as advance:
        for outcome in pool.map(jobs, ordered=False):
            source: _Source = outcome.job.tag
            source.outcomes.append(outcome)
            if not outcome.ok:
                status = max(status, BROKEN if isinstance(outcome.error, ConfigError) else JOB_FAILED)
                message = f"{outcome.error}{_save_if_died(outcome, is_one_of_several=len(variants) > 1)}"
                if given.json:
                    print(json.dumps(_record(outcome, message=message)), flush=True)
                elif message not in complaints:  # a bad option is the same for every file
                    complaints.add(message)
                    complain(message)
            if len(source.outcomes) == len(variants):
                rules += _finish(source, variants, given)
            advance("ok" if outcome.ok else "failed")
    if rules:
        given.depfile.write_bytes(os.fsencode("".join(sorted(rules))))
    return status


def _options(given: argparse.Namespace, own_flags: list[str], kinds: list[str]) -> list[Options]:
    """For each architecture."""
    text, parsed = ",".join(given.options), flags.parse(own_flags)
    named = shared.listed([*given.arch, *flags.values(parsed, "gpu-architecture")])
    if len(archs := list(dict.fromkeys(Options(arch=each).arch for each in named))) > 1 and kinds != ["fatbin"]:
        raise ConfigError(
            f"compile takes one architecture, not {' and '.join(map(str, archs))}, unless it writes only a fatbin: "
            "give -o FILE.fatbin, or run it for each"
        )
    typed = [Options.parse(text, arch) for arch in archs or [shared.arch_in(text) or "native"]]
    extra = (*typed[0].extra, *flags.spell(flag for flag in parsed if flag.name != "gpu-architecture"))
    wants_lto = "ltoir" in kinds and not flags.values(parsed, "dlink-time-opt")
    return [dataclasses.replace(each, extra=extra, lto=True if wants_lto else each.lto) for each in typed]


def _outputs(given: argparse.Namespace, kinds: list[str]) -> dict[Path, dict[str, Path]]:
    """For each source, where each kind goes."""
    if given.output and (given.out or len(given.files) > 1 or len(kinds) > 1):
        raise ConfigError("-o names one output: give one FILE, one --emit and no --out")
    if given.output == _STREAM and (given.json or given.depfile):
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
    for output in filter(None, (*writers, given.depfile)):
        if output != _STREAM and output.resolve() in sources:
            raise ConfigError(f"{output} is a source, and would be overwritten: choose another output")
    return outputs


def _finish(source: _Source, variants: list[Options], given: argparse.Namespace) -> list[str]:
    """Writes the source's outputs, unless a compile has failed. Returns its rule for make, if one is wanted."""
    outcomes = [next(each for each in source.outcomes if each.job.options is options) for options in variants]
    source.outcomes.clear()
    name, binaries = outcomes[0].job.name, [each.binary for each in outcomes if each.binary]
    outputs = source.outputs if len(binaries) == len(variants) else {}
    for log in dict.fromkeys(each.log.rstrip() for each in binaries if each.log.strip() and not given.json):
        note(log)
    for kind, path in outputs.items():
        contents = contents_of(binaries, kind, name, variants[0].flags())
        if path == _STREAM:
            sys.stdout.buffer.write(contents)
            sys.stdout.flush()
        else:
            path.write_bytes(contents)
        if not (given.json or given.output):
            say(str(path))
    for outcome in (each for each in outcomes if each.ok and given.json):
        print(json.dumps(_record(outcome, outputs={kind: str(path) for kind, path in outputs.items()})), flush=True)
    return [rule(name, outputs.values(), binaries)] if outputs and given.depfile else []


def _save_if_died(outcome: Outcome, *, is_one_of_several: bool) -> str:
    """What to add to the error's message."""
    if not isinstance(outcome.error, CompileError) or status_of(outcome.error) == "error":
        return ""
    output: Path = next(iter(outcome.job.tag.outputs.values()))
    stem = Path(Path(outcome.job.name).stem) if output == _STREAM or output.is_char_device() else output.with_suffix("")
    assert isinstance(outcome.job.options, Options)
    bundle = f"{stem}{f'.{outcome.job.options.arch}' * is_one_of_several}.failure.zip"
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
