"""Sweeps from cold. Each contestant runs in a new interpreter, and its time includes starting its processes."""

import os
import pickle
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from statistics import median

import nvrtcpool
import workloads
from direct import Direct, locate
from harness import new_pool, timed
from nvrtcpool._base.machine import usable_cpus


def cub(figures, _):
    cores = usable_cpus()
    for count in (cores, 4 * cores, 16 * cores):
        title = f"CUB, {count} jobs on {cores} cores"
        contest(figures, title, workloads.cub_sweep(count), "ProcessPoolExecutor", "map", rounds=1 + 2 * (count < 100))
    for ours in ("one at a time", "one at a time, one worker"):
        contest(figures, f"CUB, 8 jobs {ours}", workloads.cub_sweep(8), "in process", ours)


def cutlass(figures, _):
    """`make bench` sets these variables."""
    headers, library, cores = os.environ["CUTLASS_INCLUDE"], os.environ.get("CUTLASS_NVRTC"), usable_cpus()
    title, jobs = f"CUTLASS GEMM, {4 * cores} jobs on {cores} cores", workloads.cutlass_sweep(4 * cores, headers)
    contest(figures, title, jobs, "ProcessPoolExecutor", "map", library=library)
    jobs = workloads.cutlass_sweep(8, headers)
    contest(figures, "CUTLASS GEMM, 8 jobs on one worker", jobs, "in process", "map, one worker", library=library)


def worst_cases(figures, _):
    """Work on which a checkpoint has little or nothing to gain."""
    cores, source = usable_cpus(), workloads.HEADER_HEAVY["libcu++"]
    sweep = partial(workloads.cub_sweep, source=source)
    in_header = [job | {"source": '#include "all.h"\n', "headers": {"all.h": source}} for job in sweep(2 * cores)]
    hidden = [job | {"headers": {"all.h": f"#if 1\n{source}#endif\n"}} for job in in_header]
    registers = [job | {"flags": [*job["flags"], f"-maxrregcount={32 + n % 4 * 8}"]} for n, job in enumerate(sweep(16))]
    cheap = [{"source": f'#include "a.h"\n{workloads.tiny(n)}', "headers": {"a.h": ""}} for n in range(20 * cores)]
    for title, jobs, how in (
        ("one job", sweep(1), "map"),
        ("two jobs at once", sweep(2), "map"),
        ("two jobs one at a time", sweep(2), "one at a time"),
        ("two jobs one at a time, one worker", sweep(2), "one at a time, one worker"),
        ("a header uses the swept macro", in_header, "map"),
        ("a header uses it inside a conditional", hidden, "map"),
        ("four values of maxrregcount, 16 jobs", registers, "map"),
        ("every job fails", workloads.cub_sweep(2 * cores, source + "not C++"), "map"),
        ("tiny kernels with an empty header", cheap, "map"),
    ):
        contest(figures, title, jobs, "accelerate=False", how, rounds=3)


def contest(figures, title, jobs, peer, ours, *, library=None, rounds=1):
    theirs = f"{ours}, unaccelerated" if peer == "accelerate=False" else peer
    runs = []
    for turn in range(rounds):
        run = {name: _from_cold(name, jobs, library) for name in [theirs, ours][:: -1 if turn % 2 else 1]}
        assert run[theirs][1] == run[ours][1], f"{title}: the outputs differ"
        runs.append((run[theirs][0], run[ours][0]))
    detail = "{:.2f} s against {:.2f} s".format(*map(median, zip(*runs, strict=True)))
    figures.add(f"{title} / {peer}", median(a / b for a, b in runs), "x", detail)


def _from_cold(contestant, jobs, library):
    task = pickle.dumps((contestant, jobs, locate(library)))
    return pickle.loads(subprocess.check_output([sys.executable, __file__], input=task))


_loaded = cache(Direct)


def _directly(toolkit, job):
    result = _loaded(*toolkit).compile(**job)
    return result.cubin, result.ptx


def _compile(contestant, jobs, toolkit):
    if contestant == "in process":
        return [_directly(toolkit, job) for job in jobs]
    if contestant == "ProcessPoolExecutor":
        with ProcessPoolExecutor(usable_cpus()) as processes:
            return list(processes.map(partial(_directly, toolkit), jobs))
    ours = [nvrtcpool.Job(options=job.pop("flags", ()), **job) for job in jobs]
    workers = 1 if "one worker" in contestant else None
    with new_pool(workers, nvrtc=toolkit[0], accelerate="unaccelerated" not in contestant) as pool:
        binaries = [each.binary for each in pool.map(ours)] if "map" in contestant else list(map(pool.compile, ours))
    return [(binary.cubin, binary.ptx) if binary else (None, None) for binary in binaries]


if __name__ == "__main__":
    pickle.dump(timed(_compile, *pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
