"""How a library that generates kernels can compile them: one pool, its own table in the cache, and its own errors."""

import functools

import nvrtcpool

SOURCE = """
#include "expression.h"
template <class T> __global__ void elementwise(T *out, const T *in, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) { T x = in[i]; out[i] = EXPRESSION; }
}
"""


class BadExpression(ValueError):
    pass


@functools.cache
def pool():
    """It starts no process before the first miss, survives a fork, and needs no closing."""
    return nvrtcpool.Pool(cache_key="example-library", options=nvrtcpool.Options(std=17, fast_math=True), timeout=30)


def elementwise(expression, element="float", arch="sm_90"):
    """The cubin for `out = expression(x)`, and its kernel's symbol."""
    name = f"elementwise<{element}>"
    headers = {"expression.h": f"#define EXPRESSION ({expression})"}
    try:
        binary = pool().compile(SOURCE, arch=arch, headers=headers, name_expressions=[name])
    except nvrtcpool.CompileError as error:  # a broken machine is no CompileError, and passes through
        raise BadExpression(f"{expression!r} does not compile:\n{error.log}") from error
    return binary.cubin, binary.lowered_names[name]


if __name__ == "__main__":
    for text in ("x * x + 1", "tanhf(x)", "x * x + 1", "x +"):
        try:
            cubin, symbol = elementwise(text)
            print(f"{text}: {symbol}, {len(cubin)} bytes")
        except BadExpression as error:
            print(error)
    print(f"{pool().stats().cache_hits} served from the cache")
