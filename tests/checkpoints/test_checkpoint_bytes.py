"""A checkpoint never changes a result. Each test compares with NVRTC in a fresh process."""

import random
import re

import pytest
from differential import CHEAP, STORE, check, one_by_one, without_unused_names
from families import FILLER

import workloads
from marks import choose
from nvrtcpool import Job
from support import COSTLY, lines_in, methods

pytestmark = pytest.mark.release_full


def sweep(source, values=(1, 2, 3), **fields):
    return [Job(source, defines={"SWEPT": value}, **fields) for value in values]


OWN_HEADER = """#pragma once
#pragma clang diagnostic push
#ifndef SEEN
#define SEEN 7
#endif
#define JOIN(a, b) a##b
#define TEXT_(x) #x
#define TEXT(x) TEXT_(x)
namespace { __device__ int hidden; }
static __device__ __noinline__ int helper(int x) { assert(x); return x * SEEN + hidden + __LINE__; }
template <int N> __device__ int checked() { static_assert(N != 4, "four"); int unused_in_header; return N; }
#pragma pack(push, 1)
struct Packet { char kind; int length; };
#pragma pack(pop)
"""
BEFORE = [
    *("#pragma once", "#pragma pack(2)", "#pragma nv_diag_suppress 550", "#line 40", '#line 7 "other.cu"', ""),
    *("// a /* in a comment", "/* a // in a\n#include <none> */", "// continued \\\n#include <none>", "/* a/*b */"),
    *("#ifndef SWEPT\n#define SWEPT 1\n#endif", "#if 0\n#include <none>\nit's dead, SWEPT\n#endif"),
    *("#ifdef SWEPT\n#include <cuda_fp16.h>\n#else\n#error\n#endif", "typedef unsigned int u32;"),
    *('#define URL "http://example.org" // where', "#define TWICE(x) \\\n  (2 * (x))", "#define LATE SWEPT"),
    *('__device__ const char *raw = R"x(\n#include <none>\n)x";', "enum { MILLE = 1'000 };", "#warning early"),
    "__device__ int old(int); __device__ int early() { int idle; return 1; }",
]
STATEMENTS = [
    *("o[0] = helper(SWEPT);", "o[1] = __LINE__;", "int unused;", "int only_set; only_set = 1;", "o[2] = SEEN;"),
    *("o[3] = checked<SWEPT>();", 'static_assert(SWEPT != 3, "three");', 'printf("%s", __FILE__);', "assert(o[4]);"),
    *("struct Item { char c; int i; }; o[5] = sizeof(Item);", "o[6] = JOIN(SW, EPT);", "o[7] = sizeof(TEXT(SWEPT));"),
    *("\n#if SWEPT > 1\n#include <late.h>\n#endif\n", "o[8] = [=] { return o[TOP]; }();", "\n#line 900\n"),
    *("static __shared__ int s[SWEPT + 1]; s[o[0]] = 1; o[9] = s[o[1]];", "\n#pragma unroll SWEPT\nwhile (*o) ++o;"),
]
FLAGS = [
    *([], ["--fmad=false"], ["-lineinfo"], ["-rdc=true"], ["-Xptxas=-g"], ["--use_fast_math", "-std=c++20"]),
    *(["-DSEEN=3", "-w"], ["-maxrregcount=32", "-Xptxas=-v"], ["-dc", "--dopt=on"]),
    ["-default-device", "--restrict", "-ewp"],
    *(["--diag-error=9", "--brief-diagnostics"], ["--no-source-include", "-lineinfo", "--extra-device-vectorization"]),
]


