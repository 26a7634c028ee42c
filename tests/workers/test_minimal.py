import re
from types import SimpleNamespace

import pytest

import workloads
from nvrtcpool import Job
from nvrtcpool._cuda.toolkit import find_toolkit
from nvrtcpool._workers.worker import Worker
from nvrtcpool_worker.common import flags, wire
from nvrtcpool_worker.common.files import builtins_beside
from nvrtcpool_worker.program import minimal
from support import direct_all, outputs, tiny

pytestmark = pytest.mark.release_full

STORE = 'extern "C" __global__ void k(int *o) { *o = X; }\n'
MATH = """#include <cuda_bf16.h>
struct Pair { float a, b; }; static __device__ __noinline__ float f(Pair p) { return sinf(p.a) / sqrtf(p.b); }
template <class T> __device__ T id(T x) { return [=] { return x; }(); }
extern "C" __global__ void k(nv_bfloat16 *o, half *h) { assert(o); printf("%d", 1); *o = f({*h, id(h[1])}); }
"""
TRAPS = [
    ("#ifdef cudaStreamNonBlocking\n#define X 1\n#else\n#define X 2\n#endif\n" + STORE, []),
    ("#ifdef __CUDACC_RTC_MINIMAL__\n#define X 1\n#else\n#define X 2\n#endif\n" + STORE, []),
    ("#ifdef cu\\\ndaStreamNonBlocking\n#define X 1\n#else\n#define X 2\n#endif\n" + STORE, []),
    ("#if FLAG\n#define X 1\n#else\n#define X 2\n#endif\n" + STORE, ["-DFLAG=cudaStreamNonBlocking"]),
    ("#define J(a, b) a##b\n#if J(cu, daStreamNonBlocking)\n#define X 1\n#else\n#define X 2\n#endif\n" + STORE, []),
    ("typedef int cudaError_t;", []),
    ("int MAJOR_VERSION(int);", []),
    ("struct CUuuid { char bytes[16]; };", []),
    (tiny(0), ["-Dheight=3"]),
    ('extern "C" __global__ void k(float *o, unsigned long long t) { *o = tex1Dfetch<float>(t, 0); }', []),
    ("__global__ void k() { int unused; nonsense; }", []),
    (tiny(0), ["-rdc=true"]),
]
SAFE = [
    [],
    ["-lineinfo"],
    ["--use_fast_math", "-std=c++20"],
    ["-maxrregcount=32", "-Xptxas=-O1"],
    ["--restrict"],
    ["-DUNSEEN=1"],
]


def suits(source, words):
    nvrtc = SimpleNamespace(version=(13, 0), counts_calls=False, builtins=builtins_beside(find_toolkit().library)[0])
    return minimal.suits(
        SimpleNamespace(source=source.encode(), name_expressions=(), toolkit_dirs=("/cuda",)), flags.parse(words), nvrtc
    )


@pytest.mark.release
def test_no_outcome_changes(pool):
    jobs = TRAPS + [(MATH, words) for words in SAFE] + [(workloads.generated(seed), []) for seed in (2, 3, 4, 8)]
    references = direct_all([{"source": source, "flags": words} for source, words in jobs])
    for outcome, reference in zip(pool.map(Job(s, options=w) for s, w in jobs), references, strict=True):
        assert (outcome.binary or outcome.error).log == reference.log
        assert (outputs(outcome.binary) if outcome.ok else (None, None, None)) == outputs(reference)


@pytest.mark.release
def test_it_is_used_for_ordinary_kernels(needs):
    needs(12, 4)
    assert all(suits(MATH, words) for words in SAFE)
    assert suits("__global__ void k(int count, float *height, int cuda_stream) {}", [])
    assert not suits("#include <mma.h>", []) and not suits("", ["--pre-include=a.h"])


def test_an_attempt_that_is_thrown_away_takes_nothing_from_the_time_out(make_pool, needs, monkeypatch):
    needs(12, 4)
    starts, accept = [], Worker._accept

    def record(worker, message, now):
        accept(worker, message, now)
        starts.extend([worker.seconds(now)] * isinstance(message, wire.Started))

    monkeypatch.setattr(Worker, "_accept", record)
    assert make_pool().submit("nonsense").exception() and starts == [0, 0]


def test_a_users_header_with_a_known_name_is_compiled_in_full(pool, tmp_path):
    probe = "#ifdef __CUDACC_RTC_MINIMAL__\n#define X 1\n#else\n#define X 2\n#endif\n"
    (tmp_path / "cuda_fp16.h").write_text(probe)
    expected = pool.compile(STORE, defines={"X": 2}).cubin
    for fields in ({"include_dirs": [tmp_path]}, {"headers": {"cuda_fp16.h": probe}}):
        assert pool.compile("#include <cuda_fp16.h>\n" + STORE, **fields).cubin == expected


@pytest.mark.release
def test_every_name_that_the_flag_changes_is_known(needs, thinned):
    """NVRTC itself tells, by which declarations clash and which macros are defined only without the flag."""
    needs(12, 4)
    builtins = builtins_beside(find_toolkit().library)[0]
    words = sorted(set(re.findall(r"\b[A-Za-z_]\w*", minimal._header(builtins).decode())))
    unknown = [word for word in words if word.encode() not in minimal.removed_names(builtins)]
    probe = "#ifdef {0}\n#warning {0}\n#else\nnamespace {0} {{}}\n#endif\n"
    sources = ["".join(map(probe.format, unknown[start : start + 40])) for start in range(0, len(unknown), 40)]
    logs = [
        re.findall(r"(?m)^kernel\.cu\(\d+\): \w+", result.log)
        for result in direct_all(
            [{"source": each, "flags": words} for each in thinned(sources, 4) for words in ([], ["--minimal"])]
        )
    ]
    assert logs[::2] == logs[1::2] and any(logs) and len(unknown) < len(words) - 1000
