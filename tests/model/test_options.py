import dataclasses
import logging
import pickle

import pytest

from marks import choose
from nvrtcpool import CompileError, ConfigError, Options, Target
from support import COSTLY, direct, outputs, tiny, wait_until

SOURCE = """
__device__ __noinline__ float pick(float *x, int i) {
  float a[40]; for (int j = 0; j < 40; j++) a[j] = x[j]; return a[i];
}
extern "C" __global__ void k(float *x, double *d, int n) {
  float v[48];
#pragma unroll
  for (int j = 0; j < 48; j++) v[j] = x[j * n + threadIdx.x];
#pragma unroll 1
  for (int i = 0; i < n; i++)
#pragma unroll
    for (int j = 0; j < 48; j++) v[j] = v[j] * v[(j + 1) % 48] + 1.5f;
#pragma unroll
  for (int j = 0; j < 48; j++) x[j] = v[j];
  x[n] = sqrtf(x[1]) / x[2] + pick(x, n); d[0] *= 3.7;
}
extern "C" __global__ void other() {}
"""


def sass(binary):
    return binary.disassemble()


def kernel(binary):
    return binary.kernels["k"]


# Each field: a value, other fields that it needs, the first release that takes it, and its effect where one shows.
CASES = {
    "arch": ("sm_80", {}, (), lambda b: b".target sm_80" in b.ptx),
    "std": ("c++20", {}, (), None),
    "fast_math": (True, {}, (), lambda b: b"sqrt.approx.ftz" in b.ptx),
    "ftz": (True, {}, (), lambda b: b".ftz" in b.ptx),
    "prec_div": (False, {}, (), lambda b: b"div.full" in b.ptx),
    "prec_sqrt": (False, {}, (), lambda b: b"sqrt.approx" in b.ptx),
    "fmad": (False, {}, (), lambda b: b"fma." not in b.ptx),
    "rdc": (True, {}, (), lambda b: b".visible .func" in b.ptx),
    "lto": (True, {}, (), lambda b: b.ltoir and not b.cubin),
    "ofast_compile": ("max", {}, (12, 9), lambda b: b"__local_depot1" in b.ptx),
    "split_compile": (2, {}, (), None),
    "extensible_whole_program": (True, {}, (), None),
    "device_stack_protector": (True, {}, (12, 6), None),
    "allow_expensive_optimizations": (False, {}, (), None),
    "compile_as_tools_patch": (True, {}, (), lambda error: "Entry function is not allowed" in error.log),
    "compile_only": (True, {}, (), lambda b: b.cubin[16] == 1),
    "def_load_cache": ("cg", {}, (), lambda b: "LDG.E.STRONG.GPU" in sass(b)),
    "def_store_cache": ("cs", {}, (), lambda b: "STG.E.EF" in sass(b)),
    "force_load_cache": ("cs", {}, (), lambda b: "LDG.E.EF" in sass(b)),
    "force_store_cache": ("cg", {}, (), lambda b: "STG.E.STRONG.GPU" in sass(b)),
    "device_function_maxrregcount": (32, {"compile_only": True}, (), None),
    "disable_optimizer_constants": (True, {}, (), None),
    "disable_warnings": (True, {"maxrregcount": 8}, (), lambda b: not b.log),
    "dont_merge_basicblocks": (True, {}, (), None),
    "entry": ("k", {}, (), lambda b: list(b.kernels) == ["k"]),
    "maxrregcount": (32, {}, (), lambda b: kernel(b).registers == 32),
    "maxntid": ((32, 2), {}, (12, 3), lambda b: kernel(b).max_threads == 64),
    "minnctapersm": (2, {"maxntid": 1024}, (12, 3), lambda b: kernel(b).registers == 32),
    "override_directive_values": (True, {"maxntid": 64}, (12, 4), None),
    "position_independent_code": (False, {}, (), None),
    "preserve_relocs": (True, {}, (), None),
    "return_at_end": (True, {}, (), None),
    "make_errors_visible_at_exit": (True, {}, (12, 5), lambda b: "MEMBAR" in sass(b) or "ERRBAR" in sass(b)),
    "suppress_async_bulk_multicast_advisory_warning": (True, {}, (12, 2), None),
    "suppress_stack_size_warning": (True, {}, (), None),
    "verbose": (True, {"maxrregcount": 32}, (), lambda b: kernel(b).spill_bytes),
    "warn_on_double_precision_use": (True, {}, (), lambda b: "double precision" in b.log),
    "warn_on_local_memory_usage": (True, {}, (), lambda b: "Local memory used" in b.log),
    "warn_on_spills": (True, {"maxrregcount": 32}, (), lambda b: "spilled" in b.log),
    "warning_as_error": (True, {"maxrregcount": 8}, (), lambda b: isinstance(b, CompileError)),
    "g_tensor_memory_access_check": (True, {"arch": "sm_100a"}, (12, 8), None),
    "gno_tensor_memory_access_check": (True, {"arch": "sm_100a"}, (13, 0), None),
    "extra": (("--use_fast_math",), {}, (), lambda b: b"sqrt.approx.ftz" in b.ptx),
    "optimization": ("debug", {}, (), lambda b: b".debug_info" in b.cubin),
    "lineinfo": (True, {}, (), lambda b: b".debug_line" in b.cubin),
    "sanitize": ("memcheck", {}, (12, 9), lambda b: b"sanitizer" in b.cubin),
    "ptx_version": (70, {}, (), lambda b: b.cubin and b.ptx is None),
    "sm_count": (10, {}, (), None),
    "log_level": (logging.ERROR, {}, (), None),
}
# For those without an effect that shows, the flags as NVIDIA's manuals spell them.
SPELLINGS = {
    "std": ["--std=c++20"],
    "split_compile": ["--split-compile=2"],
    "extensible_whole_program": ["--extensible-whole-program"],
    "device_stack_protector": ["--device-stack-protector=true"],
    "allow_expensive_optimizations": ["--ptxas-options=--allow-expensive-optimizations=false"],
    "device_function_maxrregcount": ["--ptxas-options=--device-function-maxrregcount=32"],
    "disable_optimizer_constants": ["--ptxas-options=--disable-optimizer-constants"],
    "dont_merge_basicblocks": ["--ptxas-options=--dont-merge-basicblocks"],
    "override_directive_values": ["--ptxas-options=--override-directive-values"],
    "position_independent_code": ["--ptxas-options=--position-independent-code=false"],
    "preserve_relocs": ["--ptxas-options=--preserve-relocs"],
    "return_at_end": ["--ptxas-options=--return-at-end"],
    "suppress_async_bulk_multicast_advisory_warning": [
        "--ptxas-options=--suppress-async-bulk-multicast-advisory-warning"
    ],
    "suppress_stack_size_warning": ["--ptxas-options=--suppress-stack-size-warning"],
    "g_tensor_memory_access_check": ["--ptxas-options=--g-tensor-memory-access-check"],
    "gno_tensor_memory_access_check": ["--ptxas-options=--gno-tensor-memory-access-check"],
    "sm_count": [],
    "log_level": [],
}


