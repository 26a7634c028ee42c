"""A result never depends on what its worker compiled before."""

import re
from concurrent.futures import wait

import pytest

from nvrtcpool import CompileError, Job
from nvrtcpool_worker.common.flag_table import LINK, TABLE, WORKER
from nvrtcpool_worker.common.flags import parse
from support import case, direct_all, outputs, run_together, tiny

# Each kernel is known to change: after -G, after --restrict, after -Ofc=mid, and in its log after -opt-info.
SENSITIVE = (
    case("changed_by_debug.cu")
    + """
extern "C" __global__ void r(float *a, float *b) { *a = *b; a[1] = *b; }
extern "C" __global__ void m(float *a, const float *b, int n) {
  float s = 0; for (int i = 0; i < n; i++) s += b[i] * b[i + threadIdx.x]; a[threadIdx.x] = s;
}
__device__ float g(float *a) { return *a / a[1]; }
extern "C" __global__ void i(float *a) { *a = g(a); }
"""
)
OF_PTXAS = [
    f"-Xptxas={flag}"
    for flag in [
        "-O1",
        "-lineinfo",
        "-v",
        "--maxrregcount=32",
        "--device-function-maxrregcount=32",
        "--maxntid=64",
        "--minnctapersm=2",
        "--override-directive-values",
        "-dlcm=cg",
        "-dscm=cs",
        "-flcm=cs",
        "-fscm=cg",
        "--allow-expensive-optimizations=false",
        "-arch=sm_90a",
        "--disable-optimizer-constants",
        "-no-bb-merge",
        "-c",
        "-pic=false",
        "--preserve-relocs",
        "-ret-end",
        "--make-errors-visible-at-exit",
        "-w",
        "-Werror",
        "-warn-double-usage",
        "-warn-lmem-usage",
        "-warn-spills",
        "--suppress-stack-size-warning",
        "-e=k",
    ]
]
OF_NVRTC = [
    "-DA=1",
    "-UA",
    "-Inowhere",
    "-include=cuda_fp16.h",
    "-std=c++20",
    "--minimal",
    "--use_fast_math",
    "--ftz=true",
    "--prec-div=false",
    "--prec-sqrt=false",
    "--fmad=false",
    "--extra-device-vectorization",
    "-maxrregcount=32",
    "-rdc=true",
    "-dc",
    "-dw",
    "-ewp",
    "-dlto",
    "--dopt=on",
    "-lineinfo",
    "--no-source-include",
    "-jtd=10",
    "--device-stack-protector=true",
    "--frandom-seed=1",
    "-default-device",
    "-w",
    "-Ofc=0",
    "--device-int128",
    "--builtin-move-forward=false",
    "--builtin-initializer-list=false",
    "-Werror=all-warnings",
    "-Ofc=min",
    "--diag-error=177",
    "--diag-warn=177",
    "--diag-suppress=177",
    "--brief-diagnostics=true",
    "--no-cache",
]
OF_LINKER = ["-lto", "-ftz=1", "-prec-div=0", "-prec-sqrt=0", "-fma=0", "-maxrregcount=32", "-lineinfo"]
NEW_TO_LINKER = {"-Ofc=mid", "-Ofc=max", "-O0", "-Xptxas=--maxntid=64", "-Xptxas=--minnctapersm=2"}
NEW_TO_LINKER |= {"-Xptxas=--override-directive-values", "-Xptxas=--make-errors-visible-at-exit"}
LEAKING = [["-G"], [" -G"], ["-G", "--dopt=on"], ["-restrict"], ["-Xptxas", "-g"], ["-Xptxas=-O0", "-Xptxas=-g"]]
LEAKING += [["-Ofc=max"], ["-Ofc", "mid"], ["--optimization-info=inline"]]


def assert_as_in_fresh_processes(pool, sequence, source=SENSITIVE):
    results = run_together(pool, [Job(source, options=flags) for flags in sequence])
    references = direct_all([{"source": source, "flags": flags} for flags in sequence])
    for flags, result, expected in zip(sequence, results, references, strict=True):
        if isinstance(result, Exception):
            assert expected.status and pool.nvrtc.version < (13, 3), (flags, result)  # an older release lacks the flag
        else:
            logs = (re.sub("Compile time = .*", "", each.log) for each in (result, expected))
            assert outputs(result) == outputs(expected) and len(set(logs)) == 1, flags


def test_every_flag_that_shares_a_worker_is_tried_here():
    def names(words):
        return {f"{flag.name}={flag.value}" if flag.name == "Ofast-compile" else flag.name for flag in parse(words)}

    for safety, tried in ((WORKER, OF_NVRTC), (LINK, OF_LINKER)):
        safe = {name.partition("=")[0] if "Ofast" not in name else name for name in TABLE if safety in TABLE[name].safe}
        assert names(["-arch=sm_90", *tried, *OF_PTXAS]) == safe


@pytest.mark.release
@pytest.mark.parametrize("flags", [OF_NVRTC, OF_PTXAS], ids=["nvrtc", "ptxas"])
def test_the_flags_that_share_a_worker_leave_nothing_behind(make_pool, needs, flags, thinned):
    pool = make_pool(accelerate=False)
    assert_as_in_fresh_processes(pool, [[flag] for flag in thinned(flags, 5)] + [[]])
    assert pool.stats().spawned == 1 or needs.version < (12, 8)


@pytest.mark.release
def test_other_flags_reach_no_later_job(make_pool, thinned):
    sequence = [flags for each in thinned(LEAKING, 2) for flags in (each, [], each)]
    assert_as_in_fresh_processes(make_pool(cache=False), sequence)


@pytest.mark.release
def test_the_numbers_of_calls_begin_afresh(make_pool):
    calling = "__device__ __noinline__ int f(int *o) { return *o; } __global__ void k(int *o) { *o = f(o); }"
    assert_as_in_fresh_processes(make_pool(cache=False), [[], ["-lineinfo"], ["-G"]] * 2, calling)


@pytest.mark.release
def test_a_link_leaves_nothing_behind(make_pool, needs, thinned):
    pool, refused = make_pool(cache=False), set()
    part = pool.compile(SENSITIVE, options=["-dlto"])
    expected = pool.link([part]).cubin
    for flag in (*thinned(OF_LINKER + OF_PTXAS, 5), "-Ofc=mid", "-Ofc=max", "-g", "-O0"):
        try:
            assert "k" in pool.link([part], options=[flag]).kernels, flag
        except CompileError as error:
            assert error.status
            refused.add(flag)
    assert refused <= (NEW_TO_LINKER if needs.version < (12, 9) else set())
    assert pool.link([part]).cubin == expected


def test_the_extra_workers_are_few(make_pool):
    pool = make_pool()
    for number in range(10):
        pool.compile(tiny(0), options=["-Xcudafe", f"--diag_suppress={177 + number}"])
    assert len(pool.stats().workers) == 3


def test_debug_jobs_do_not_each_start_a_process(make_pool):
    pool = make_pool()
    for number in range(6):
        pool.compile(tiny(number), options=["-G"] * (number % 2))
    assert pool.stats().spawned == 2
    pool = make_pool(2)
    wait([pool.submit(tiny(number), options=["-G"] * (number % 3 == 0)) for number in range(6, 66)])
    assert len(pool.stats().workers) <= 3 and pool.stats().spawned < 12
