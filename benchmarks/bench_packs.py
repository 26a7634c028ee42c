"""Packs: what a large pack costs a program, and what recording and building save a PyTorch script."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from bench_service import RUN
from harness import ARCH, new_pool, timed
from workloads import tiny

_KERNELS = 10_000
_FIRST_HIT = f"""
import sys, time, nvrtcpool
began = time.perf_counter()
assert nvrtcpool.Pool(arch="{ARCH}", cache=sys.argv[2], packs=sys.argv[3:]).compile(sys.argv[1]).cached
print(time.perf_counter() - began)
"""
# PyTorch compiles each of these operators at run time, for each type.
_TORCH_SCRIPT = """
import torch
special = "erfcx digamma i0e i1 i1e ndtri log_ndtr entr sinc bessel_j0 bessel_y1 airy_ai".split()
of_reals = [getattr(torch.special, name) for name in special] + [torch.lgamma, torch.erfinv, torch.exp2]
of_complex = [getattr(torch, name) for name in "exp log sqrt sin tanh sigmoid rsqrt prod".split()]
x = torch.linspace(0.1, 0.9, 64, device="cuda")
for values, operators in ((x, of_reals), (x.double(), of_reals), (torch.complex(x, x), of_complex)):
    print([operator(values).sum().item() for operator in operators])
"""


def large(figures, _):
    with tempfile.TemporaryDirectory() as folder:
        pack, source = f"{folder}/large.pack", tiny(_KERNELS // 2)
        with new_pool() as pool:
            assert not pool.pack(map(tiny, range(_KERNELS)), pack)
        with new_pool(cache=f"{folder}/warm") as pool:
            pool.compile(source)
        new_pool(cache=f"{folder}/empty").close()  # which hashes the library

        def first_hit(*arguments):
            return 1000 * float(subprocess.check_output([sys.executable, "-c", _FIRST_HIT, source, *arguments]))

        rounds = [(first_hit(f"{folder}/empty", pack), first_hit(f"{folder}/warm")) for _ in range(15)]
        packed, cached = map(median, zip(*rounds, strict=True))
        detail = f"{packed:.1f} ms against {cached:.1f} ms; {os.path.getsize(pack) >> 20} MiB"
    figures.add(f"a new process's first hit: a pack of {_KERNELS:,}, less the cache", packed - cached, "ms", detail)


def torch(figures, _):
    """Needs a GPU. PyTorch's own cache is empty in every run, and so is ours, unless it is what is measured."""
    with tempfile.TemporaryDirectory() as folder:

        def run(*command, cache=None):
            with tempfile.TemporaryDirectory() as empty:
                variables = {"PYTORCH_KERNEL_CACHE_PATH": empty, "NVRTCPOOL_CACHE_DIR": cache or empty}
                return timed(subprocess.check_output, command, env=os.environ | variables, cwd=folder)

        def script(*options, cache=None):
            return run(*RUN, *options, "--", sys.executable, "-c", _TORCH_SCRIPT, cache=cache)

        run(*RUN, sys.executable, "-c", "import torch")  # builds the stand-in, and fills the page cache
        recorded, output = script("--record", "app.pack", "--log", "jobs.log", cache=(warm := f"{folder}/cache"))
        times = [json.loads(line)["seconds"] for line in Path(folder, "jobs.log").read_text().splitlines()]
        built, _ = run(sys.executable, "-m", "nvrtcpool", "pack", "app.pack", "-o", "built.pack")
        rounds = [(script("--pack", "built.pack"), script(cache=warm)) for _ in range(5)]
    assert {printed for runs in rounds for _, printed in runs} == {output}
    packed, cached = (median(seconds for seconds, _ in runs) for runs in zip(*rounds, strict=True))
    figures.add("a PyTorch script, recorded from cold", recorded, "s", f"{len(times)} compiles")
    detail = f"{built:.1f} s against {sum(times):.1f} s; the longest kernel took {max(times):.1f} s"
    figures.add("building its pack, over its compile time", built / sum(times), "times", detail)
    detail = f"{packed:.2f} s against {cached:.2f} s"
    figures.add("a first run from the pack, over a run from a warm cache", packed / cached, "times", detail)
