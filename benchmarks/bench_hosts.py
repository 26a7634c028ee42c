"""Kernel Tuner and CuPy with and without the pool. These need a GPU."""

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import nvrtcpool
from bench_service import RUN
from bench_sweeps import contest
from harness import timed

_SPACE = {"TX": [8, 16, 32, 64], "TY": [2, 4, 8, 16], "WORK": [1, 2, 4, 8], "DEPTH": [2, 4, 16, 32, 64]}
_SIZE = 1024

_CUPY_SCRIPT = """
import cupy as cp
x = cp.linspace(0, 1, 1 << 20, dtype="f4").reshape(1024, 1024)
y = cp.exp(x - x.max(axis=1, keepdims=True))
y /= y.sum(axis=1, keepdims=True)
z = cp.where(y > y.mean(), cp.sqrt(y), cp.tanh(y) * 2).astype("f8")
print(z.std(), cp.cumsum(z, axis=0).argmax(), cp.clip(z, 0, 1).T.copy().min())
"""
_RECORD_COMPILES = """
import atexit, os, pickle, sys, nvrtcpool
from nvrtcpool.integrations import cupy as integration
jobs = []
class Recorder(nvrtcpool.Pool):
    def compile(self, source, options, **fields):
        jobs.append({"source": source, "flags": options, **fields})
        return super().compile(source, options=options, **fields)
integration.install(Recorder(cache=False))
atexit.register(lambda: open(sys.argv[1], "wb").write(pickle.dumps(jobs)))
"""


def kernel_tuner(figures, _):
    import numpy as np
    from kernel_tuner import tune_kernel

    from nvrtcpool.integrations import kernel_tuner as integration

    os.environ["CUDA_CACHE_DISABLE"] = "1"
    source = (Path(__file__).parent.parent / "examples/matmul.cu").read_text()
    a, b = np.random.default_rng(0).random((2, _SIZE, _SIZE), np.float32)
    arguments = [np.zeros_like(a), a, b, np.int32(_SIZE)]
    layout = {"block_size_names": ["TX", "TY"], "grid_div_x": ["TX", "WORK"], "grid_div_y": ["TY", "WORK"]}

    def tune(space):
        with contextlib.redirect_stdout(None):
            results, _ = tune_kernel(
                "matmul", source, (_SIZE, _SIZE), arguments, space, lang="NVCUDA", quiet=True, **layout
            )
        return {tuple(each[name] for name in space): each["time"] for each in results if "__error__" not in each}

    def pooled():
        with nvrtcpool.Pool(cache=False) as pool:
            integration.install(pool)
            try:
                return tune(_SPACE)
            finally:
                integration.uninstall()

    tune({name: values[:1] for name, values in _SPACE.items()})
    (first_seconds, ours), (plain_seconds, plain), (second_seconds, again) = (
        timed(pooled),
        timed(tune, _SPACE),
        timed(pooled),
    )
    assert ours.keys() == plain.keys() == again.keys(), ours.keys() ^ plain.keys()
    seconds = (first_seconds + second_seconds) / 2
    detail = f"{plain_seconds:.1f} s against {seconds:.1f} s; the same {len(plain)} are valid"
    figures.add("Kernel Tuner, 320 configurations / plain tune_kernel", plain_seconds / seconds, "x", detail)
    winners = [min(times, key=times.get) for times in (plain, ours)]
    figures.add(
        "the winner's time, over plain Kernel Tuner's", min(ours.values()) / min(plain.values()), "times", str(winners)
    )
    for name, other in (("plain Kernel Tuner's", plain), ("a second run's", again)):
        ratios = sorted(ours[config] / other[config] for config in ours)
        detail = f"5th to 95th percentile: {ratios[len(ratios) // 20]:.3f} to {ratios[-len(ratios) // 20]:.3f}"
        figures.add(f"a configuration's time, over {name}", median(ratios), "times", detail)


def cupy(figures, _):
    def run(prelude, our_cache, *arguments, wrapper=()):
        with tempfile.TemporaryDirectory() as theirs:
            variables = {"CUPY_CACHE_DIR": theirs, "NVRTCPOOL_CACHE_DIR": our_cache, "CUDA_CACHE_DISABLE": "1"}
            command = [*wrapper, sys.executable, "-c", prelude + _CUPY_SCRIPT, *arguments]
            return timed(subprocess.check_output, command, env=os.environ | variables)

    with tempfile.NamedTemporaryFile() as record:
        run(_RECORD_COMPILES, "", record.name)
        jobs = pickle.load(record)
    contest(figures, f"the {len(jobs)} compiles of a CuPy script", jobs, "in process", "one at a time", rounds=3)

    install, rounds = "import nvrtcpool.integrations.cupy; nvrtcpool.integrations.cupy.install()", []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as ours:
            rounds.append([run(prelude, ours) for prelude in ("", install, install)])
            rounds[-1] += [run("", ours, wrapper=RUN) for _ in range(2)]
    assert len({output for runs in rounds for _, output in runs}) == 1
    ways = (
        "by itself",
        "with the adapter",
        "with the adapter, a second time",
        "under `run`",
        "under `run`, a second time",
    )
    for index, name in enumerate(ways):
        figures.add(f"a CuPy script from cold, {name}", median(runs[index][0] for runs in rounds), "s")
