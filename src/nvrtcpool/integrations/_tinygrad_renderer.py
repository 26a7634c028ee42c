"""tinygrad's CUDA renderer on a pool. BEAM's processes rebuild a renderer from its pickle, so it must be importable."""

import pickle
from functools import cache
from typing import Any

from tinygrad.codegen.opt import tc
from tinygrad.device import CompileError as TinygradCompileError
from tinygrad.device import Compiler
from tinygrad.renderer import cstyle
from tinygrad.runtime.support import compiler_cuda

from .. import Binary, CompileError, ConfigError, Pool

_SYSTEM_HEADERS = ("/usr/local/cuda/include", "/usr/include", "/opt/cuda/include")


class PoolCompiler(compiler_cuda.NVRTCCompiler):  # type: ignore[misc]
    def __init__(self, pool: Pool, arch: str, ptx: bool, cache_key: str) -> None:
        Compiler.__init__(self, f"compile_{cache_key}_{arch}")  # past NVRTCCompiler, which would load NVRTC here
        self.pool, self.arch, self.ptx = pool, arch, ptx
        folders = [f"{compiler_cuda.CUDA_PATH}/include"] if compiler_cuda.CUDA_PATH else _SYSTEM_HEADERS
        self.compile_options = [f"--gpu-architecture={arch}", *(f"-I{folder}" for folder in folders), "--minimal"]

    def compile(self, src: str) -> bytes:
        """BEAM's alarm raises in here, which stops the compile."""
        try:
            binary = self._compile(src)
        except (CompileError, ConfigError) as error:
            raise TinygradCompileError(str(error)) from error
        return (binary.ptx or b"") + b"\0" if self.ptx else binary.cubin or b""

    def _compile(self, src: str) -> Binary:
        try:
            return self.pool.compile(src, name="<null>", options=self.compile_options)
        except ConfigError:
            # Asking for the version beforehand would start a worker even where the cache has every kernel.
            if "--minimal" not in self.compile_options or self.pool.nvrtc.version >= (12, 4):
                raise
            self.compile_options.remove("--minimal")
            return self._compile(src)


class CUDARenderer(cstyle.CUDARenderer):  # type: ignore[misc]
    def __init__(self, pool: Pool, target: Any) -> None:
        cstyle.CStyleLanguage.__init__(self, target)  # past tinygrad's CUDARenderer, for the same reason
        wants_ptx = target.interface.startswith("MOCK") or target.device == "CUDA"
        self.compiler = PoolCompiler(pool, target.arch, wants_ptx, target.device.lower())
        self.tensor_cores = tc.get_cuda(target.arch)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (type(self), pickle.dumps(self.compiler.pool.arguments), self.target)


def _rebuild(kind: type[CUDARenderer], arguments: bytes, target: Any) -> CUDARenderer:
    return kind(_one_worker_pool(arguments), target)


@cache
def _one_worker_pool(arguments: bytes) -> Pool:
    """BEAM has a process for each core already."""
    return Pool(1, **pickle.loads(arguments))
