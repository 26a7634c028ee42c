"""A library that generates kernels: one pool, its own entries in the cache, its own errors, and a pack.

The folder `wheel` builds it with its usual kernels compiled ahead. Its users then need NVRTC only for other kernels.
"""

import functools
from collections.abc import Sequence
from pathlib import Path

import nvrtcpool

PACK = Path(__file__).with_name("kernels.pack")  # only the wheel has it
USUAL = ("x * x + 1", "tanhf(x)", "isnan(x) ? cuda::std::numeric_limits<T>::max() : x")
ARCHS = ("sm_80", "sm_90")

SOURCE = """
#include <cuda/std/limits>
#include "expression.h"
template <class T> __global__ void elementwise(T *out, const T *in, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) { T x = in[i]; out[i] = EXPRESSION; }
}
"""


class BadExpression(ValueError):
    pass


def new_pool(packs: Sequence[Path] = ()) -> nvrtcpool.Pool:
    """A pack serves only the jobs that it was built from, so both pools get their settings here."""
    options = nvrtcpool.Options(std="c++17", fast_math=True)
    # "compatible" lets the pack serve beside any NVRTC, and lets its code for sm_80 serve sm_86 and sm_89.
    return nvrtcpool.Pool(
        cache_key="example-library", options=options, timeout=30, packs=packs, pack_match="compatible"
    )


@functools.cache
def pool() -> nvrtcpool.Pool:
    """The library's one pool. It starts no process until a kernel must be compiled, and needs no closing."""
    return new_pool(packs=[PACK] if PACK.exists() else [])


def job_for(expression: str, element: str) -> nvrtcpool.Job:
    headers = {"expression.h": f"#define EXPRESSION ({expression})"}
    return nvrtcpool.Job(SOURCE, headers=headers, name_expressions=[f"elementwise<{element}>"], tag=expression)


def build_pack(path: str) -> None:
    jobs = [job_for(expression, element) for expression in USUAL for element in ("float", "double")]
    with new_pool() as builder:
        for failed in builder.pack(jobs, path, archs=ARCHS):
            raise BadExpression(f"{failed.job.tag!r} does not compile for {failed.job.arch}") from failed.error


def elementwise(expression: str, element: str = "float", arch: str = "sm_90") -> tuple[bytes, str]:
    """The cubin for `out = expression(x)`, and its kernel's symbol."""
    try:
        binary = pool().compile(job_for(expression, element), arch=arch)
    except nvrtcpool.CompileError as error:  # a broken machine is no CompileError, and passes through
        raise BadExpression(f"{expression!r} does not compile: {error}") from error
    assert binary.cubin is not None  # every architecture that begins with sm_ gives a cubin
    return binary.cubin, binary.lowered_names[f"elementwise<{element}>"]


if __name__ == "__main__":
    for text in ("x * x + 1", "tanhf(x)", "x * x + 1", "x +"):
        try:
            cubin, symbol = elementwise(text)
            print(f"{text}: {symbol}, {len(cubin)} bytes")
        except BadExpression as error:
            print(error)
    print(f"{pool().stats().cache_hits} served without a compile")
