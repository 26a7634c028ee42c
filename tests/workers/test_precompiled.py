"""`--pch` gives a plain compile's bytes and leaves no file, whether a checkpoint or NVRTC's own header serves it."""

from dataclasses import replace
from pathlib import Path

import pytest
from differential import STORE, check, one_by_one

import workloads
from marks import choose
from nvrtcpool import CompilerCrash, CompileTimeout, Job
from support import COSTLY, CRASH, HANG, methods, tiny

pytestmark = pytest.mark.release_full

NO_CHECKPOINT = ["--pch", "--split-compile=1"]
REUSED = "it reused a precompiled header"


@pytest.fixture(autouse=True)
def scratch(tmp_path_factory, monkeypatch, needs):
    needs(12, 8)
    monkeypatch.setenv("TMPDIR", str(folder := tmp_path_factory.mktemp("scratch")))
    monkeypatch.chdir(folder)
    yield folder
    assert not list(folder.iterdir())


def reuses(pool, jobs):
    return [getattr(each, "explanation", "") == REUSED for each in check(pool, jobs, run=one_by_one)]


def with_header(header, bodies, options=()):
    sources = (f'#include "a.h"\n{body}' for body in bodies)
    fields = {"headers": {"a.h": header}, "options": [*NO_CHECKPOINT, *options]}
    return [Job(source, name=f"k{n * 9}.cu", **fields) for n, source in enumerate(sources)]


@pytest.mark.parametrize("workers", [1, 2])
def test_it_asks_for_a_checkpoint_at_the_first_job(make_pool, scratch, workers):
    pool = make_pool(workers, options=["--pch", f"--pch-dir={scratch}", "--pch-verbose=true"])
    jobs = [Job(COSTLY + tiny(n), name=f"k{n}.cu") for n in range(3)]
    first = "checkpoint" if workers == 1 else "plain"
    assert methods(check(pool, jobs, run=one_by_one)) == [first, "checkpoint", "checkpoint"]
    assert pool.compile(jobs[0]).cached


@pytest.mark.release
@pytest.mark.parametrize("options", choose([(), ("-lineinfo",), ("-rdc=true",)], test=[(), ("-lineinfo",)]))
def test_without_a_checkpoint_nvrtcs_own_header_serves(make_pool, options):
    header = """namespace { __device__ int hidden; }
        template <class T> __device__ __noinline__ int pun(T x) { static union { T t; int i; }; t = x; return i; }
        __device__ int early(float x) { __shared__ union { float f; int i; } u; u.f = x; assert(x); return u.i; }"""
    body = "pun(%d.f) + early(o[1]) + hidden++; static union { int a; float f; }; o[2] = a++; printf(__FILE__)"
    assert reuses(make_pool(), with_header(header, [STORE % (body % n) for n in range(3)], options)) == [0, 1, 1]


@pytest.mark.parametrize("library", choose(workloads.HEADER_HEAVY, test=["libcu++"], release=["libcu++"]))
def test_real_libraries(make_pool, library):
    sources = (workloads.HEADER_HEAVY[library].replace("REDUCE_WARPS", n) for n in "12")
    assert reuses(make_pool(), [Job(each, options=NO_CHECKPOINT) for each in sources]) == [False, True]


LOST = {
    "a last pack": ("#pragma pack(1)", "struct S { char a; int b; };" + STORE % "sizeof(S)", []),
    "a pack from a macro": (
        "#define TEXT(x) #x\n#define DO(what, n) _Pragma(TEXT(what(n)))\nDO(pack, 1)",
        "struct S { char a; int b; };" + STORE % "sizeof(S)",
        [],
    ),
    "a pack in a string": ('_Pragma("pack(1)")', "struct S { char a; int b; };" + STORE % "sizeof(S)", []),
    "a last pop": (
        "#define DO(x) _Pragma(#x)\nDO(pack(push, 1))\nstruct P { char a; };\nDO(pack(pop))",
        "struct S { char a; int b; };" + STORE % "sizeof(S)",
        [],
    ),
    "a last pop of warnings": (
        "#pragma nv_diagnostic push\n#pragma nv_diag_suppress 177\nstruct P;\n#pragma nv_diagnostic pop",
        STORE % "1; int unused",
        ["--diag-error=177"],
    ),
    "a last suppression": ("struct P;\n#pragma nv_diag_suppress 177", STORE % "1; int unused", ["--diag-error=177"]),
    "the source's name": ("__device__ char base[] = __BASE_FILE__;", STORE % "base[o[1]]", []),
    **{
        f"inner names under {flag}": (
            "template <class F> __device__ __noinline__ int apply(F f) { return f(3); }",
            STORE % "apply([=](int x) { return x * o[1]; }); union { int a; float f; }; a = o[2]; o[3] = f",
            [flag],
        )
        for flag in ("-G", "-dlto")
    },
}


