import dataclasses
import os
import pickle
import random
import re
import struct
import sys
from pathlib import Path

import pytest

import workloads
from command import cuobjdump
from marks import choose
from nvrtcpool import (
    Binary,
    ConfigError,
    Job,
    ToolUnavailable,
)
from nvrtcpool._cuda import tools
from support import tiny

RESOURCES = """
__constant__ float table[10] = {1, 2};
__device__ __noinline__ float pick(float *x, int i) {
  float a[40]; for (int j = 0; j < 40; j++) a[j] = x[j]; return a[i];
}
template <int N> __global__ void __launch_bounds__(128) bounded(float *x, int i) {
  __shared__ float s[N]; s[threadIdx.x] = table[i]; __syncthreads(); x[0] = s[i] + pick(x, i);
}
extern "C" __global__ void dynamic(float *x, int i) {
  extern __shared__ float e[]; e[i] = 1; __syncthreads(); x[0] = e[0];
}
extern "C" __global__ void bare() {}
"""


def reported(log):
    """Registers, shared bytes and stack bytes by kernel, as `ptxas -v` printed them."""
    found = {}
    for name, text in re.findall(r"entry function '(\w+)'(.*?Used [^\n]*)", log, re.DOTALL):
        figures = (
            re.search(pattern, text) for pattern in (r"Used (\d+) reg", r"(\d+) bytes smem", r"(\d+) bytes stack frame")
        )
        found[name] = tuple(int(figure[1]) if figure else 0 for figure in figures)
    return found


@pytest.mark.parametrize("arch", choose(["sm_75", "sm_80", "sm_90", "sm_100", "sm_120"], release=["sm_80", "sm_100"]))
@pytest.mark.release_full
def test_resources_are_those_that_ptxas_reports(pool, arch, thinned):
    """NVRTCPOOL_TEST_CORPUS can name a folder of further kernels."""
    if arch not in pool.nvrtc.architectures:
        pytest.skip(f"this NVRTC lacks {arch}")
    sources = (
        workloads.corpus(folder)
        if (folder := os.environ.get("NVRTCPOOL_TEST_CORPUS"))
        else thinned(workloads.corpus(None)[:6], 6)
    )
    jobs = [Job(RESOURCES, name_expressions=["bounded<100>", "bounded<3>"]), *map(Job, sources)]
    checked = 0
    for job in jobs:
        plain, verbose = (pool.submit(job, arch=arch, options=options) for options in ([], ["-Xptxas=-v"]))
        if verbose.exception() is None:  # a corpus may use what an older architecture lacks
            kernels = plain.result().kernels.values()
            assert {k.symbol: (k.registers, k.shared_bytes, k.stack_bytes) for k in kernels} == reported(
                verbose.result().log
            )
            checked += 1
    assert checked > len(jobs) / 2


@pytest.mark.parametrize("options", [[], ["-rdc=true"], ["-G"]])
@pytest.mark.parametrize("arch", choose(["sm_80", "sm_90"], release=["sm_90"]))
@pytest.mark.release_full
def test_the_other_resources(pool, arch, options):
    kernels = pool.compile(RESOURCES, arch=arch, options=options, name_expressions=["bounded<100>"]).kernels
    bounded, bare = kernels["bounded<100>"], kernels["bare"]
    assert len(kernels) == 4 and kernels[bounded.symbol] is bounded
    assert (bounded.max_threads, bounded.constant_bytes, bounded.barriers) == (128, 40, 1)
    assert bounded.shared_bytes == (0 if "-rdc=true" in options else 400)  # a template's is placed by the linker
    assert (bare.max_threads, bare.shared_bytes, bare.barriers, bare.spill_bytes) == (1024, 0, 0, None)
    assert pool.compile(RESOURCES, arch="compute_80").kernels == {}


@pytest.mark.parametrize(
    "flags", choose(["-arch=sm_75", "-arch=sm_90", "-arch=sm_120", "-rdc=true", "-G"], release=["-arch=sm_75"])
)  # cuobjdump 13 cannot read what 12.1 makes for sm_90, or under -G
def test_code_bytes_are_the_instructions_that_cuobjdump_lists(pool, tmp_path, flags):
    binary = pool.compile(RESOURCES, options=[flags], name_expressions=["bounded<100>"])
    (tmp_path / "k.cubin").write_bytes(binary.cubin)
    listings = dict(re.findall(r"(?s)Function : (\S+)(.*?)\.{10}", cuobjdump("-sass", tmp_path / "k.cubin")))
    for kernel in binary.kernels.values():
        assert kernel.code_bytes == 16 * len(re.findall(r"(?m)^ +/\*[0-9a-f]{4,}\*/", listings[kernel.symbol])) > 0


