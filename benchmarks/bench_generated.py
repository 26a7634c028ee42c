"""Code as generators write it, one kernel after another and from cold."""

import json
import os
import shutil
import tempfile
from pathlib import Path
from statistics import median

import workloads
from bench_service import RUN
from bench_sweeps import contest, from_cold
from direct import locate
from harness import timed

_HALF = '#include <cuda_fp16.h>\nextern "C" __global__ void k(half *a) { a[threadIdx.x] = hexp(a[0]) * a[%d]; }'


def generated(figures, _):
    sources = enumerate(workloads.HEADER_HEAVY["CUB"].replace("REDUCE_WARPS", str(n)) for n in range(1, 9))
    jobs = [{"source": f"// kernel {n}\n{source}", "name": f"k{n}.cu"} for n, source in sources]
    contest(figures, "CUB, 8 jobs with a name and a banner each", jobs, "in process", "one at a time", rounds=3)
    for flag in ("-dlto", "-G"):
        jobs = [{"source": workloads.cub_with_lambda(n), "flags": [flag]} for n in range(8)]
        contest(figures, f"CUB, 8 jobs with a lambda, {flag}", jobs, "in process", "one at a time", rounds=3)
    jobs = [{"source": workloads.after_prelude(n)} for n in range(8)]
    contest(figures, "8 kernels after a prelude of 3,000 lines", jobs, "in process", "one at a time", rounds=5)
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(locate()[1][0], folder, ignore=shutil.ignore_patterns("cccl"), dirs_exist_ok=True)
        jobs = [{"source": _HALF % n, "flags": [f"-I{folder}"]} for n in range(12)]
        for ours in ("one at a time", "one at a time, one worker"):
            contest(figures, f"12 kernels with half by -I, {ours}", jobs, "accelerate=False", ours, rounds=5)


def precompiled(figures, _):
    """A whole program that passes --pch, under `run` and by itself."""
    sources = [workloads.HEADER_HEAVY["libcu++"].replace("REDUCE_WARPS", str(n)) for n in range(1, 9)]
    for title, name, flags in (
        ("one name", "kernel.cu", []),
        ("a name each", "k{}.cu", []),
        ("one name, -G", "kernel.cu", ["-G"]),
        ("a name each, -G", "k{}.cu", ["-G"]),
    ):
        jobs = [{"source": each, "name": name.format(n), "flags": ["--pch", *flags]} for n, each in enumerate(sources)]
        _under_run(figures, f"--pch, 8 kernels, {title}", jobs, is_whole=True)


def recorded(figures, _):
    """RECORDED_JOBS names a file with a job on each line: a JSON object of the arguments of `Direct.compile`."""
    jobs = list(map(json.loads, Path(os.environ["RECORDED_JOBS"]).read_text().splitlines()))
    contest(figures, f"{len(jobs)} recorded jobs", jobs, "in process", "one at a time", rounds=3)
    _under_run(figures, f"{len(jobs)} recorded jobs, the time in NVRTC's calls", jobs, is_whole=False)


def _under_run(figures, title, jobs, *, is_whole):
    """A program that calls NVRTC for each job. Its start and its end count if the time `is_whole`."""

    def seconds(wrapper):
        with tempfile.TemporaryDirectory() as folder:
            # NVRTC makes no precompiled header that outgrows this heap, and libcu++ outgrows the default.
            variables = os.environ | {"NVRTCPOOL_CACHE_DIR": folder, "NVRTC_PCH_HEAP_SIZE": str(1 << 30)}
            whole, (compiling, _) = timed(from_cold, "in process", jobs, wrapper=wrapper, cwd=folder, env=variables)
            return whole if is_whole else compiling

    runs = [(seconds(()), seconds(RUN)) for _ in range(3)]
    detail = "{:.2f} s against {:.2f} s".format(*map(median, zip(*runs, strict=True)))
    figures.add(f"{title}, under run / the program alone", median(a / b for a, b in runs), "x", detail)
