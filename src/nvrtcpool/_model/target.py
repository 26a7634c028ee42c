"""What an architecture allows, with no GPU."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal

from .._base.arch import NATIVE, normalise
from .._base.arch import number as arch_number
from .._base.errors import ConfigError
from .._base.numbers import whole_number
from .._base.records import public
from .._cuda import devices
from .._cuda import hardware as hardware
from .._cuda.cubin import Kernel
from .options import Options

Limit = Literal["threads", "blocks", "registers", "shared", "barriers"]

_STATIC_SHARED = 48 << 10
_CLUSTER_MAX_OPTIN = 16

# The first architecture of each warp-level shape (PTX's mma.sync): m, n and k, its inputs, and their accumulators.
_TENSOR_CORES = (
    (70, (8, 8, 4), "f16", "f16 f32"),
    (75, (16, 8, 8), "f16", "f16 f32"),
    (75, (8, 8, 16), "s8", "s32"),
    (80, (16, 8, 16), "f16", "f16 f32"),
    (80, (16, 8, 8), "bf16 tf32", "f32"),
    (80, (16, 8, 16), "bf16", "f32"),
    (80, (16, 8, 4), "tf32", "f32"),
    (80, (16, 8, 16), "s8", "s32"),
    (80, (16, 8, 32), "s8", "s32"),
    (80, (8, 8, 4), "f64", "f64"),
    (89, (16, 8, 16), "e4m3 e5m2", "f16 f32"),
    (89, (16, 8, 32), "e4m3 e5m2", "f16 f32"),
    (90, (16, 8, 4), "f64", "f64"),
    (90, (16, 8, 8), "f64", "f64"),
    (90, (16, 8, 16), "f64", "f64"),
)


@public
@dataclass(frozen=True, kw_only=True)
class TensorCore:
    """One matrix multiplication that a warp can run. The shape is (m, n, k), and the types have their names in PTX."""

    shape: tuple[int, int, int]
    input_type: str
    accumulator_type: str


@public
@dataclass(frozen=True, kw_only=True)
class Occupancy:
    """How many blocks of a kernel one multiprocessor runs at once, and which resource sets that number."""

    blocks_per_sm: int
    fraction: float  # of the multiprocessor's warps
    limited_by: Limit


@public
@dataclass(frozen=True, kw_only=True)
class Target:
    """The limits and features of one architecture, against which a kernel or a launch can be checked."""

    arch: str
    generation: str
    shared_max: int  # static bytes a block
    shared_max_optin: int  # static and dynamic bytes a block, once the kernel has opted in
    local_max: tuple[int, int, int]  # threads a block along each axis; the first is also the limit in all
    global_max: tuple[int, int, int]  # blocks along each axis of the grid
    upcast_max: int  # floats in one vector access
    buffer_max: int  # pointer arguments that fit
    sm_count: int | None
    tensor_cores: tuple[TensorCore, ...]

    @classmethod
    def of(cls, arch: str | int | Options, sm_count: int | None = None, allow_tf32: bool = True) -> Target:
        """Describes an architecture.

        If `arch` is an `Options`, it gives the architecture and the default `sm_count`.
        """
        if isinstance(arch, Options):
            sm_count = arch.sm_count if sm_count is None else sm_count
            arch = arch.arch or NATIVE
        name = normalise(arch)
        if name == NATIVE:
            gpu = devices.gpu(0)
            name, sm_count = gpu.arch, gpu.sm_count if sm_count is None else sm_count
        number = arch_number(name)
        sm = hardware.MULTIPROCESSORS.get(number)
        if sm is None or not (name[-1].isdigit() or name[-1] in sm.suffixes):
            known = ", ".join(known_architectures())
            raise ConfigError(f"nvrtcpool has no figures for {name}, though NVRTC may compile for it. It knows {known}")
        return cls(
            arch=name,
            generation=sm.generation,
            shared_max=_STATIC_SHARED,
            shared_max_optin=(sm.shared_kib << 10) - _reserved_shared(number) if number >= 70 else _STATIC_SHARED,
            local_max=(1024, 1024, 64),
            global_max=(2**31 - 1, 65535, 65535),
            upcast_max=8 if number >= 100 else 4,
            buffer_max=(32764 if number >= 70 else 4096) // 8,
            sm_count=None if sm_count is None else whole_number(sm_count, "sm_count", 1),
            tensor_cores=tuple(
                TensorCore(shape=shape, input_type=inputs, accumulator_type=accumulator)
                for first, shape, all_inputs, accumulators in _TENSOR_CORES
                for inputs in all_inputs.split()
                for accumulator in accumulators.split()
                if number >= first and (allow_tf32 or inputs != "tf32")
            ),
        )

    @classmethod
    def native(cls, device: int = 0) -> Target:
        """The target of a visible GPU. CUDA is not initialised in this process."""
        gpu = devices.gpu(device)
        return cls.of(gpu.arch, gpu.sm_count)

    def occupancy(self, kernel: Kernel, threads: int | Sequence[int], dynamic_shared: int = 0) -> Occupancy:
        """Computes how many blocks of this size fit on a multiprocessor, as CUDA's occupancy calculator does.

        It assumes that the kernel has opted in to the shared memory that it needs.
        """
        number = arch_number(self.arch)
        sm = hardware.MULTIPROCESSORS[number]
        threads = math.prod(whole_number(size, "threads", 1) for size in _axes(threads, "threads"))
        warps = hardware.round_up(threads, hardware.WARP) // hardware.WARP
        limits: dict[Limit, int] = {
            "threads": sm.threads // hardware.WARP // warps if threads <= hardware.MAX_BLOCK_THREADS else 0,
            "blocks": sm.blocks,
        }

        files = 2 if number == 60 else hardware.REGISTER_FILES
        warps_a_file = hardware.REGISTERS_PER_SM // files // hardware.registers_per_warp(kernel.registers)
        fits = threads <= hardware.threads_that_fit(number, kernel.registers)
        limits["registers"] = warps_a_file * files // warps if fits else 0

        wanted = kernel.shared_bytes + whole_number(dynamic_shared, "dynamic_shared", 0)
        if allocated := hardware.round_up(wanted + _reserved_shared(number), 128 if number >= 80 else 256):
            limits["shared"] = (sm.shared_kib << 10) // allocated if wanted <= self.shared_max_optin else 0
        if number >= 90 and kernel.barriers:
            limits["barriers"] = sm.blocks * (2 if number in (90, 100) else 1) // kernel.barriers

        limited_by = min(limits, key=limits.__getitem__)
        blocks = limits[limited_by]
        return Occupancy(
            blocks_per_sm=blocks, fraction=blocks * warps * hardware.WARP / sm.threads, limited_by=limited_by
        )

    def violations(
        self, kernel: Kernel, grid: int | Sequence[int], block: int | Sequence[int], dynamic_shared: int = 0
    ) -> list[str]:
        """Lists the reasons why a launch with these sizes would fail. The list is empty if it would not.

        Shared memory above `shared_max` still needs its opt-in, and so does a cluster of over 8 blocks.
        """
        found = []
        for what, sizes, limits in (("grid", grid, self.global_max), ("block", block, self.local_max)):
            for axis, size, limit in zip("xyz", _axes(sizes, what), limits, strict=False):
                if not 1 <= size <= limit:
                    found.append(f"the {what}'s {axis} is {size}, outside 1 to {limit}")
        cluster = kernel.cluster_dims or (1, 1, 1)
        for axis, size, step in zip("xyz", (*_axes(grid, "grid"), 1, 1), cluster, strict=False):
            if size % step:
                found.append(f"the grid's {axis} is {size}, which is no multiple of the cluster's {step}")
        if math.prod(cluster) > _CLUSTER_MAX_OPTIN:
            found.append(f"the cluster has {math.prod(cluster)} blocks, over the limit of {_CLUSTER_MAX_OPTIN}")
        threads = math.prod(_axes(block, "block"))
        if threads > hardware.MAX_BLOCK_THREADS:
            found.append(f"the block has {threads} threads, over the limit of {hardware.MAX_BLOCK_THREADS}")
        elif threads > (fit := hardware.threads_that_fit(arch_number(self.arch), kernel.registers)):
            found.append(f"the block has {threads} threads, but at {kernel.registers} registers each only {fit} fit")
        elif threads > kernel.max_threads:
            found.append(f"the block has {threads} threads, over the kernel's launch bounds of {kernel.max_threads}")
        shared = kernel.shared_bytes + whole_number(dynamic_shared, "dynamic_shared", 0)
        if kernel.shared_bytes > self.shared_max and self.arch[-1] != "a":
            found.append(f"{kernel.shared_bytes} bytes of static shared memory are over the limit of {self.shared_max}")
        elif shared > self.shared_max_optin:
            found.append(f"{shared} bytes of shared memory are over the limit of {self.shared_max_optin}")
        return found


def known_architectures() -> list[str]:
    return [f"sm_{number}{suffix}" for number, sm in hardware.MULTIPROCESSORS.items() for suffix in ("", *sm.suffixes)]


def _reserved_shared(number: int) -> int:
    """The bytes of shared memory that the driver takes for each block on this architecture."""
    return 1024 if number >= 80 else 0


def _axes(sizes: Any, what: str) -> tuple[int, ...]:
    """Checks the size of a grid or a block, and returns it as one to three numbers."""
    axes = tuple(sizes) if isinstance(sizes, Sequence) else (sizes,)
    if not 1 <= len(axes) <= 3 or not all(isinstance(size, Integral) for size in axes):
        raise ConfigError(f"{what} must be a whole number, or up to three of them, not {sizes!r}")
    return tuple(map(int, axes))