FIELDS = [field.name for field in dataclasses.fields(Options)]
BY_RELEASE = ["lto", "ofast_compile", "device_stack_protector", "maxntid", "override_directive_values", "sanitize"]
# `make test` leaves out most of those that need a second compiler or the disassembler.
COSTLIER = {*SPELLINGS, "def_store_cache", "force_load_cache", "force_store_cache", "make_errors_visible_at_exit"}
USUAL = [name for name in FIELDS if name not in COSTLIER or name in BY_RELEASE]


def test_each_field_shows_an_effect_or_is_spelled_as_in_the_manuals():
    assert {name for name in FIELDS if CASES[name][3] is None} == set(SPELLINGS)
    for name, flags in SPELLINGS.items():
        value, beside, *_ = CASES[name]
        assert sorted(Options(**{name: value}, **beside).flags()) == sorted(Options(**beside).flags() + flags)


@pytest.mark.release_full
@pytest.mark.parametrize("name", choose(FIELDS, test=USUAL, release=BY_RELEASE))
def test_each_field_on_the_real_compiler(pool, needs, name):
    value, beside, release, effect = CASES[name]
    options = Options(**{name: value}, **beside)
    source = SOURCE if options.maxrregcount or options.minnctapersm else SOURCE.replace("48", "2")  # which is quicker
    if needs.version < release:
        if name in ("ofast_compile", "g_tensor_memory_access_check", "gno_tensor_memory_access_check"):
            needs(*release)
        with pytest.raises(ConfigError, match=r"needs NVRTC 12\.\d or later"):
            pool.compile(source, options=options)
        return
    results = []
    for each in (options, Options(**beside)) if effect else (options,):
        future = pool.submit(source, options=each)
        results.append(future.exception() or future.result())
    if effect is None:
        flags = [flag for flag in options.flags() if "gpu-arch" not in flag]
        assert outputs(results[0]) == outputs(direct(source, flags, arch=options.arch or "sm_90"))
    else:
        assert effect(results[0]) and not effect(results[1])


