"""A `Link` goes wherever a `Job` goes, on a local pool and on a server, and takes cuda.core's types."""

import asyncio
import pickle
from pathlib import Path

import pytest

import nvrtcpool
import workloads
from nvrtcpool import CompileError, CompileTimeout, ConfigError, Job, Link
from support import ARCH, busy_worker, is_gone, lines_in, run_host, tiny, wait_until

CALLER = 'extern __device__ int twice(int); extern "C" __global__ void k(int *o) { *o = twice(*o); }'
CALLEE = "__device__ int twice(int x) { return 2 * x; }"
TEMPLATE = "template <int N> __global__ void t(int *o) { *o = N; }"
# The assembler needs many seconds for it.
SLOW_PTX = (
    ".version 8.0\n.target sm_90\n.address_size 64\n.visible .entry k(.param .u64 p) {\n.reg .u64 a; .reg .f32 x;\n"
    + "ld.param.u64 a, [p]; ld.f32 x, [a];\n"
    + "div.rn.f32 x, x, 3.0; st.volatile.f32 [a], x;\n" * 100_000
    + "}"
).encode()


@pytest.fixture(params=["local", "server"])
def any_pool(request, make_pool, serve, log):
    if request.param == "local":
        yield make_pool()
    else:
        with nvrtcpool.connect(serve("-j", 1, NVRTCPOOL_LOG="").path, arch=ARCH) as pool:
            yield pool


@pytest.fixture(scope="module")
def parts(pool):
    return [pool.compile(source, options=["-dlto"]) for source in (CALLER, CALLEE)]


def test_every_method_takes_a_link(any_pool, parts, log, tmp_path):
    link, half = Link(parts, tag="whole"), Link(parts[:1], tag="half")
    binary = any_pool.compile(link)
    assert (list(binary.kernels), binary.origin) == (["k"], "compiled")
    assert (future := any_pool.submit(link)).job is link and future.result().origin == "cache"
    assert asyncio.run(any_pool.acompile(link)) == any_pool.link(parts) == future.result() == binary
    assert any_pool.compile(link, arch="sm_90", options=["-ptx"]).ptx
    outcomes = list(any_pool.map([link, tiny(0), half, Link([b"garbage"])]))
    assert [type(outcome.error) for outcome in outcomes] == [type(None), type(None), CompileError, ConfigError]
    assert outcomes[2].job is half and pickle.loads(pickle.dumps(outcomes[2].error)).job == half
    assert any_pool.pack([link], tmp_path / "k.pack") == []
    with nvrtcpool.Pool(cache=False, packs=[tmp_path / "k.pack"]) as reader:
        assert reader.compile(link) == binary and reader.stats().pack_hits == 1
    any_pool.close()
    assert [(line["name"], line["origin"]) for line in lines_in(log)][:2] == [
        ("the link", "compiled"),
        ("the link", "cache"),
    ]


def test_a_link_has_a_time_out_and_can_be_cancelled(any_pool):
    with pytest.raises(CompileTimeout, match=r"nvJitLink was stopped while linking for sm_90.*0\.2 s"):
        any_pool.link([SLOW_PTX], timeout=0.2)
    future = any_pool.submit(Link([SLOW_PTX]))
    pid = busy_worker(any_pool)
    assert future.cancel()
    wait_until(lambda: is_gone(pid))


def test_links_and_compiles_start_by_priority(any_pool, parts, log):
    jobs = {1: Link(parts), 2: Job(tiny(0)), 3: Link(parts[::-1])}
    with any_pool.paused():
        futures = [any_pool.submit(job, priority=priority) for priority, job in jobs.items()]
    assert all(future.result().cubin for future in futures)
    any_pool.close()
    began = [line["time"] + line["waited"] for line in sorted(lines_in(log), key=lambda line: line["time"])]
    assert began[1:] == sorted(began[1:], reverse=True)  # the first may have had the worker before the others came


def test_equal_links_share_one_and_each_keeps_its_own_names(make_pool):
    pool = make_pool()
    part = pool.compile(TEMPLATE, name_expressions=["t<1>"], options=["-dlto"])
    with pool.paused():
        futures = [pool.submit(Link([item], arch=ARCH)) for item in (part, part.ltoir)]
    assert [list(future.result().lowered_names) for future in futures] == [["t<1>"], []]
    assert pool.stats().compiled == 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Link([]), "one or more inputs"),
        (lambda: Link("part.ltoir"), "a sequence"),
        (lambda: Link(Path("part.ltoir")), "a sequence"),
        (lambda: Link([b"", None]), "input 1 is a NoneType"),
        (lambda: Link([Job("")]), "compile it first"),
        (lambda: Link([b""], timeout=0), "timeout must be"),
        (lambda: Link([b""], options="-lto"), "sequence of flags"),
        (lambda: nvrtcpool.compile(Link([b""]), defines={}), "a link has no field 'defines'; it has inputs, arch"),
        (lambda: nvrtcpool.Pool().map(Link([b""])), "iterable of jobs"),
        (lambda: nvrtcpool.Pool().pack(Link([b""]), "k.pack"), "in a list"),
    ],
)
def test_a_bad_link_is_refused(make, message):
    with pytest.raises(ConfigError, match=message):
        make()