@pytest.mark.parametrize("seed", choose(range(len(FLAGS)), test=[2, 7], release=[2]))
def test_random_sweeps(make_pool, tmp_path, seed):
    chance = random.Random(seed)
    (tmp_path / "own.h").write_text(OWN_HEADER)
    (tmp_path / "late.h").write_text("o[10] = __LINE__ + SWEPT; assert(o[11]);")
    lines = [COSTLY, '#include "own.h"', "#define TOP {top}", *chance.sample(BEFORE, 7)]
    chance.shuffle(lines)
    lines.append("#include <cuda_bf16.h>")
    name, jobs = chance.choice(("kernel.cu", str(tmp_path / "k.cu"), "sub/k.cu")), []
    for index in range(5):
        body = "\n".join(STATEMENTS[:2] + chance.sample(STATEMENTS[2:], 4))
        source = (
            "\n".join(lines).replace("{top}", str(index)) + "\ntemplate <int N> __global__ void t(int *o) { *o = N; }"
        )
        source += f'\nextern "C" __global__ void k{chance.randrange(3)}(int *o) {{\n{body}\n}}' + chance.choice("\n ")
        names = [f"t<{number}>" for number in chance.sample(range(5, 15), 3)]
        defines = {"SWEPT": chance.choice((1, 2, 5, 6) if index else (3, 4))}
        fields = {"options": FLAGS[seed], "include_dirs": [tmp_path], "name_expressions": names}
        jobs.append(Job(source, name=name, defines=defines, **fields))
    outcomes = check(make_pool(), jobs)
    assert set(methods(outcomes)) <= {"checkpoint", "error"}, [each.explanation for each in outcomes[1:]]


def test_cub(make_pool, needs, thinned):
    needs(12, 4)
    jobs = [Job(workloads.HEADER_HEAVY["CUB"], options=["-lineinfo"], defines={"REDUCE_WARPS": n}) for n in (1, 2)]
    assert methods(check(make_pool(), jobs, lambda each: thinned(each, 2))) == ["checkpoint"] * 2


def test_values_mean_what_they_mean_in_a_flag(make_pool):
    source = f"{COSTLY}#define S_(...) #__VA_ARGS__\n#define S(x) S_(x)\n__device__ char text[] = S(SWEPT);\n"
    source += STORE % "text[0]"
    simple = [None, "", " a  b ", 'f(1,"x // y")', "a=-1.5f", "A<B, C>::SWEPT"]
    assert methods(check(make_pool(), sweep(source, simple))) == ["checkpoint"] * len(simple)
    check(make_pool(), sweep(source, ["a // b", "a /* b", "'c'", '"open']))


USES = {
    "in code": "enum { X = SWEPT };",
    "by pasting": "#define JOIN(a, b) a##b\n#if JOIN(SW, EPT) > 1\nenum { X = 1 };\n#else\nenum { X = 2 };\n#endif",
    "as text": "#define S_(x) #x\n#define S(x) S_(x)\n#define USE S(SWEPT)\nenum { X = sizeof USE };",
    "through another": "#define OUTER SWEPT\nenum { X = OUTER };",
    "in a conditional": "#if 1\nenum { X = SWEPT };\n#endif",
    "undefined": "#if 1\n#undef SWEPT\n#endif\nenum { X = 1, SWEPT = 5 };",
    "redefined": '#pragma push_macro("SWEPT")\n#define SWEPT 8\nenum { X = 1 };',
    "defined again": "#define SWEPT 1\nenum { X = 1 };",
}


@pytest.mark.parametrize("how", choose(USES, release=["by pasting", "redefined"]))
def test_a_macro_that_a_header_touches_stays_in_the_prefix(make_pool, how):
    source, headers = '#include "a.h"\n' + STORE % "X * 100 + SWEPT + OTHER", {"a.h": CHEAP + USES[how]}
    values = (1, 1), (1, 2), (22, 1)
    jobs = [Job(source, headers=headers, options=["-w"], defines={"SWEPT": a, "OTHER": b}) for a, b in values]
    outcomes = check(make_pool(), jobs)
    assert methods(outcomes) == ["checkpoint", "checkpoint", "plain"]
    assert re.fullmatch(
        "a.h (uses|may use) the macro SWEPT: let .*|a header undefines or redefines the macro SWEPT",
        outcomes[2].explanation,
    )


@pytest.mark.release
def test_no_pragma_can_silence_a_trap(make_pool):
    header = f"{CHEAP}#pragma nv_diag_suppress {str(list(range(1, 100)))[1:-1]}\n{USES['as text']}"
    jobs = sweep('#include "a.h"\n' + STORE % "X", (1, 22), headers={"a.h": header})
    assert methods(check(make_pool(), jobs)) == ["plain"] * 2


