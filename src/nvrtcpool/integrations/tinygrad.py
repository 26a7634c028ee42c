"""Makes tinygrad 0.14 compile CUDA in a pool, in this process and in BEAM's."""

from functools import partial
from typing import Any

from .. import Pool
from ._seam import Seam, loaded_nvrtc

__all__ = ["install", "uninstall"]

_seam = Seam("tinygrad", "0.14")


def install(pool: Pool | None = None) -> None:
    """Covers the devices CUDA, NV and NULL:CUDA, open or not. Each BEAM process gets a one-worker pool like `pool`."""
    uninstall()
    device = _seam.module("tinygrad.device")
    select = _seam.require(device, "select_first_inited", "candidates", "err_msg", "cache", "args")
    original = _seam.require(_seam.module("tinygrad.renderer.cstyle"), "CUDARenderer", "target", "use_nvcc")
    _seam.require(_seam.module("tinygrad.runtime.support.compiler_cuda"), "NVRTCCompiler", "arch", "ptx", "cache_key")
    from ._tinygrad_renderer import CUDARenderer

    pooled = partial(CUDARenderer, _seam.pool(pool, loaded_nvrtc()))

    def select_pooled(candidates: list[Any], *rest: Any) -> Any:
        return select([pooled if each is original else each for each in candidates], *rest)

    _seam.replace(device, "select_first_inited", select_pooled)


def uninstall() -> None:
    _seam.restore()
