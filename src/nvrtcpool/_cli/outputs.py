"""The files that the command makes of binaries."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from nvrtcpool_worker.common import flags

from .. import Binary, ConfigError
from .._cuda.fatbin import Code, fatbin

KINDS = ("cubin", "ptx", "ltoir", "sass", "fatbin")

_OTHER_KINDS = re.compile(r"o|obj|a|lib|so|dll|exe|optixir|tileir|bc|ll|s|ii?|d|cuh?|[ch](pp|xx)?|cc")


def kind_of(output: Path | None) -> str:
    """An ending that names no kind, such as .bin, gets a cubin."""
    return ending if output and (ending := output.suffix[1:].lower()) in KINDS else "cubin"


def check_ending(output: Path) -> None:
    if _OTHER_KINDS.fullmatch(output.suffix[1:].lower()):
        raise ConfigError(
            f"the ending of {output} names a kind of file that compile does not make: "
            f"choose one of .{', .'.join(KINDS)}, or keep the name and give --emit"
        )


def contents_of(binaries: Sequence[Binary], kind: str, name: str, words: Iterable[str]) -> bytes:
    """Only a fatbin takes several binaries. It also records the source's name, and some of the flags."""
    if kind == "fatbin":
        return fatbin(map(_code_in, binaries), os.path.basename(name), flags.parse(words))
    (binary,) = binaries
    if kind == "sass":
        return binary.disassemble().encode()
    contents: bytes | None = getattr(binary, kind)
    if contents is None:
        made = " or ".join(f"--emit {each}" for each in ("cubin", "ptx", "ltoir") if getattr(binary, each))
        raise ConfigError(f"{binary.arch} with these options gives no {kind}" + (f": use {made}" if made else ""))
    return contents


def rule(name: str, outputs: Iterable[Path], binaries: Sequence[Binary], target: str | None) -> str:
    """As a C compiler's -MMD -MP: without the toolkit's headers, and with an empty rule for each of the user's.

    A `target` takes the place of the outputs, and is not escaped.
    """
    if any(each._headers is None for each in binaries):
        raise ConfigError(f"it is not known which headers {name} read, so there can be no --depfile")

    def escaped(path: object) -> str:
        return re.sub(r"([ #:])", r"\\\1", str(path)).replace("$", "$$")

    headers = dict.fromkeys(header for each in binaries for header in each._headers or ())
    needs = [*[name] * os.path.isabs(name), *headers]
    first = f"{target or ' '.join(map(escaped, outputs))}: {' '.join(map(escaped, needs))}\n"
    return first + "".join(f"{escaped(header)}:\n" for header in headers)


def _code_in(binary: Binary) -> Code:
    for kind in ("cubin", "ltoir", "ptx"):
        if data := getattr(binary, kind):
            return Code(kind, binary.arch, data)
    raise ConfigError(f"{binary.arch} with these options gives nothing that a fatbin can hold")