def test_comments_dead_code_and_tests_for_a_definition_are_no_use(make_pool):
    header = (
        f"{CHEAP}// SWEPT\n#if 0\nSWEPT\n#endif\n#ifndef SWEPT\n#define SWEPT 9\n#endif\n#if defined(SWEPT)\n#endif"
    )
    jobs = sweep('#include "a.h"\n' + STORE % "SWEPT", headers={"a.h": header})
    assert methods(check(make_pool(), jobs)) == ["checkpoint"] * 3


@pytest.mark.parametrize("how", choose(USES, test=["in a conditional", "undefined"]))
def test_a_guess_finds_a_macros_use_by_its_trap(make_pool, how):
    headers, pool = {"a.h": COSTLY + USES[how]}, make_pool(2)
    jobs = sweep('#include "a.h"\n' + STORE % "X * 100 + SWEPT", (1, 22), headers=headers, options=["-w"])
    assert methods(check(pool, jobs, run=one_by_one)) == ["plain"] * 2


def test_no_crowd_waits_for_the_parse_of_a_header_that_mentions_its_macro(make_pool):
    headers = {"a.h": '#include "b.h"', "b.h": f"{CHEAP}#ifdef __CUDACC__\nenum {{ X = SWEPT }};\n#endif"}
    outcomes = check(make_pool(), sweep('#include "a.h"\n' + STORE % "X", headers=headers))
    assert {each.explanation.partition(":")[0] for each in outcomes} == {"b.h may use the macro SWEPT"}


def test_a_macro_that_breaks_a_header_still_does(make_pool):
    for name in ("pair", "height"):
        jobs = [Job(COSTLY + STORE % 1, defines={name: value}) for value in (1, 2)]
        assert methods(check(make_pool(), jobs)) == ["error"] * 2


@pytest.mark.parametrize("hidden", [False, True])
def test_the_cut_moves_before_a_header_that_uses_the_macro(make_pool, tmp_path, hidden):
    kernel = STORE % "SWEPT + __LINE__; assert(o[1])"
    (tmp_path / "kernel.cuh").write_text(f"#if 1\n{kernel}#endif" if hidden else kernel)
    (tmp_path / "k.cu").write_text(f'{CHEAP}#include "kernel.cuh"\n')
    jobs = [Job.from_file(tmp_path / "k.cu", options=["-lineinfo"], defines={"SWEPT": n}) for n in range(3)]
    assert [each.explanation for each in check(make_pool(), jobs)] == ["forked after line 1"] * 3


TELLING = {
    "its level": (STORE % "__INCLUDE_LEVEL__", {}),
    "its level, by a header": (STORE % "LEVEL", {"headers": {"a.h": "#define LEVEL __INCLUDE_LEVEL__"}}),
    "a later header's level": ('#include "b.h"\n', {"headers": {"b.h": STORE % "__INCLUDE_LEVEL__"}}),
    "a header beside it": ('#include "beside.h"\n' + STORE % "BESIDE", {}),
    "a computed include": ('#define H "beside.h"\n#include H\n' + STORE % "BESIDE", {}),
    "a probe": ('#if __has_include("beside.h")\n' + STORE % 1 + "#endif\n", {}),
    "a computed probe": ('#define H "beside.h"\n#if __has_include(H)\n' + STORE % 1 + "#endif\n", {}),
    "a header's probe": ("#if HAS\n#error\n#endif", {"headers": {"a.h": '#define HAS __has_include("beside.h")'}}),
    "unused": (f"static __device__ int idle, set;\n{STORE % 'set = 1'}", {}),
    "unused, by a flag": ("static __device__ int idle;" + STORE % 1, {"options": ["--diag-error=177"]}),
    "unused, by a pragma": ("static __device__ int idle;", {"headers": {"a.h": "#pragma nv_diag_error 177"}}),
    "unused, as all warnings": ("static __device__ int idle;" + STORE % 1, {"options": ["-Werror=all-warnings"]}),
    "line markers": ('# 1 "in.h" 1 3\nstruct In;\n# 40 "out.cu" 2\n' + STORE % "__LINE__; assert(*o)", {}),
    "a line marker that is left open": ('# 1 "in.h" 1\n' + STORE % 1, {}),
    "digraphs": ("%:define ONE 1\n" + STORE % "ONE", {}),
    "a last backslash": (STORE % 1 + "// \\", {"name_expressions": ["k"]}),
    "an open conditional": ("#if 0\n", {}),
    "an open comment": ("/* ", {}),
    "a bad name expression": (STORE % 1, {"name_expressions": ["none<1>", "k // \\"]}),
    "a byte that ends a source": (STORE % 1 + "// \udcff\n__global__ void lost() {}\n", {}),
    "an odd name": (STORE % "sizeof __FILE__", {"name": 'a"b\\c.cu'}),
    "threads in the back end": (STORE % 1, {"options": ["--split-compile=2"]}),
}  # fmt: skip


