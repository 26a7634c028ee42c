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

from .. import Binary, CompileError, ConfigError, Job, Options, Outcome
from .._model.errors import status_of
from . import shared
from .terminal import BROKEN, JOB_FAILED, complain, note, progress, say

SUMMARY = "Compile each FILE to DIR/STEM.cubin. A file that fails does not stop the others."
_KINDS = ("cubin", "ptx", "ltoir", "sass")
_STREAM = Path("-")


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
    option("--arch", "Such as sm_90. Default: the first GPU's.", metavar="A", **many)
    option("--emit", f"One or more of {', '.join(_KINDS)}.", metavar="KIND", choices=_KINDS, **many)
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
    fields: dict[str, Any] = shared.job_fields(given) | {"options": _options(given, own_flags, kinds)}
    jobs = [
        Job(sys.stdin.buffer.read(), name="stdin.cu", tag=outputs, **fields)
        if file == _STREAM
        else Job.from_file(file, tag=outputs, **fields)
        for file, outputs in _outputs(given, kinds).items()
    ]
    if given.out:
        given.out.mkdir(parents=True, exist_ok=True)

    status, complaints, rules = 0, set(), []
    with shared.open_pool(given) as pool, progress(len(jobs)) as advance:
        for outcome in pool.map(jobs, ordered=False):
            message = ""
            if outcome.binary is not None:
                _write(outcome.job.tag, outcome.binary, quietly=given.json, named=given.output is not None)
                rules += [_rule(outcome.job, outcome.binary)] if given.depfile else []
            else:
                status = max(status, BROKEN if isinstance(outcome.error, ConfigError) else JOB_FAILED)
                message = f"{outcome.error}{_save_if_died(outcome)}"
                if message not in complaints and not given.json:  # a bad option is the same for every file
                    complaints.add(message)
                    complain(message)
            if given.json:
                print(json.dumps(_record(outcome, message)), flush=True)
            advance("ok" if outcome.ok else "failed")
    if rules:
        given.depfile.write_bytes(os.fsencode("".join(sorted(rules))))
    return status


def kind_of(output: Path | None) -> str:
    return output.suffix[1:] if output and output.suffix[1:] in _KINDS else "cubin"


def _options(given: argparse.Namespace, own_flags: list[str], kinds: list[str]) -> Options:
    text, parsed = ",".join(given.options), flags.parse(own_flags)
    named = [*given.arch, *flags.values(parsed, "gpu-architecture")]
    if len(archs := list(dict.fromkeys(Options(arch=each).arch for each in named))) > 1:
        raise ConfigError(f"compile takes one architecture, not {' and '.join(map(str, archs))}: run it for each")
    typed = Options.parse(text, archs[0] if archs else shared.arch_in(text) or "native")
    extra = (*typed.extra, *flags.spell(flag for flag in parsed if flag.name != "gpu-architecture"))
    wants_lto = "ltoir" in kinds and not flags.values(parsed, "dlink-time-opt")
    return dataclasses.replace(typed, extra=extra, lto=True if wants_lto else typed.lto)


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


def _write(outputs: dict[str, Path], binary: Binary, *, quietly: bool, named: bool) -> None:
    if binary.log.strip() and not quietly:
        note(binary.log.rstrip())
    for kind, path in outputs.items():
        contents = contents_of(binary, kind)
        if path == _STREAM:
            sys.stdout.buffer.write(contents)
            sys.stdout.flush()
        else:
            path.write_bytes(contents)
        if not (quietly or named):
            say(str(path))


def contents_of(binary: Binary, kind: str) -> bytes:
    if kind == "sass":
        return binary.disassemble().encode()
    contents: bytes | None = getattr(binary, kind)
    if contents is None:
        made = " or ".join(f"--emit {each}" for each in ("cubin", "ptx", "ltoir") if getattr(binary, each))
        raise ConfigError(f"{binary.arch} with these options gives no {kind}" + (f": use {made}" if made else ""))
    return contents


def _rule(job: Job, binary: Binary) -> str:
    """As a C compiler's -MMD -MP: without the toolkit's headers, and with an empty rule for each of the user's."""
    if (headers := binary._headers) is None:
        raise ConfigError(f"it is not known which headers {job.name} read, so there can be no --depfile")

    def escaped(path: object) -> str:
        return re.sub(r"([ #:])", r"\\\1", str(path)).replace("$", "$$")

    needs = [*[job.name] * os.path.isabs(job.name), *headers]
    rule = f"{' '.join(map(escaped, job.tag.values()))}: {' '.join(map(escaped, needs))}\n"
    return rule + "".join(f"{escaped(header)}:\n" for header in headers)


def _save_if_died(outcome: Outcome) -> str:
    """What to add to the error's message."""
    if not isinstance(outcome.error, CompileError) or status_of(outcome.error) == "error":
        return ""
    output: Path = next(iter(outcome.job.tag.values()))
    stem = Path(Path(outcome.job.name).stem) if output == _STREAM or output.is_char_device() else output.with_suffix("")
    bundle = f"{stem}.failure.zip"
    try:
        outcome.error.save(bundle)
    except OSError as error:
        return f"\nThe job could not be saved: {error}"
    return (
        f"\nThe job is saved in {bundle}."
        "\n  For a working binary, add --fallback."
        f"\n  For a small report to send to NVIDIA: nvrtcpool shrink {shlex.quote(bundle)} --out report"
    )


def _record(outcome: Outcome, message: str) -> dict[str, object]:
    record: dict[str, object] = {"file": outcome.job.name, "status": status_of(outcome.error)}
    if (binary := outcome.binary) is None:
        return record | {"message": message, "log": getattr(outcome.error, "log", "")}
    return record | {
        "outputs": {kind: str(path) for kind, path in outcome.job.tag.items()},
        "lowered_names": dict(binary.lowered_names),
        "resources": {kernel.symbol: dataclasses.asdict(kernel) for kernel in binary.kernels.values()},
        **{name: getattr(binary, name) for name in ("log", "arch", "seconds", "cached", "method", "fallback")},
    }
