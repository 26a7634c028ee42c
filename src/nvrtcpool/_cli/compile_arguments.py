"""The arguments of `nvrtcpool compile`: its own options, mixed with any flags of NVRTC and nvcc."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path

from nvrtcpool_worker.common import flags

from . import nvcc_flags, shared
from .nvcc_flags import Word
from .nvcc_sources import Argument, OptionsFiles, from_variable
from .outputs import KINDS
from .parser import Parser

# Other spellings of our own options.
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
# These options can come in thousands. They are not given to argparse, whose time grows with the square of their number.
_NUMEROUS = ("-D", "-I", "-isystem", "--name-expression")


def read(parser: Parser, line: Sequence[str]) -> argparse.Namespace:
    """Reads the command line, with nvcc's variables and options files.

    Besides our own options, the result has NVRTC's `flags`, the `fields` of each job, the `options_files` that were
    read, and the `words` that it was made from.
    """
    _add_arguments(parser)
    arity = parser.takes_value
    options_files, with_synonyms = OptionsFiles(), arity | {old: arity[new] for old, new in _SYNONYMS.items()}
    parts = from_variable("NVCC_PREPEND_FLAGS"), map(Argument, line), from_variable("NVCC_APPEND_FLAGS")
    items = [item for part in parts for item in nvcc_flags.split(part, with_synonyms, options_files)]
    files = [str(item) for item in items if isinstance(item, Path)]
    words = [item._replace(name=_SYNONYMS.get(item.name, item.name)) for item in items if isinstance(item, Word)]
    own_words = [str(word) for word in words if word.name in arity and word.name not in _NUMEROUS]
    given = parser.read([*own_words, "--", *files])

    # Each -D goes among the flags and among the fields, until it is known which of the two it must be.
    nvrtc_words = [word for word in words if word.name not in arity or word.name == "-D"]
    given.flags = flags.parse(nvcc_flags.for_nvrtc(nvrtc_words))
    values = {name: [word.value or "" for word in words if word.name == name] for name in _NUMEROUS}
    given.defines, given.name_expressions = values["-D"], values["--name-expression"]
    given.include_dirs = [path for text in values["-I"] + values["-isystem"] for path in nvcc_flags.listed_paths(text)]
    given.fields, given.options_files, given.words = shared.job_fields(given), options_files.paths, words
    given.out = given.out or (None if given.output else given.odir)
    given.wants_ptx_too = "-fatbin" in own_words and set(given.emit) == {"fatbin"}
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


def _add_arguments(parser: Parser) -> None:
    """Declares the options that `compile` acts on itself."""
    parser.usage = "%(prog)s FILE... [options] [NVRTC's or nvcc's flags]"
    parser.epilog = "Other flags go to NVRTC, as in: nvrtcpool compile k.cu -arch=sm_80 -std=c++17 -lineinfo -o k.cubin"
    parser.operand("files", "FILE", "A source, or - for standard input.", nargs="+")
    parser.option("--arch", "A[,A]", "Such as sm_90, or several for a fatbin. Default: the first GPU's.", repeated=True)
    parser.option("--emit", "KIND", f"One or more of {', '.join(KINDS)}.", choices=KINDS, repeated=True)
    parser.option("--out", "DIR", "Where to write.", type=Path)
    parser.option("-o", "FILE", "Write the one output here, or with - to standard output.", dest="output", type=Path)
    parser.option("--depfile", "FILE", "Write a rule for make with the headers read. Also -MF.", type=Path)
    parser.switch("--json", "Print a line of JSON for each file.")
    shared.add_options(parser, *shared.SOURCE, *shared.POOL, "log", "server", "ray")

    parser.begin_section("as in nvcc")
    for kind in ("cubin", "ptx", "fatbin", "ltoir"):
        parser.switch(f"-{kind}", f"As --emit {kind}.", action="append_const", const=kind, dest="emit")
    parser.option("-gencode", "SPEC", "Such as arch=compute_80,code=sm_80.", repeated=True)
    parser.option("-code", "A[,A]", "What to make for -arch=compute_NN.", repeated=True)
    parser.option("-isystem", "DIR", "Search here for headers, after the folders of -I.", repeated=True)
    parser.switch("-MD -MMD", "Write a rule for make beside each output.", dest="wants_rules")
    parser.option("-MT", "TARGET", "The target of that rule.", dest="rule_target")
    parser.option("-odir", "DIR", "As --out, but -o overrules it.", type=Path)
    parser.option("-x", "cu", "Every source is CUDA C++, whatever its ending.", choices=["cu"])