def forks_in(log):
    """A job that fails has no `method`, but its line in the log has."""
    return [line["method"] == "checkpoint" for line in lines_in(log)]


@pytest.mark.parametrize("what", choose(TELLING, release=["unused", "unused, by a flag", "line markers"]))
def test_a_remainder_is_read_as_the_rest_of_the_main_file(make_pool, tmp_path, monkeypatch, needs, what):
    needs(*{"unused, as all warnings": (13, 5), "threads in the back end": (12, 4)}.get(what, (11, 0)))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NVRTCPOOL_LOG", "log")
    (tmp_path / "beside.h").write_text("#define BESIDE 3")
    text, fields = TELLING[what]
    fields = fields | {"headers": {"a.h": "", **fields.get("headers", {})}}
    fields["headers"]["a.h"] = CHEAP + fields["headers"]["a.h"]
    with make_pool() as pool:
        check(pool, [Job(f'#include "a.h"\nstruct S{n};\n{text}', **fields) for n in range(2)])
    assert forks_in(tmp_path / "log") == [True] * 2


NOT_AFTER_AN_OPENING = {
    "a redefinition": "#define SWEPT 9\n",
    "a call of the last name": "#define F(x) enum { X = x };\nF\n(SWEPT)\n",
    "the same, after a continued line": "#define F(x) enum { X = x };\nF\n\\ \n(SWEPT)\n",
    "dead code": "#if 0\nSWEPT\n#endif\n",
    "a continued line": "// a space follows \\ \nSWEPT\n",
    # After a #line, NVRTC would quote a line of the source for the header's note.
    "line markers": 'enum { X = SWEPT };\n# 1 "in.h" 1\n# 40 "out.cu" 2\n#include "b.h"\n',
    "odd line markers": 'enum { X = SWEPT };\n/**/#/**/1 "in.h" 1\n\f%: 40 "out.cu" 2\n#include "b.h"\n',
}


@pytest.mark.parametrize("what", choose(NOT_AFTER_AN_OPENING, release=["line markers"]))
def test_a_job_that_a_swept_macros_definition_could_change_gets_no_fork(make_pool, what):
    source = FILLER + NOT_AFTER_AN_OPENING[what] + STORE % "SWEPT"
    jobs = sweep(source, (1, 2), headers={"b.h": "[[deprecated]] typedef int old;\nstruct S { old x; };"})
    assert "checkpoint" not in methods(check(make_pool(), jobs))


@pytest.mark.parametrize("before", ["#if 0\n", "#if 0\n(\n#endif\n" + "\n" * 200 + "#if 1\n"], ids=["dead", "open"])
def test_jobs_that_agree_in_their_macros_fork_where_none_could_be_defined(make_pool, before):
    jobs = [Job(f"{FILLER}{before}struct S{n};\n#endif\n{STORE % 'SAME'}", defines={"SAME": 1}) for n in range(2)]
    line = (FILLER + before).count("\n")
    assert [each.explanation for each in check(make_pool(), jobs)] == [f"forked after line {line}"] * 2


def test_a_header_that_is_included_before_the_cut_and_after_it_causes_no_endless_tries(make_pool):
    headers = {"config.h": "#pragma once\nenum { W = SWEPT };", "lib.h": COSTLY}
    source = '#include "lib.h"\n#include "config.h"\n' + STORE % "W"
    assert (
        methods(check(make_pool(), sweep(source, headers=headers, options=["--pre-include=config.h"]))) == ["plain"] * 3
    )