def test_flags_are_nvrtcs_own(pool):
    options = Options(arch=80, std=17, ftz=False, fast_math=False, maxntid=[8, 8], optimization=2, verbose=False)
    assert options.flags() == [
        *("--gpu-architecture=sm_80", "--std=c++17", "--ftz=false", "--ptxas-options=--maxntid=8,8"),
        "--ptxas-options=--opt-level=2",
    ]
    assert pickle.loads(pickle.dumps(options)) == options and hash(options) and Options().flags() == []
    assert repr(Options(lto=True)) == "Options(lto=True)"


def test_a_jobs_explicit_off_overrules_its_pools_on(make_pool):
    pool = make_pool(options=Options(fast_math=True, lineinfo=True, optimization="debug", maxrregcount=32))
    binary = pool.compile(tiny(0), options=Options(fast_math=False, lineinfo=False, optimization=3))
    assert outputs(binary) == outputs(direct(tiny(0), Options(maxrregcount=32, optimization=3).flags()))


@pytest.mark.parametrize(
    "fields",
    [
        *(
            {"optimization": 4},
            {"optimization": True},
            {"maxrregcount": 0},
            {"maxrregcount": 256},
            {"maxrregcount": "32"},
        ),
        *({"def_load_cache": "wb"}, {"force_store_cache": "ca"}, {"maxntid": (64, 64)}, {"std": "c++98"}, {"ftz": 1}),
        *({"extra": "-G"}, {"entry": []}, {"sanitize": "racecheck"}, {"log_level": "loud"}, {"ptx_version": 8.2}),
        *({"rdc": True, "extensible_whole_program": True}, {"lto": True, "rdc": False}),
        *({"ofast_compile": "max", "optimization": 3}, {"def_load_cache": "ca", "force_load_cache": "cg"}),
        {"g_tensor_memory_access_check": True, "gno_tensor_memory_access_check": True},
    ],
)
def test_bad_values_are_refused_when_the_object_is_made(fields):
    with pytest.raises(ConfigError, match=next(iter(fields))):
        Options(**fields)


@pytest.mark.parametrize("level", ["0", "min", "mid", "max"])
@pytest.mark.parametrize("optimization", [0, 1, 2, 3])
def test_exactly_the_levels_that_ptxas_refuses_beside_ofast_are_refused(pool, needs, level, optimization):
    needs(12, 9)
    if pool.submit(tiny(0), options=[f"-Ofc={level}", f"-Xptxas=-O{optimization}"]).exception() is None:
        assert Options(ofast_compile=level, optimization=optimization)
    else:
        with pytest.raises(ConfigError):
            Options(ofast_compile=level, optimization=optimization)


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        ("capability=sm_90,maxnreg=32,warn-on-spills", {"maxrregcount": 32, "warn_on_spills": True}),
        (" gpu_name = 9.0 , opt-level=2,generate-line-info=false,", {"optimization": 2, "lineinfo": False}),
        ("arch=90,device-debug,opt-level=0", {"optimization": "debug"}),
        ("arch=90,device-debug=false,opt-level=3", {"optimization": 3}),
        ("arch=90,maxntid=32,4,1,entry=Kernel,std=c++20", {"maxntid": (32, 4, 1), "entry": "Kernel", "std": "c++20"}),
        (
            "arch=90,extra=-DA=1,extra=--restrict,ofast-compile=0",
            {"extra": ["-DA=1", "--restrict"], "ofast_compile": "0"},
        ),
    ],
)
def test_the_text_form(text, fields):
    assert Options.parse(text) == Options.parse(text, arch=90) == Options(arch="sm_90", **fields)


