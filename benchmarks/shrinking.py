"""Times `nvrtcpool shrink` on each known crash, buried among 60 kernels behind a CUB include."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nvrtcpool

CASES = Path(__file__).parent.parent / "tests/cases"
OTHER = """
__global__ void sum{0}(const float *in, float *out) {{
  using Reduce = cub::BlockReduce<float, 128>;
  __shared__ typename Reduce::TempStorage storage;
  float total = Reduce(storage).Sum(in[threadIdx.x] * {0});
  if (threadIdx.x == 0) out[blockIdx.x] = total;
}}
"""


def crashes():
    yield from ((name, (CASES / name).read_text()) for name in ("crash_inline_ptx.cu", "assembler_allocation.cu"))
    yield "crash_valid_kernel.py", subprocess.check_output([sys.executable, CASES / "crash_valid_kernel.py"], text=True)


def main():
    others = [OTHER.format(n) for n in range(60)]
    for name, crash in crashes():
        source = "".join(["#include <cub/block/block_reduce.cuh>\n", *others[:37], crash, *others[37:]])
        with tempfile.TemporaryDirectory() as folder:
            with nvrtcpool.Pool(
                1, arch="sm_80" if name.endswith(".py") else "sm_90", cache=False, memory_limit="1GiB"
            ) as pool:
                pool.submit(source).exception().save(f"{folder}/crash.zip")
            began = time.monotonic()
            command = [sys.executable, "-m", "nvrtcpool", "shrink", "crash.zip", "--out=out", "--memory-limit=1GiB"]
            subprocess.run(command, cwd=folder, check=True)
            lines = len(Path(folder, "out/kernel.cu").read_text().splitlines())
            print(
                f"{name}: {len(source.splitlines())} lines to {lines} in {time.monotonic() - began:.0f} s", flush=True
            )


if __name__ == "__main__":
    main()