@pytest.mark.parametrize("what", choose(LOST, release=["a last pop", "a last pop of warnings"]))
def test_what_a_precompiled_header_forgets_changes_no_result(make_pool, what):
    header, body, options = LOST[what]
    check(make_pool(), with_header(header, [tiny(0), body], options), run=one_by_one)


def test_a_probe_beside_the_source_is_made_in_each_folder(make_pool, tmp_path):
    for folder in "ab":
        (tmp_path / folder).mkdir()
    (tmp_path / "a/tuning.h").touch()
    source = '#include "a.h"\n#if TUNED\n#define N 1\n#else\n#define N 2\n#endif\n#include "b.h"\n' + STORE % "N"
    fields = {"headers": {"a.h": '#define TUNED __has_include("tuning.h")', "b.h": ""}, "options": ["--pch"]}
    check(make_pool(), [Job(source, name=f"{tmp_path}/{folder}/k.cu", **fields) for folder in "ab"], run=one_by_one)


def test_no_log_names_the_job_that_made_the_header(make_pool):
    sources = (f"#define X 1\n{COSTLY}{body}" for body in (tiny(0), "int a();\n#define X 2\n"))
    jobs = [Job(source, name=f"k{n}.cu", options=NO_CHECKPOINT) for n, source in enumerate(sources)]
    assert "declared at line 1)" in check(make_pool(), jobs, run=one_by_one)[1].log


def test_a_lost_checkpoint_is_made_again(make_pool, tmp_path):
    pool = make_pool(options=["--pch"], include_dirs=[tmp_path])
    jobs = [Job("#include <own.h>\n" + STORE % "OWN + N", defines={"N": n}) for n in range(4)]
    for value in range(2):
        (tmp_path / "own.h").write_text(f"{COSTLY}#define OWN {value}00")
        assert methods(one_by_one(pool, jobs))[-1] == "checkpoint"


def test_it_is_a_speed_up_that_accelerate_turns_off(make_pool):
    jobs = with_header("", [tiny(0), tiny(1)])
    assert reuses(make_pool(), jobs) == [False, True] and reuses(make_pool(accelerate=False), jobs) == [False, False]


def test_an_edited_or_shadowed_header_is_read_again(make_pool, tmp_path):
    pool = make_pool()
    for folder in ("inc", "src"):
        (tmp_path / folder).mkdir()
    fields = {"name": str(tmp_path / "src/k.cu"), "options": NO_CHECKPOINT, "include_dirs": [tmp_path / "inc"]}
    jobs = [Job('#include "own.h"\n' + STORE % f"OWN + {n}", **fields) for n in range(2)]
    for value, folder in enumerate(("inc", "inc", "src")):
        (tmp_path / folder / "own.h").write_text(f"#define OWN {value}00\n")
        assert reuses(pool, jobs) == [False, True] and pool.compile(jobs[1]).cached


def test_a_longer_opening_builds_on_a_shorter_and_few_headers_are_held(make_pool):
    openings = [COSTLY, *(f"{COSTLY}#define N {n}\n" for n in range(5)), "#define N 0\n"]
    jobs = [Job(each + tiny(0), options=NO_CHECKPOINT) for each in openings]
    pool = make_pool()
    assert reuses(pool, jobs) == [False, *[True] * 5, False]
    (worker,) = pool.stats().workers
    assert len([each for each in Path(f"/proc/{worker.pid}/fd").iterdir() if ".pch" in str(each.readlink())]) == 4


def test_a_crash_and_a_hang_leave_nothing(make_pool):
    with make_pool(options=NO_CHECKPOINT) as pool:
        assert isinstance(pool.submit(COSTLY + CRASH).exception(), CompilerCrash)
        assert isinstance(pool.submit(COSTLY + HANG, timeout=1).exception(), CompileTimeout)


def test_its_results_do_not_serve_jobs_that_did_not_ask_for_it(make_pool):
    pool, (first, second) = make_pool(), with_header("#warning from a header", [tiny(0), tiny(1)])
    assert [pool.compile(each).explanation == REUSED for each in (first, second)] == [False, True]
    assert "from a header" in pool.compile(replace(second, options=NO_CHECKPOINT[1:])).log
