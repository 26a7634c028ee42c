"""Kernels to compile. Every function is deterministic."""

import itertools
import random
from pathlib import Path

CASES = Path(__file__).parent.parent / "tests" / "cases"
CRASH = (CASES / "crash_inline_ptx.cu").read_text()
HANG = (CASES / "hang.cu").read_text()

# Each takes -DREDUCE_WARPS=1..32, and most of its time goes to its includes.
HEADER_HEAVY = {
    "CUB": (CASES / "cub_reduce.cu").read_text(),
    "libcu++": """#include <cuda/std/array>
#include <cuda/std/complex>
#include <cuda/atomic>

extern "C" __global__ void reduce(float *out, const cuda::std::complex<float> *in) {
  cuda::std::array<cuda::std::complex<float>, REDUCE_WARPS> values;
  float sum = 0;
  for (int i = 0; i < REDUCE_WARPS; i++) values[i] = in[threadIdx.x + 32 * i];
  for (auto value : values) sum += cuda::std::norm(value);
  cuda::atomic_ref<float, cuda::thread_scope_device>(*out).fetch_add(sum);
}
""",
    "cooperative groups": """#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>

extern "C" __global__ void reduce(float *out, const float *in) {
  namespace cg = cooperative_groups;
  auto warp = cg::tiled_partition<32>(cg::this_thread_block());
  float sum = cg::reduce(warp, in[threadIdx.x] * REDUCE_WARPS, cg::plus<float>());
  if (warp.thread_rank() == 0) out[threadIdx.x / 32] = sum;
}
""",
}


def cub_sweep(count, source=HEADER_HEAVY["CUB"]):
    """Each job is the keyword arguments of `Direct.compile`."""
    flags = ([f"-DREDUCE_WARPS={n % 32 + 1}", f"-DSWEEP_ROUND={n // 32}"] for n in range(count))
    return [{"source": source, "flags": each} for each in flags]


def cub_with_lambda(number):
    return f"""#include <cub/block/block_reduce.cuh>

extern "C" __global__ void reduce(float *out, const float *in) {{
  using Reduce = cub::BlockReduce<float, {32 * (number + 1)}>;
  __shared__ typename Reduce::TempStorage storage;
  float sum = Reduce(storage).Reduce(in[threadIdx.x], [](float a, float b) {{ return a + b * {number + 1}; }});
  if (threadIdx.x == 0) *out = sum;
}}
"""


CUB_WITH_OPERATOR = """#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_reduce.cuh>

extern __device__ float combine(float a, float b);

extern "C" __global__ void sort_and_reduce(float *out, const float *in) {
  using Sort = cub::BlockRadixSort<float, 128, 4>;
  using Reduce = cub::BlockReduce<float, 128>;
  __shared__ typename Sort::TempStorage for_sort;
  __shared__ typename Reduce::TempStorage for_reduce;
  float keys[4];
  for (int i = 0; i < 4; i++) keys[i] = in[4 * threadIdx.x + i];
  Sort(for_sort).Sort(keys);
  float result = Reduce(for_reduce).Reduce(keys, [](float a, float b) { return combine(a, b); });
  if (threadIdx.x == 0) *out = result;
}
"""


def operator(number):
    return f"__device__ float combine(float a, float b) {{ return a + b * {number + 1}; }}"


def after_prelude(number):
    """A kernel after 3,000 lines of small functions, which a generator has pasted in."""
    lines = (f"__device__ inline float h{n}(float x) {{ return x * {n}.f + sqrtf(x + {n}); }}\n" for n in range(3000))
    return "".join(lines) + f'extern "C" __global__ void k{number}(float *o) {{ *o = h{number}(o[1]); }}\n'


def cutlass_sweep(count, headers):
    space = itertools.product(range(count), (64, 128), (64, 128), (3, 4, 5, 6))
    macros = ([f"-DSWEEP_ROUND={r}", f"-DP_M={m}", f"-DP_N={n}", f"-DP_STAGES={stages}"] for r, m, n, stages in space)
    source = (CASES / "cutlass_gemm.cu").read_text()
    jobs = ({"source": source, "arch": "sm_80", "flags": ["-default-device", f"-I{headers}", *each]} for each in macros)
    return list(itertools.islice(jobs, count))


def tiny(number):
    return f'extern "C" __global__ void k{number}(float *x) {{ x[threadIdx.x] += {number}; }}\n'


def generated(seed):
    """An unrolled tile of multiply-adds, as a tensor compiler renders one."""
    choose = random.Random(seed).choice
    rows, columns, depth = choose((1, 2, 4, 8)), choose((1, 2, 4, 8)), choose((2, 4, 8))
    half, shared = choose((False, True)), choose((False, True))
    element, cells = "half" if half else "float", list(itertools.product(range(rows), range(columns)))
    lines = ["#include <cuda_fp16.h>"] * half
    lines += [
        f'extern "C" __global__ void __launch_bounds__(128) k{seed}(float *c, {element} *a, {element} *b, int n) {{',
        "  int t = threadIdx.x, g = blockIdx.x * 128 + t;",
        *(f"  float c{i}_{j} = 0;" for i, j in cells),
        f"  for (int k = 0; k < n; k += {depth}) {{",
    ]
    for step in range(depth):
        lines += [f"    float a{i}_{step} = a[(g * {rows} + {i}) * n + k + {step}];" for i in range(rows)]
        lines += [f"    float b{j}_{step} = b[(k + {step}) * {columns} + {j}];" for j in range(columns)]
        lines += [f"    c{i}_{j} += a{i}_{step} * b{j}_{step};" for i, j in cells]
    lines.append("  }")
    if shared:
        lines.append("  __shared__ float s[128]; s[t] = c0_0; __syncthreads(); c0_0 = expf(c0_0 - s[127 - t]);")
    lines += [f"  c[g * {len(cells)} + {index}] = c{i}_{j};" for index, (i, j) in enumerate(cells)]
    return "\n".join([*lines, "}\n"])


def corpus(folder):
    if folder is None:
        return [generated(seed) for seed in range(60)]
    sources = [path.read_text() for path in sorted(Path(folder).glob("*.cu"))]
    if not sources:
        raise SystemExit(f"{folder} holds no .cu files")
    return sources


def distinct(sources, count, start=0):
    """`sources` repeated, each copy with a comment of its own. It comes first, so that no copy shares a prelude."""
    return [f"// {n}\n{source}" for n, source in zip(range(start, start + count), itertools.cycle(sources))]
