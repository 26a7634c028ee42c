"""Timing, and the table of figures."""

import time
from functools import cache

import nvrtcpool
from direct import Direct, locate

ARCH = "sm_90"


@cache
def in_process():
    return Direct(*locate())


def new_pool(workers=None, **arguments):
    return nvrtcpool.Pool(workers, **{"arch": ARCH, "cache": False, **arguments})


def timed(function, *arguments, **keywords):
    began = time.perf_counter()
    value = function(*arguments, **keywords)
    return time.perf_counter() - began, value


def race(pool, source, flags=(), turn=0):
    """Seconds in process and through the pool, for the same cubin. `turn` alternates who goes first."""
    contestants = {
        "direct": lambda: in_process().compile(source, flags, ARCH),
        "pool": lambda: pool.compile(source, options=flags),
    }
    for _ in range(5):  # for a few kernels NVRTC's own output varies, so one difference proves nothing
        runs = {name: timed(contestants[name]) for name in sorted(contestants, reverse=turn % 2 == 1)}
        (direct_seconds, reference), (pool_seconds, binary) = runs["direct"], runs["pool"]
        if reference.cubin == binary.cubin:
            return direct_seconds, pool_seconds
    raise AssertionError(f"the pool keeps giving another cubin for:\n{source}")


def core_compile(source):
    """NVRTC through cuda.core, with NVRTC's own cache off as it is for everyone here."""
    from cuda.core import Program, ProgramOptions

    options = ProgramOptions(arch=ARCH, include_path=list(_include_dirs()), no_cache=True)
    return bytes(Program(source, "c++", options).compile("cubin").code)


@cache
def _include_dirs():
    return locate()[1]


class Figures:
    def __init__(self):
        self.rows = []

    def add(self, name, value, unit, detail=""):
        """The unit "x" marks how many times faster the pool is than its peer."""
        self.rows.append({"name": name, "value": value, "unit": unit, "detail": detail})
        print(f"{name:<70} {value:>9,.2f} {unit:<7} {detail}", flush=True)
