"""Puts the code for several architectures into one fatbin, with NVIDIA's nvFatbin."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from nvrtcpool_worker.common import flags
from nvrtcpool_worker.common.flag_table import DEFAULT_MATH, FAST_MATH

from .._base.errors import ToolUnavailable

_INSTALL = "nvidia-nvfatbin (CUDA 12: nvidia-nvfatbin-cu12) and a recent cuda-bindings"


class Code(NamedTuple):
    """One compiled output to put in a fatbin."""

    kind: str  # "cubin", "ptx" or "ltoir"
    arch: str
    data: bytes


def library() -> Any:
    """Loads the bindings for nvFatbin. Raises ToolUnavailable if they or the library are missing."""
    try:
        from cuda.bindings import nvfatbin

        nvfatbin.version()
    except Exception as error:  # each release of the bindings has its own errors for a missing library
        said = str(error).partition("\n")[0]
        raise ToolUnavailable(f"a fatbin needs nvFatbin ({said}): install {_INSTALL}") from None
    return nvfatbin


def fatbin(codes: Iterable[Code], name: str, given: Sequence[flags.Flag]) -> bytes:
    """Makes a fatbin. cuobjdump shows the `name`. PTX and LTO IR record the flags that the driver or a linker needs."""
    for_ptxas = " ".join(flags.for_ptxas(flag for flag in given if flag.name != "ptxas:gpu-name"))
    nvfatbin, name = library(), name.encode("ascii", "replace").decode()
    handle = nvfatbin.create([], 0)
    try:
        for kind, arch, data in codes:
            number = arch.partition("_")[2]
            if kind == "cubin":
                nvfatbin.add_cubin(handle, data, len(data), number, name)
            elif kind == "ptx":
                nvfatbin.add_ptx(handle, data + b"\0", len(data) + 1, number, name, for_ptxas)
            else:
                nvfatbin.add_ltoir(handle, data, len(data), number, name, " ".join(_for_linker(given)))
        nvfatbin.get(handle, made := bytearray(nvfatbin.size(handle)))
    except nvfatbin.nvFatbinError as error:
        raise ToolUnavailable(f"nvFatbin failed ({error}). If it is older than NVRTC, upgrade {_INSTALL}") from None
    finally:
        nvfatbin.destroy(handle)
    return bytes(made)


def _for_linker(given: Sequence[flags.Flag]) -> Iterator[str]:
    """Yields the flags to record beside LTO IR, in nvcc's words and order. A linker makes the machine code by them."""
    last = {flag.name: flag.value for flag in given}
    if "maxrregcount" in last:
        yield f"-maxreg {last['maxrregcount']}"
    if "split-compile" in last:
        yield f"-split-compile {last['split-compile']}"
    if "generate-line-info" in last:
        yield "-generate-line-info"
    for name, default in (FAST_MATH if "use_fast_math" in last else DEFAULT_MATH).items():
        is_on = last.get(name, default) == "true"
        yield f"-{name.replace('-', '_')}={is_on:d}"