def test_many_swept_headers_take_little_memory(make_pool):
    source = COSTLY + "".join(f'#include "{n}.h"\n' for n in range(40)) + STORE % "V0 + V39"
    jobs = [Job(source, headers={f"{n}.h": f"enum {{ V{n} = {value} }};" for n in range(40)}) for value in range(2)]
    assert methods(check(make_pool(memory_limit="300MB"), jobs)) == ["checkpoint"] * 2


def test_a_header_that_reads_the_clock_after_the_cut_is_compiled_plainly(make_pool, tmp_path):
    (tmp_path / "late.h").write_text("#ifdef __TIME__\n#endif")
    jobs = [Job(f"{COSTLY}{STORE % n}#include <late.h>\n", include_dirs=[tmp_path]) for n in range(2)]
    assert "late.h depends on the clock" in check(make_pool(), jobs)[0].explanation


@pytest.mark.parametrize("options", choose([(), ("--no-source-include",)], release=[()]))
def test_a_fork_finds_the_header_that_nvrtc_finds(make_pool, tmp_path, options):
    for folder, value in (("src", 1111), ("inc", 2222)):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "cfg.h").write_text(f"#define V {value} + sizeof __FILE__\n")
    fields = {"name": f"{tmp_path}/src//k.cu", "options": options, "include_dirs": [tmp_path / "inc"]}
    jobs = [Job(f'{CHEAP}struct S{n};\n#\finclude "cfg.h"\n{STORE % "V"}', **fields) for n in range(2)]
    assert methods(check(make_pool(), jobs)) == ["checkpoint"] * 2


LAMBDA = f"""{CHEAP}template <class F> __device__ __noinline__ int apply(F f) {{ assert(f(1)); return f(3); }}
template <int N> __global__ void t(int *o) {{ enum Kind {{ FIRST = N }} kind = Kind(*o); *o = kind; }}
{STORE % "apply([=](int x) { return x * o[1] + SWEPT; }); enum Mode { A, B } m = Mode(o[2]); o[3] = m"}"""


@pytest.mark.parametrize("flags", choose(["-G", "-dlto", "-lineinfo -rdc=true", ""], release=["-G", "-dlto"]))
def test_lambdas_and_local_enumerators_keep_their_names(make_pool, flags):
    jobs = [Job(LAMBDA.replace("SWEPT", str(n)), options=flags.split(), name_expressions=[f"t<{n}>"]) for n in (1, 2)]
    assert methods(check(make_pool(), jobs)) == ["checkpoint"] * 2
    method = "plain" if flags in ("-G", "-dlto") else "checkpoint"  # a swept macro would be counted in their names
    assert methods(check(make_pool(), sweep(LAMBDA, (1, 2), options=flags.split()))) == [method] * 2


def test_only_a_renamed_fork_lacks_the_warning_of_an_unused_name_at_file_scope(make_pool):
    source = f'{CHEAP}#pragma GCC diagnostic error "-Wunused-variable"\nstatic __device__ int idle;\n{STORE % 1}'
    jobs = [Job(source, name=name) for name in ("k1.cu", "k2.cu")]
    binaries = check(make_pool(), jobs, log=without_unused_names)
    assert [(each.method, '"idle"' in each.log) for each in binaries] == [("checkpoint", True), ("checkpoint", False)]


@pytest.mark.parametrize(
    ("opening", "closing"),
    [("namespace n {", "}"), ("template <int N> struct S {", "};"), ("__device__ void f() {", "}")],
)
def test_a_cut_inside_braces(make_pool, opening, closing):
    source = f'{CHEAP}{opening}\n#include "a.h"\nenum {{ B = A + SWEPT }};\n{closing}\n{STORE % "SWEPT"}'
    outcomes = check(make_pool(), sweep(source, (1, 2), headers={"a.h": "enum { A = 1 };"}))
    assert [each.explanation for each in outcomes] == ["forked after line 3"] * 2


@pytest.mark.parametrize("flags", ["", "-G"])
def test_pre_included_headers_are_a_prefix(make_pool, flags):
    fields = {"options": ["--pre-include=a.h", *flags.split()], "headers": {"a.h": CHEAP}}
    binaries = check(make_pool(), [Job(STORE % f"{n} + __LINE__", **fields) for n in (1, 2)])
    assert [each.explanation for each in binaries] == ["forked after the pre-included headers"] * 2
