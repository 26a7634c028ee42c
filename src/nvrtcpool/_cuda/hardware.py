"""The figures of each architecture's multiprocessor.

The figures come from NVIDIA's `cuda/__device/arch_traits.h` and `cuda_occupancy.h`, against which the tests check them.
sm_72 and sm_101 are missing from `arch_traits.h`: sm_72 is given the figures of sm_70, and sm_101 is CUDA 12's
name for sm_110.
"""

from dataclasses import dataclass

WARP = 32
MAX_BLOCK_THREADS = 1024
REGISTERS_PER_SM = 65536
REGISTER_FILES = 4  # a block's warps are spread over them
_REGISTER_UNIT = 256  # a warp's registers are allocated in multiples of this


@dataclass(frozen=True)
class Multiprocessor:
    """The most that one multiprocessor holds at once, and the suffixes that its architecture's name may have."""

    generation: str
    shared_kib: int
    threads: int
    blocks: int
    suffixes: str = ""


MULTIPROCESSORS = {
    50: Multiprocessor("Maxwell", 64, 2048, 32),
    52: Multiprocessor("Maxwell", 96, 2048, 32),
    53: Multiprocessor("Maxwell", 64, 2048, 32),
    60: Multiprocessor("Pascal", 64, 2048, 32),
    61: Multiprocessor("Pascal", 96, 2048, 32),
    62: Multiprocessor("Pascal", 64, 2048, 32),
    70: Multiprocessor("Volta", 96, 2048, 32),
    72: Multiprocessor("Volta", 96, 2048, 32),
    75: Multiprocessor("Turing", 64, 1024, 16),
    80: Multiprocessor("Ampere", 164, 2048, 32),
    86: Multiprocessor("Ampere", 100, 1536, 16),
    87: Multiprocessor("Ampere", 164, 1536, 16),
    88: Multiprocessor("Ampere", 100, 1536, 16),
    89: Multiprocessor("Ada", 100, 1536, 24),
    90: Multiprocessor("Hopper", 228, 2048, 32, "a"),
    100: Multiprocessor("Blackwell", 228, 2048, 32, "af"),
    101: Multiprocessor("Blackwell", 228, 1536, 24, "af"),
    103: Multiprocessor("Blackwell", 228, 2048, 32, "af"),
    107: Multiprocessor("Rubin", 228, 1024, 16, "af"),
    110: Multiprocessor("Blackwell", 228, 1536, 24, "af"),
    120: Multiprocessor("Blackwell", 100, 1536, 24, "af"),
    121: Multiprocessor("Blackwell", 100, 1536, 24, "af"),
}


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def registers_per_warp(registers: int) -> int:
    """The registers that are allocated to a warp whose threads each use this many."""
    return round_up(max(registers, 1) * WARP, _REGISTER_UNIT)


def threads_that_fit(sm: int, registers: int) -> int:
    """The largest block that can be launched with this many registers a thread."""
    per_block = REGISTERS_PER_SM // 2 if sm in (53, 62) else REGISTERS_PER_SM
    warps = per_block // registers_per_warp(registers) // REGISTER_FILES * REGISTER_FILES
    return min(warps * WARP, MAX_BLOCK_THREADS)