@pytest.mark.release
def test_linked_lto_ir_is_returned_where_the_linker_has_it_and_can_be_linked_again(pool, parts, needs):
    whole, relocatable = pool.link(parts), pool.compile(CALLEE, options=["-rdc=true"])
    assert bool(whole.ltoir) == (needs.version >= (13, 3)) and pool.link([parts[0], relocatable]).ltoir is None
    if whole.ltoir:
        assert pool.link([whole]).kernels["k"].code_digest == whole.kernels["k"].code_digest
        half = pool.link(parts[:1], options=["-r"])
        assert "CALL" not in pool.link([half.ltoir, parts[1]]).disassemble()
        assert "CALL" in pool.link([half, parts[1]]).disassemble()


@pytest.mark.parametrize("flag", ["--use_fast_math", "--fmad=false", "--maxrregcount=32", "-G"])
def test_linked_lto_ir_remembers_its_options_for_the_next_link(pool, flag, needs):
    needs(13, 3)
    first, *others = (pool.compile(text, options=["-dlto", flag]) for text in (workloads.generated(1), CALLER, CALLEE))
    in_two_steps, at_once = pool.link([pool.link([first]), *others]), pool.link([first, *others])
    assert in_two_steps._flags == at_once._flags and in_two_steps.kernels.keys() == at_once.kernels.keys()
    with pytest.raises(ConfigError, match="compiled differently"):
        pool.link([pool.link([first]), pool.compile(CALLEE, options=["-dlto"])])


@pytest.mark.release
def test_a_finished_cubin_is_refused_since_the_linker_would_drop_it(pool, parts):
    with pytest.raises(ConfigError, match="input 2 of the link is a finished cubin"):
        pool.link([*parts, pool.compile(tiny(0)).cubin])


def test_linked_ptx_is_linked_again_without_fusing_what_its_options_forbid(pool):
    part = pool.compile("__global__ void k(float *x) { *x = x[1] * x[2] + x[3]; }", options=["-dlto", "--fmad=false"])
    assert "FFMA" not in pool.link([pool.link([part], options=["-ptx"])]).disassemble()


def test_a_boolean_may_be_spelled_as_older_releases_of_cuda_core_do(pool, parts):
    pool.link(parts, options=["-fma=0", "-ftz=1"])
    assert pool.link(parts, options=["-fma=false", "-ftz=true"]).cached


def test_cuda_cores_types_give_cuda_cores_bytes(tmp_path):
    pytest.importorskip("cuda.core")
    run_host(f"""
        import dataclasses, pickle, warnings, pytest
        from cuda.core import Linker, LinkerOptions, ObjectCode
        warnings.simplefilter("ignore")
        pool, lto = new_pool(), {{"link_time_optimization": True, "no_cache": True}}
        kernel = pool.compile({workloads.generated(2) + TEMPLATE!r}, name_expressions=["t<1>"], options=["-dlto"])
        open(path := "{tmp_path}/part.ltoir", "wb").write(pool.compile({CALLEE!r}, options=["-dlto"]).ltoir)
        codes = [kernel.to_object_code(), ObjectCode.from_ltoir(path)]
        for fields in (
            {{}},
            {{"max_register_count": 24}},
            {{"time": True, "optimization_level": 0, "lineinfo": True, "ptxas_options": ["-O1", "-v"]}},
            {{"debug": True, "kernels_used": ["k2"], "optimize_unused_variables": True, "split_compile": 1}},
        ):
            options = LinkerOptions(arch=ARCH, **lto, **fields)
            ours = pool.link(codes, options=options)
            theirs = Linker(kernel.to_object_code(), ObjectCode.from_ltoir(open(path, "rb").read()), options=options)
            assert ours.cubin == bytes(theirs.link("cubin").code), fields
        # cuda.core 1.2 spells these in a way that its own linker refuses.
        math = LinkerOptions(ftz=True, prec_div=False, prec_sqrt=False, fma=False)
        pool.link(codes, options=["-ftz=1", "-prec-div=0", "-prec-sqrt=0", "-fma=0"])
        assert pool.link(codes, options=math).cached
        link = nvrtcpool.Link(codes, options=LinkerOptions(**lto, ptx=True))
        assert pool.compile(link).ptx and list(pool.link(codes).lowered_names) == ["t<1>"]
        assert pool.compile(pickle.loads(pickle.dumps(link))).cached and "LinkerOptions" in repr(link)
        assert pool.link(codes, options=LinkerOptions(arch="sm_100", **lto)).arch == "sm_100"
        with pytest.raises(nvrtcpool.ConfigError, match="sm_80 and sm_90 disagree"):
            pool.link(codes, arch=80, options=LinkerOptions(arch=ARCH))
        with pytest.raises(nvrtcpool.ConfigError, match="these LinkerOptions do not suit NVRTC"):
            pool.compile("", options=LinkerOptions(arch=ARCH))
    """)
