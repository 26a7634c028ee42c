"""Puts the code for several architectures into one fatbin, with NVIDIA's nvFatbin."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from .._base.errors import ToolUnavailable

_INSTALL = "nvidia-nvfatbin (CUDA 12: nvidia-nvfatbin-cu12) and a recent cuda-bindings"


class Code(NamedTuple):
    kind: str  # "cubin", "ptx" or "ltoir"
    arch: str
    data: bytes


def library() -> Any:
    try:
        from cuda.bindings import nvfatbin

        nvfatbin.version()
    except Exception as error:  # each release of the bindings has its own errors for a missing library
        said = str(error).partition("\n")[0]
        raise ToolUnavailable(f"a fatbin needs nvFatbin ({said}): install {_INSTALL}") from None
    return nvfatbin


def fatbin(codes: Iterable[Code], name: str, ptxas_flags: Sequence[str]) -> bytes:
    """cuobjdump shows the `name`. The driver uses the flags when it assembles the PTX."""
    nvfatbin, name = library(), name.encode("ascii", "replace").decode()
    handle = nvfatbin.create([], 0)
    try:
        for kind, arch, data in codes:
            number = arch.partition("_")[2]
            if kind == "cubin":
                nvfatbin.add_cubin(handle, data, len(data), number, name)
            elif kind == "ptx":
                nvfatbin.add_ptx(handle, data + b"\0", len(data) + 1, number, name, " ".join(ptxas_flags))
            else:
                nvfatbin.add_ltoir(handle, data, len(data), number, name, "")
        nvfatbin.get(handle, made := bytearray(nvfatbin.size(handle)))
    except nvfatbin.nvFatbinError as error:
        raise ToolUnavailable(f"nvFatbin failed ({error}). If it is older than NVRTC, upgrade {_INSTALL}") from None
    finally:
        nvfatbin.destroy(handle)
    return bytes(made)