@pytest.mark.parametrize(
    ("text", "arch", "message"),
    [
        ("maxnreg=32", None, "no architecture"),
        ("capability=sm_80", 90, "sm_80"),
        ("warn-on-spill", 90, "did you mean 'warn-on-spills'"),
        ("device-debug,opt-level=1", 90, "device-debug excludes opt-level=1"),
        ("maxnreg", 90, "needs a value"),
        ("maxnreg=many", 90, "whole number"),
        ("maxnreg=32,maxrregcount=40", 90, "twice"),
        ("verbose=maybe", 90, "true or false"),
    ],
)
def test_faults_in_the_text_form(text, arch, message):
    with pytest.raises(ConfigError, match=message):
        Options.parse(text, arch)


def test_newer_ptx_is_withheld_or_refused_even_on_a_hit(make_pool):
    pool = make_pool()
    assert pool.compile(tiny(0), options=Options(ptx_version=999)).ptx
    assert pool.compile(tiny(0), options=Options(ptx_version=80)).ptx is None and pool.compile(tiny(0)).ptx
    with pytest.raises(ConfigError, match=r"use NVRTC 12\.0"):
        pool.compile(tiny(0), arch="compute_90", options=Options(ptx_version=80))


@pytest.mark.parametrize(("level", "records"), [(None, 0), ("warning", 1), ("info", 3), (logging.DEBUG, 4)])
def test_the_log_level_says_how_much_is_logged(plain, caplog, level, records):
    with caplog.at_level(logging.DEBUG, "nvrtcpool"):
        plain.compile("__global__ void k() { int unused; }", options=Options(log_level=level))
        wait_until(lambda: len(caplog.records) >= records)
    assert len(caplog.records) == records


def test_the_sm_count_is_handed_to_the_target():
    assert Target.of(Options(arch=89, sm_count=58)) == Target.of("sm_89", sm_count=58)


def test_program_options_are_taken_as_they_are(pool):
    from cuda.core import ProgramOptions

    options = ProgramOptions(
        arch="sm_80", name="mine.cu", max_register_count=32, define_macro=[("N", "2")], lineinfo=True
    )
    binary = pool.compile("static_assert(N == 2);" + SOURCE, options=options)
    assert binary.arch == "sm_80" and binary.kernels["k"].registers == 32 and b"mine.cu" in binary.ptx


@pytest.mark.release_full
@pytest.mark.parametrize(
    ("flag", "hint"),
    [
        pytest.param("--use-fast-math", "Did you mean --use_fast_math?", marks=pytest.mark.release),
        ("-maxregcount=32", "Did you mean --maxrregcount=32?"),
        ("-O3", "Did you mean -Xptxas=-O3?"),
        ("--std=c++99", "invalid value for --std"),
        ("-Xptxas=--no-such", "Unknown option"),
    ],
)
def test_a_flag_that_nvrtc_refuses_is_both_kinds_of_error(pool, flag, hint):
    error = pickle.loads(pickle.dumps(pool.submit(tiny(0), options=[flag]).exception()))
    assert isinstance(error, ConfigError) and isinstance(error, CompileError) and hint in str(error)
    assert error.job.options == (flag,) and error.log and error.status


def test_an_explicit_pch_passes_through(make_pool, tmp_path, monkeypatch, needs):
    needs(12, 8)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with make_pool() as pool:
        for flag, said in (("create-pch", "creating"), ("use-pch", "using")):
            options = [f"--{flag}={tmp_path}/mine.pch", "--pch"]
            assert f"{said} precompiled header" in pool.compile(COSTLY + tiny(0), options=options).log
    assert [path.name for path in tmp_path.iterdir()] == ["mine.pch"]
