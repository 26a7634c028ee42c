"""The stand-ins give the commonly used names the meaning that they have under nvcc, or say that they cannot."""

import json
import re

import pytest
from standard_names import USES, by_nvcc, source_of

from nvrtcpool import CompileError, Job
from support import run_host

pytestmark = pytest.mark.release

WORKERS = 1  # of `pool`
OPTIONS = ["-std=c++20", "--diag-suppress=177,550"]  # most expressions leave some of the variables unused
HEADERS = list(dict.fromkeys(use.header for use in USES))
OF_C = [header for header in HEADERS if re.fullmatch("c(std...|limits|float|math|string|assert)", header)]
# Outside std, math is as NVRTC declares it: for floats or for doubles, and no more.
ONLY_IN_STD = r"byte|_align_t|nullptr_t|float_t|lerp|hypot\(x, x, x|isnormal|isless|isnan\(i|sqrt\([1i]\)|pow\(2"
# NVRTC's own functions are no constant expressions. It and libcu++ both declare the others.
NEED_STD = r"abs\(-\d|signbit\(-0|min\(3|std::move|tuple_size"


@pytest.fixture(scope="module")
def expected(nvcc, tmp_path_factory):
    return by_nvcc(nvcc, tmp_path_factory.mktemp("nvcc"))


@pytest.fixture
def supplied(needs):
    needs(12, 9)
    return [use for use in USES if use.since <= needs.version]


def job_of(uses, headers, after_includes=""):
    return Job(source_of(uses, headers, after_includes), options=OPTIONS, std_headers=True, tag=uses)


def unqualified(uses, left_out):
    uses = (use for use in uses if not re.search(left_out, use.expression))
    return [use._replace(expression=use.expression.replace("std::", "")) for use in uses]


def check(pool, jobs, expected):
    for outcome in pool.map(jobs):
        assert outcome.ok and outcome.binary.log == "", str(outcome.error or outcome.binary.log)
        for use in (use for use in outcome.job.tag if use.is_constant):
            assert outcome.binary.constants[f"c{use.number}"] == expected[use.number], use


def by_header(uses, headers):
    return {header: own for header in headers if (own := [use for use in uses if use.header == header])}


def test_each_header_alone_has_its_names(pool, supplied, expected):
    check(pool, [job_of(uses, [header]) for header, uses in by_header(supplied, HEADERS).items()], expected)


def test_each_c_header_has_its_names_outside_std(pool, supplied, expected):
    headers = by_header(unqualified(supplied, f"{NEED_STD}|{ONLY_IN_STD}"), OF_C)
    check(pool, [job_of(uses, [f"{header[1:]}.h"]) for header, uses in headers.items()], expected)


def test_the_names_need_no_std_after_using_namespace_std(pool, supplied, expected, thinned):
    uses, using = unqualified(supplied, NEED_STD), "using namespace std;"
    alone = by_header(uses, thinned([header for header in HEADERS if header not in OF_C], 8))
    together = job_of([use for use in uses if use.header in OF_C], OF_C, using)
    check(pool, [together, *(job_of(uses, [header], using) for header, uses in alone.items())], expected)


def test_no_header_hides_the_names_of_another_in_any_order(pool, supplied, expected, needs):
    if needs.version < (13, 5):  # libcu++'s own math wins here, and is no constant expression
        supplied = [use for use in supplied if not re.search(r"abs\(-\d\.|signbit\(-0", use.expression)]
    headers = [*by_header(supplied, HEADERS), "cuda_fp16.h", "cuda/std/cmath", "cub/block/block_reduce.cuh"]
    check(pool, [job_of(supplied, order) for order in (headers, headers[::-1])], expected)


def test_math_outside_std_is_computed_as_without_the_headers(pool, supplied):
    kernel = """__device__ int sqrt(int n) { return n / 2; }
    __global__ void k(float *x, short *n) { *x = fmax(*x, 0) + fma(*x, *x, 1) + sqrt(*n); }"""
    for start in "#include <math.h>\n#include <cmath>\n", "#include <cstdlib>\nusing namespace std;\n":
        ptx = pool.compile(start + kernel, std_headers=True).ptx
        assert b"max.f32" in ptx and b"fma.rn.f32" in ptx and b"f64" not in ptx


def test_our_own_headers_use_no_name_that_could_be_a_sources_macro(pool, supplied):
    macros = [f"#define {name} 4" for name in ("T", "U", "N", "X", "real", "None", "count", "step", "length", "text")]
    lines = *macros, *(f"#include <{header}>" for header in OF_C), "__global__ void k(float *p) { *p = std::exp(U); }"
    assert pool.compile("\n".join(lines), std_headers=True).kernels


def test_what_a_release_cannot_supply_is_said(pool, needs):
    lacking = [use for use in USES if use.since > needs.version]
    for outcome in pool.map(job_of([use], [use.header]) for use in lacking):
        release = r"CUDA {}\.{}".format(*needs.version)
        assert re.search(f"{release} (have no <cuda/std/|cannot supply that name)", str(outcome.error))


@pytest.mark.parametrize(
    ("headers", "body", "cure"),
    [
        ("complex", "using namespace std; *x = log(*x);", "write std::log"),
        ("tuple", "using namespace std; *x = tuple_size<tuple<int>>::value;", "write std::tuple_size"),
        ("cuda_fp16.h cmath", "*x = std::exp(__half(*x));", "also include <cuda/std/cmath>"),
        ("cuda_bf16.h cmath", "using namespace std; *x = sin(__nv_bfloat16(*x));", "also include <cuda/std/cmath>"),
        ("cuda_fp16.h cmath", "*x = std::abs(__half(*x));", "also include <cuda/std/cmath>"),
    ],
)
def test_a_name_that_needs_more_gets_a_hint_that_cures_it(pool, supplied, headers, body, cure):
    source = "".join(f"#include <{each}>\n" for each in headers.split()) + f"__global__ void k(float *x) {{ {body} }}"
    with pytest.raises(CompileError, match=cure):
        pool.compile(source, std_headers=True)
    word = cure.split()[-1]
    cured = (
        source.replace(word[5:], word) if "::" in word else source.replace("__global__", f"#include {word}\n__global__")
    )
    assert pool.compile(cured, std_headers=True).kernels


@pytest.mark.parametrize("libcudacxx", [[], ["cuda/std/cmath"]])
def test_on_a_gpu_each_expression_has_the_value_and_size_that_nvcc_gives_it(
    gpu, pool, supplied, expected, tmp_path, libcudacxx
):
    uses = [use for use in supplied if not use.is_constant and (libcudacxx or use.header in OF_C)]
    (tmp_path / "k.cubin").write_bytes(pool.compile(job_of(uses, [*by_header(uses, HEADERS), *libcudacxx])).cubin)
    printed = run_host(f"""
        import numpy as np
        from cuda.bindings import driver
        from cuda.core import Device, LaunchConfig, ObjectCode, launch
        (device := Device()).set_current()
        values, stream = np.zeros(({len(uses)}, 2)), device.create_stream()
        _, memory = driver.cuMemAlloc(values.nbytes)
        kernel = ObjectCode.from_cubin("{tmp_path}/k.cubin").get_kernel("k")
        launch(stream, LaunchConfig(grid=1, block=1), kernel, int(memory), np.int32(1))
        stream.sync()
        driver.cuMemcpyDtoH(values, memory, values.nbytes)
        print(values.tolist())
    """)
    for use, found in zip(uses, json.loads(printed), strict=True):
        assert found == pytest.approx(expected[use.number], rel=1e-5), use
