"""The arguments of `nvrtcpool compile`. It reads them itself, so that it takes any flag and starts without Typer."""

import argparse
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from nvrtcpool_worker.common import flags

from . import nvcc_flags, shared
from .nvcc_flags import Word
from .nvcc_sources import Argument, OptionsFiles, from_variable
from .outputs import KINDS

SUMMARY = "Compile each FILE to DIR/STEM.cubin. A file that fails does not stop the others."

_SYNONYMS = {
    **dict.fromkeys(("--define", "--define-macro"), "-D"),
    **dict.fromkeys(("--include-dir", "--include-path"), "-I"),
    "--output-file": "-o",
    "--output-directory": "-odir",
    **dict.fromkeys(("-MF", "--dependency-output"), "--depfile"),
    **dict.fromkeys(("--generate-dependencies-with-compile", "--generate-nonsystem-dependencies-with-compile"), "-MD"),
    **{f"--{name}": f"-{name}" for name in ("cubin", "ptx", "fatbin", "ltoir", "x")},
    "--generate-code": "-gencode",
    "--gpu-code": "-code",
    "--system-include": "-isystem",
    "--dependency-target-name": "-MT",
}
# argparse takes quadratic time, so the options that can come in thousands go past it.
_NUMEROUS = ("-D", "-I", "-isystem", "--name-expression")


def read(line: Sequence[str]) -> argparse.Namespace:
    """Reads the command line, with nvcc's variables and options files.

    Besides our own options, the result has NVRTC's `flags`, the `fields` of each job, the `options_files` that were
    read, and the `words` that it was made from.
    """
    parser, arity = _parser()
    options_files, with_synonyms = OptionsFiles(), arity | {old: arity[new] for old, new in _SYNONYMS.items()}
    parts = from_variable("NVCC_PREPEND_FLAGS"), map(Argument, line), from_variable("NVCC_APPEND_FLAGS")
    items = [item for part in parts for item in nvcc_flags.split(part, with_synonyms, options_files)]
    files = [str(item) for item in items if isinstance(item, Path)]
    words = [item._replace(name=_SYNONYMS.get(item.name, item.name)) for item in items if isinstance(item, Word)]
    ours = [str(word) for word in words if word.name in arity and word.name not in _NUMEROUS]
    given = parser.parse_args([*ours, "--", *files] if files else ours)

    # Each -D goes among the flags and among the fields, until it is known which of the two it must be.
    theirs = [word for word in words if word.name not in arity or word.name == "-D"]
    given.flags = flags.parse(nvcc_flags.for_nvrtc(theirs))
    values = {name: [word.value or "" for word in words if word.name == name] for name in _NUMEROUS}
    given.defines, given.name_expressions = values["-D"], values["--name-expression"]
    given.include_dirs = [path for text in values["-I"] + values["-isystem"] for path in nvcc_flags.listed_paths(text)]
    given.fields, given.options_files, given.words = shared.job_fields(given), options_files.paths, words
    given.out = given.out or (None if given.output else given.odir)
    given.wants_ptx_too = "-fatbin" in ours and set(given.emit) == {"fatbin"}
    macros = [flag.macro for flag in given.flags if flag.macro]
    if len(set(macros)) < len(macros):
        given.fields["defines"] = {}  # they would come after every flag, and here the order counts
    else:  # as `defines`, they give the same job as in a sweep or a pack
        given.flags = [flag for flag in given.flags if flag.name != "define-macro"]
    return given


def where_written(given: argparse.Namespace, complaint: str) -> str:
    """Lines that say where the flags that NVRTC complains of were written, unless that is the command line."""
    named = set(re.findall(r"-[\w-]+", complaint))
    return "".join(f"\n{word.name} is in {word.place}" for word in given.words if word.place and word.name in named)


def _parser() -> tuple[argparse.ArgumentParser, dict[str, bool]]:
    """The parser, and whether each of its options takes a value."""
    parser = argparse.ArgumentParser(
        prog="nvrtcpool compile",
        usage="%(prog)s FILE... [options] [NVRTC's or nvcc's flags]",
        description=SUMMARY,
        epilog="Other flags go to NVRTC, as in: nvrtcpool compile k.cu -arch=sm_80 -std=c++17 -lineinfo -o k.cubin",
        allow_abbrev=False,
    )
    actions = []

    def option(names: str, help: str, group: Any = parser, **how: Any) -> None:
        actions.append(group.add_argument(*names.split(), help=help, **how))

    nvcc_option = partial(option, group=parser.add_argument_group("as in nvcc"))
    many: dict[str, Any] = {"action": "append", "default": []}
    parser.add_argument("files", metavar="FILE", nargs="+", type=Path, help="A source, or - for standard input.")
    option("--arch", "Such as sm_90, or several for a fatbin. Default: the first GPU's.", metavar="A[,A]", **many)
    option("--emit", f"One or more of {', '.join(KINDS)}.", metavar="KIND", choices=KINDS, **many)
    option("--out", "Where to write.", metavar="DIR", type=Path)
    option("-o", "Write the one output here, or with - to standard output.", metavar="FILE", dest="output", type=Path)
    option("--depfile", "Write a rule for make with the headers read. Also -MF.", metavar="FILE", type=Path)
    option("--json", "Print a line of JSON for each file.", action="store_true")
    actions += shared.add_to(parser, shared.ALL)

    for kind in ("cubin", "ptx", "fatbin", "ltoir"):
        nvcc_option(f"-{kind}", f"As --emit {kind}.", action="append_const", const=kind, dest="emit")
    nvcc_option("-gencode", "Such as arch=compute_80,code=sm_80.", metavar="SPEC", **many)
    nvcc_option("-code", "What to make for -arch=compute_NN.", metavar="A[,A]", **many)
    nvcc_option("-isystem", "Search here for headers, after the folders of -I.", metavar="DIR", **many)
    nvcc_option("-MD -MMD", "Write a rule for make beside each output.", action="store_true", dest="wants_rules")
    nvcc_option("-MT", "The target of that rule.", metavar="TARGET", dest="rule_target")
    nvcc_option("-odir", "As --out, but -o overrules it.", metavar="DIR", type=Path)
    nvcc_option("-x", "Every source is CUDA C++, whatever its ending.", choices=["cu"])
    arity = {name: action.nargs != 0 for action in actions for name in action.option_strings}
    return parser, arity | {"-h": False, "--help": False}