@pytest.mark.parametrize("options", [[], ["-rdc=true"]])
def test_digests_are_equal_for_equal_code_and_constants(pool, options):
    template = """__constant__ int table[2] = {CONSTANT}; __device__ int data[2] = {DATA};
    __device__ __noinline__ int f(int x) { return x * CALLEE; }
    extern "C" __global__ void NAME(double *o, int i) { *o = *o * DOUBLE + table[i] + data[i] + f(i); }"""

    def digest(**changes):
        defines = {"NAME": "k", "CONSTANT": 1, "DATA": 1, "CALLEE": 3, "DOUBLE": 1.2345678, **changes}
        return (
            pool.compile(template, arch="sm_80", options=options, defines=defines).kernels[defines["NAME"]].code_digest
        )

    assert digest() == digest(NAME="another_name", UNUSED=1)
    assert len({digest(), digest(CONSTANT=2), digest(DATA=2), digest(CALLEE=5), digest(DOUBLE=1.2345679)}) == 5


def test_a_damaged_cubin_gives_a_clear_error(pool):
    binary, chance = pool.compile(RESOURCES), random.Random(0)
    for cubin in (
        b"",
        b"not ELF",
        binary.cubin[:40],
        binary.cubin[: len(binary.cubin) // 2],
        Path(sys.executable).read_bytes(),
    ):
        with pytest.raises(ConfigError, match="cubin is damaged"):
            dataclasses.replace(binary, cubin=cubin).kernels  # noqa: B018
    for _ in range(2000):
        cubin = bytearray(binary.cubin)
        for _ in range(4):
            cubin[chance.randrange(len(cubin))] = chance.randrange(256)
        try:
            assert len(dataclasses.replace(binary, cubin=bytes(cubin)).kernels) < 100
        except ConfigError as error:
            assert "cubin is damaged" in str(error)


@pytest.mark.parametrize("arch", ["sm_90", "compute_90"])
def test_disassembly(pool, arch):
    sass = pool.compile(tiny(7), arch=arch).disassemble()
    assert ".text.k7" in sass and "FADD" in sass


def test_a_tool_that_is_missing_fails_or_hangs_says_so(pool, monkeypatch, tmp_path):
    with pytest.raises(ToolUnavailable, match=r"nvdisasm exited with code.*nvidia-cuda-nvdisasm"):
        Binary(arch="sm_90", cubin=b"garbage").disassemble()
    with pytest.raises(ConfigError, match="link LTO IR first"):
        pool.compile(tiny(0), options=["-dlto"]).disassemble()
    with monkeypatch.context() as patch:
        patch.setattr("nvrtcpool._cuda.tools._executable", lambda *_: None)
        patch.setattr("nvrtcpool._cuda.tools._ask_pathfinder", lambda _: None)
        with pytest.raises(ToolUnavailable, match="ptxas was not found: install nvidia-cuda-nvcc"):
            pool.compile(tiny(0), arch="compute_90").disassemble()
    (tmp_path / "slow").write_text("#!/bin/sh\nexec sleep 600\n")
    (tmp_path / "slow").chmod(0o700)
    monkeypatch.setattr(tools, "find_tool", lambda _: str(tmp_path / "slow"))
    monkeypatch.setattr(tools, "_TIMEOUT_SECONDS", 0.2)
    with pytest.raises(ToolUnavailable, match="did not finish"):
        pool.compile(tiny(0)).disassemble()


def test_object_code(pool):
    for fields, kind in (({}, "cubin"), ({"arch": "compute_90"}, "ptx"), ({"options": ["-dlto"]}, "ltoir")):
        binary = pool.compile(RESOURCES, name_expressions=["bounded<1>"], **fields)
        code = binary.to_object_code()
        assert (code.code_type, code.code) == (kind, getattr(binary, kind)) and "bounded<1>" in code.symbol_mapping


def test_optix_ir(pool):
    binary = pool.compile(tiny(0), options=["--optix-ir"])
    assert binary.optixir and (binary.cubin, binary.ptx, binary.tileir) == (None, None, None)


def test_tile_ir(pool, needs):
    needs(13, 3)
    binary = pool.compile(
        'extern "C" __tile_global__ void k(float *) {}', arch=100, options=["--enable-tile", "-std=c++20"]
    )
    assert b"TileIR" in binary.tileir[:8]


@pytest.mark.release
@pytest.mark.parametrize("options", [[], ["-rdc=true"]])
def test_spills_include_those_of_called_functions(pool, options):
    source = """__device__ __noinline__ float leaf(float *x, int n) {
      float v[64], sum = 0;
      _Pragma("unroll") for (int j = 0; j < 64; j++) v[j] = x[j * n + threadIdx.x];
      _Pragma("unroll 1") for (int i = 0; i < n; i++)
        _Pragma("unroll") for (int j = 0; j < 64; j++) v[j] = v[j] * v[(j + 1) % 64] + 1.5f;
      _Pragma("unroll") for (int j = 0; j < 64; j++) sum += v[j];
      return sum;
    }
    extern "C" __global__ void calls(float *x, int n) { *x = leaf(x, n); }
    extern "C" __global__ void alone(float *x) { *x = 1; }"""
    binary = pool.compile(source, options=["-Xptxas=-v", "-maxrregcount=32", *options])
    of_leaf = max(map(int, re.findall(r"(\d+) bytes spill stores", binary.log)))
    assert binary.kernels["calls"].spill_bytes == of_leaf > 100 and binary.kernels["alone"].spill_bytes == 0


@pytest.mark.parametrize("options", [[], ["-rdc=true"]])
def test_a_kernel_is_found_by_its_plain_name(pool, options):
    source = """__global__ void axpy(float *) {} __global__ void twin(int) {} __global__ void twin(float) {}
    namespace blas { __global__ void axpy(int) {} namespace l2 { __global__ void gemv() {} } }
    namespace { __global__ void hidden() {} } static __global__ void own() {}
    template <class T> __global__ void scale(T *) {}"""
    kernels = pool.compile(source, options=options, name_expressions=["scale<float>", "hidden", "&own"]).kernels
    assert [kernels[name].symbol for name in ("axpy", "blas::axpy")] == ["_Z4axpyPf", "_ZN4blas4axpyEi"]
    assert kernels["gemv"] is kernels["l2::gemv"] is kernels["::blas::l2::gemv"] and "::gemv" not in kernels
    assert kernels["scale"] is kernels["scale<float>"] and kernels["own"] is kernels["&own"]
    with pytest.raises(KeyError, match=r"'twin' could be any of: twin \(_Z4twin.\), twin"):
        kernels["twin"]
    with pytest.raises(KeyError, match=r"no kernel 'axp'; there are: .*blas::l2::gemv"):
        kernels["axp"]


def test_a_kernel_in_an_inline_namespace_is_found_as_the_source_names_it(pool):
    source = """namespace a { inline namespace v2 { __global__ void k() {} namespace b { __global__ void deep() {} } } }
    namespace c { __global__ void k() {} inline namespace v2 { __global__ void k(int) {} } }"""
    kernels = pool.compile(source).kernels
    assert kernels["a::k"] is kernels["::a::k"] is kernels["a::v2::k"] and kernels["a::k"].name == "a::v2::k"
    assert kernels["a::b::deep"] is kernels["deep"] and kernels["c::k"].name == "c::k"
    assert not any(name in kernels for name in ("b::k", "b::a::deep", "a::", "a.*::k", ""))


@pytest.mark.release
@pytest.mark.parametrize("options", [[], ["-rdc=true"], ["-G"]])
def test_constants_are_read_without_a_gpu(pool, options):
    source = """struct Storage { float tile[70][256]; };
    __constant__ int smem = sizeof(Storage), unset;
    __constant__ float table[] = {1, 2, 3};
    namespace a { inline namespace v2 { __constant__ long long big = -1ll << 40; } }
    template <int N> __constant__ short twice = 2 * N;
    __device__ int not_constant = 1;"""
    binary = pool.compile(source, options=options, name_expressions=["&twice<3>", "&twice<4>"])
    constants = binary.constants
    assert constants["smem"] == struct.pack("<i", 71_680) and constants["unset"] == bytes(4)
    assert constants["table"] == struct.pack("<3f", 1, 2, 3) and constants["&twice<4>"] == struct.pack("<h", 8)
    assert constants["big"] == constants["a::big"] == constants["_ZN1a2v23bigE"] == struct.pack("<q", -1 << 40)
    assert len(constants) == 8 and pickle.loads(pickle.dumps(binary)).constants == constants
    for name, message in ("not_constant", "no constant 'not_constant'; there are"), ("twice", "any of: &twice<"):
        with pytest.raises(KeyError, match=message):
            constants[name]


def test_constants_need_a_whole_cubin(pool):
    source = "__constant__ int one = 1;"
    assert pool.compile(source, arch="compute_80").constants == {}
    assert pool.link([pool.compile(source, options=["-rdc=true"])]).constants == {"one": b"\1\0\0\0"}
    with pytest.raises(ConfigError, match="cubin is damaged"):
        _ = Binary(arch="sm_80", cubin=pool.compile(source).cubin[:200]).constants


def test_a_name_that_fits_an_inline_namespace_and_a_nested_one_is_ambiguous(pool):
    source = """namespace a { inline namespace v1 { __global__ void k() {} } }
    namespace b { namespace a { __global__ void k() {} } }"""
    kernels = pool.compile(source).kernels
    assert kernels["::a::k"].name == "a::v1::k"
    with pytest.raises(KeyError, match="could be any of"):
        kernels["a::k"]


def test_to_object_code_says_what_to_install(pool, monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.core", None)
    with pytest.raises(ToolUnavailable, match="pip install cuda-core"):
        pool.compile(tiny(0)).to_object_code()
