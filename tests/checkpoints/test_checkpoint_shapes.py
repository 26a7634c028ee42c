"""Code as generators write it forks, and gives what NVRTC gives in a fresh process."""

import random
from dataclasses import replace

import pytest
from differential import CHEAP, STORE, check, one_by_one
from families import FILLER

from marks import choose
from nvrtcpool import Job
from support import COSTLY, methods, run_together

pytestmark = pytest.mark.release_full

# Its symbols hold the source's name, as CUB's do.
LIBRARY = f"""#pragma once
{CHEAP}namespace {{ __device__ int hidden; template <int N> __global__ void inner(int *o) {{ *o = N; }} }}
static __device__ __noinline__ int helper(int x) {{ assert(x); return x + hidden++; }}
template <class F> __device__ __noinline__ int apply(F f) {{ return f(3); }}
"""
INCLUDE = '#include "library.h"\n'
KERNEL = STORE % "helper(%s) + __LINE__; int unused; assert(o[1]); o[2] = apply([=](int x) { return x * o[3]; })"


def job(source, headers=None, **fields):
    return Job(source, headers={"library.h": LIBRARY, **(headers or {})}, **fields)


def costly(jobs):
    """The same jobs, with a library that is worth a checkpoint."""
    return [replace(each, headers={**each.headers, "library.h": LIBRARY.replace(CHEAP, COSTLY)}) for each in jobs]


def generated_file(n, folder, **fields):
    (path := folder / f"{'x' * n}/k{n}.cu").parent.mkdir()
    path.write_text(INCLUDE + KERNEL % n)
    return Job.from_file(path, headers={"library.h": LIBRARY}, **fields)


TYPES = ["bool", "char", "unsigned long long", "float"]
SHAPES = {
    "a name each": lambda n, _, **more: job(INCLUDE + KERNEL % n, name=f"k{n}.cu", **more),
    "a file each": generated_file,
    "a banner": lambda n, _, **more: job(f"// n = {n}\n" * n + f"/* {n}\n */\n" + INCLUDE + KERNEL % n, **more),
    "aliases between includes": lambda n, _, **more: job(
        f"#include <cuda_fp16.h>\n// {n}\ntypedef {TYPES[n]} X;\n typedef __half Y;\n{INCLUDE}{KERNEL % 'sizeof(X)'}",
        name=f"k{n}.cu",
        **more,
    ),
    "a header in memory": lambda n, _, **more: job(
        f'{INCLUDE}#include "config.h"\n{KERNEL % "get()"}',
        {"config.h": "\n" * n + f"#pragma once\n__device__ int get() {{ assert(hidden); return {n} + __LINE__; }}"},
        **more,
    ),
    "only for NVRTC": lambda n, _, **more: job(
        f"#ifdef __CUDACC_RTC__\n{INCLUDE}enum {{ N = {n} }};\n#else\n#include <cstdio>\n#endif\n{KERNEL % 'N'}", **more
    ),
    "in a conditional": lambda n, _, **more: job(f"#if __CUDA_ARCH__ > 700\n{INCLUDE}#endif\n{KERNEL % n}", **more),
    "a guard": lambda n, _, **more: job(f"#ifndef K_CUH\n#define K_CUH\n{INCLUDE}{KERNEL % n}#endif", **more),
    "a macro's default first": lambda n, _, **more: job(
        f"#ifndef TL\n#define TL 1\n#endif\n{INCLUDE[:-1]} // {n}\n{KERNEL % 'TL'}", defines={"TL": n}, **more
    ),
}
FLAGS = ["", "-lineinfo", "-rdc=true", "-rdc=true -lineinfo", "-G", "-dlto"]


@pytest.mark.parametrize(
    "flags", choose(FLAGS, test=["", "-rdc=true -lineinfo", "-G"], release=["-rdc=true -lineinfo"])
)
@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_forks_where_that_is_exact(make_pool, tmp_path, shape, flags):
    jobs = [SHAPES[shape](n, tmp_path, options=flags.split()) for n in (1, 2, 3)]
    has_line_tables_and_names = "-lineinfo" in flags and len({each.name for each in jobs}) > 1
    differs_early = shape not in ("a header in memory", "only for NVRTC", "in a conditional", "a guard")
    method = "plain" if (flags in ("-G", "-dlto") and differs_early) or has_line_tables_and_names else "checkpoint"
    assert methods(check(make_pool(), jobs)) == [method] * 3


@pytest.mark.release
@pytest.mark.parametrize("options", choose([(), ("-rdc=true",)], test=[()]))
def test_any_name_of_the_same_length_gets_its_own_symbols_and_log(make_pool, options):
    names = ["k00.cu", "k01.cu", "a/k00.cu", "k-2.ii", "k 3.cc", "k444.c", "55.cpp", "kernel", "_7_k00", "k06.cu"]
    jobs = [
        job(INCLUDE + KERNEL % ("nonsense" if name == "k06.cu" else n), name=name, options=options)
        for n, name in enumerate(names)
    ]
    assert methods(check(make_pool(), costly(jobs))) == ["checkpoint"] * 9 + ["error"]
    named = [job(INCLUDE + KERNEL % 1, name=name, name_expressions=["inner<1>", "&hidden"]) for name in names[:2]]
    assert methods(check(make_pool(), named)) == ["checkpoint"] * 2


@pytest.mark.release
def test_jobs_with_line_tables_share_a_checkpoint_only_under_one_name(make_pool):
    header = COSTLY + "static __device__ int square(int x) { return x * x; }"  # PTX lists the bytes of its symbol
    fields = {"headers": {"a.h": header}, "options": ["-lineinfo"]}
    names = ["k0.cu", "k1.cu", "k1.cu", "k1.cu"]
    jobs = [Job('#include "a.h"\n' + STORE % f"square(o[{n}])", name=name, **fields) for n, name in enumerate(names)]
    pool = make_pool()
    assert methods(check(pool, jobs)) == ["plain", *["checkpoint"] * 3]
    (last,) = check(pool, [replace(jobs[0], name="k2.cu")])
    assert last.explanation.endswith("another name, under -lineinfo: give the jobs one name")


def test_the_assemblers_own_line_tables_are_not_renamed_either(make_pool):
    jobs = [job(INCLUDE + KERNEL % n, name=f"k{n}.cu", options=["-Xptxas=-lineinfo", "-rdc=true"]) for n in range(3)]
    assert methods(check(make_pool(), costly(jobs))) == ["checkpoint", "plain", "plain"]


def test_names_of_other_lengths_share_a_checkpoint_unless_the_symbols_hold_them(make_pool, needs):
    needs(12, 9)  # the built-in header of 12.1 leaves such symbols in every program

    def jobs(source):
        return costly(job(source, name=f"{'k' * n}.cu") for n in range(1, 5))

    assert methods(check(make_pool(), jobs(COSTLY + STORE % 1), run=one_by_one))[1:] == ["checkpoint"] * 3
    outcomes = check(make_pool(), jobs(INCLUDE + KERNEL % 1), run=one_by_one)
    assert methods(outcomes) == ["plain"] * 4 and "give the files names of one length" in outcomes[-1].explanation

    mixed = [*jobs(COSTLY + STORE % 2)[:2], *jobs(f"{COSTLY}namespace {{ __device__ int a; }}{STORE % 'a++'}")[2:]]
    assert methods(check(make_pool(), mixed, run=one_by_one))[1:] == ["checkpoint", "plain", "plain"]


AT_LINE = "#if __LINE__ == %d\n#define X 1\n#else\n#define X 2\n#endif\n"
TELLING = {
    "__BASE_FILE__ in a header": ("__device__ char base[] = __BASE_FILE__;", "", STORE % "base[o[1]]"),
    "__BASE_FILE__ in the kernel": ("", "", STORE % "__BASE_FILE__[1]"),
    "a pasted __BASE_FILE__": ("#define J(a, b) a##b", "", STORE % "J(__BASE_, FILE__)[1]"),
    "__FILE__ before the includes": ("", "enum { X = __FILE__[1] };\n", STORE % "X"),
    "__LINE__ before the includes": ("", AT_LINE % 2, STORE % "X"),
    "a macro in an alias": ("", "#define X x[__FILE__[1] + __LINE__]\ntypedef char X;\n", STORE % "sizeof(x)"),
    "__LINE__ after an alias": ("", "typedef int A;\n" + AT_LINE % 3, STORE % "X"),
    "a message about an alias": ("", "typedef int X;\n", "typedef float X;"),
    "a warning before the includes": ("", "#warning early\n", STORE % 1),
    "a macro that is defined again": ("", "#define X 1\n", "#define X 2\n" + STORE % "X"),
    "an error that names a macro's line": ("", "#define X(a) a\n", STORE % "X(1, 2)"),
    "a probe for the source": ('#if __has_include("k1.cu")\n#define X 1\n#else\n#define X 2\n#endif', "", STORE % "X"),
    "an include of itself": ("", "", f'#ifndef ONCE\n#define ONCE\n#include "k1.cu"\n{STORE % 1}#endif\n'),
    "a symbol in the code": ("", "", "__device__ int x_00000000_5_k1_cu_;\n" + STORE % "x_00000000_5_k1_cu_"),
    "unused, by a pragma": ("#pragma nv_diag_error 177", "", "static __device__ int idle;"),
    "a missing header": ("", "", "int a;\n#include <none.h>\n"),
}


@pytest.mark.parametrize("what", choose(TELLING, release=["__BASE_FILE__ in a header", "an include of itself"]))
def test_code_that_can_tell_its_name_or_its_banner_gets_its_own(make_pool, what):
    header, before, after = TELLING[what]
    sources = ("//\n" * n + f'{before}#include "a.h"\n{after}' for n in (1, 2, 3))
    headers = {"a.h": COSTLY + header}
    check(make_pool(), [Job(each, name=f"k{n}.cu", headers=headers) for n, each in enumerate(sources, 1)])


ALIAS_USES = {
    "none": ("", "enum { N = 1 };"),
    "in code": ("", "enum { N = sizeof(X) };"),
    "by pasting": ("", "#define J(a, b) a##b\nenum { N = sizeof(J(X, )) };"),
    "as a cast or a call": ("", "template <class T> __device__ int f(T t) { return X(t) / 2; }\n#define N f(o[1])"),
    "as a template's parameter": ("", "template <int X> struct S { enum { M = X }; }; enum { N = S<2>::M };"),
    "in a macro": ("", "#define N sizeof(X)"),
    "a test for a macro": ("", "#if defined /**/ ( X )\n#define N 1\n#else\n#define N 2\n#endif"),
    "a test in the source": ("#ifndef X\n#define N 1\n#else\n#define N 2\n#endif\n", ""),
    "a macro of its name": ("", "#define X char\n#define N 1"),
    "the removal of such a macro": ("", "#undef X\n#define N 1"),
    "a macro for its type": ("", "#define bool short\n#define float short\n#define N 1"),
    "another alias": ("typedef X N_t;\n", "#define N sizeof(N_t)"),
    "an alias that is dead": ("#ifdef NEVER\ntypedef char N_t;\n#endif\n", "typedef int N_t;\n#define N sizeof(N_t)"),
    "a clash": ("", "struct X;\n#define N 1"),
}


@pytest.mark.parametrize("how", choose(ALIAS_USES, release=["none", "a test for a macro"]))
def test_an_alias_moves_behind_the_includes_only_if_they_cannot_tell(make_pool, how):
    before, header = ALIAS_USES[how]
    sources = (
        f'typedef {each} X;\n{before}#include "a.h"\n{STORE % "N * 10 + sizeof(X)"}' for each in ("bool", "float")
    )
    outcomes = check(make_pool(), [Job(each, headers={"a.h": CHEAP + header}) for each in sources])
    assert (methods(outcomes) == ["checkpoint"] * 2) == (how in ("none", "in a macro", "an alias that is dead"))


def test_a_header_beside_each_file_is_that_files_own(make_pool, tmp_path):
    jobs = []
    for n, folder in enumerate(("common", "a", "b", "c", "d")):
        (tmp_path / folder).mkdir()
        if folder in ("common", "c"):
            (tmp_path / folder / "own.h").write_text(f"{COSTLY}#define OWN {n}\n")
        name, folders = str(tmp_path / folder / "k.cu"), [tmp_path / "common"]
        jobs.append(Job('#include "own.h"\n' + STORE % "OWN", name=name, include_dirs=folders))
    assert methods(check(make_pool(), jobs[1:])) == ["checkpoint", "checkpoint", "plain", "checkpoint"]


BESIDE = {
    "an include": '#include "config.h"\n',
    "a computed include": '#define NAME "config.h"\n#include NAME\n',
    "a probe": "#if HAS\n#define TILE 1\n#else\n#define TILE 2\n#endif\n",
}


@pytest.mark.parametrize("how", choose(BESIDE, release=["a computed include"]))
@pytest.mark.parametrize("folder", ["c0", "c1"])
def test_a_renamed_fork_finds_nothing_beside_another_source(make_pool, tmp_path, how, folder):
    for each in ("c0", "c1", "common"):
        (tmp_path / each).mkdir()
    (tmp_path / folder / "config.h").write_text("#define TILE 1\n")
    if how != "a probe":
        (tmp_path / "common/config.h").write_text("#define TILE 2\n")
    fields = {
        "headers": {"a.h": f'{CHEAP}#define HAS __has_include("config.h")'},
        "include_dirs": [tmp_path / "common"],
    }
    sources = (f'#include "a.h"\nstruct S{n};\n{BESIDE[how]}{STORE % "TILE"}' for n in range(2))
    jobs = [Job(source, name=f"{tmp_path}/c{n}/k.cu", **fields) for n, source in enumerate(sources)]
    assert methods(check(make_pool(), jobs))[1] == "plain"


@pytest.mark.parametrize(("other", "beside"), [("a//k.cu", "a/z"), ("b/k.cu", "b/z.stdh")])
def test_a_folder_is_known_by_its_spelling_and_a_header_by_either_of_its_names(make_pool, tmp_path, other, beside):
    for folder in ("a", "b", "common"):
        (tmp_path / folder).mkdir()
    (tmp_path / "common/z").write_text("enum { V = 1 };")
    (tmp_path / beside).write_text("enum { V = sizeof __FILE__ };")
    source = f'{CHEAP}struct S%d;\n#define Z "z"\n#include Z\n{STORE % "V"}'
    names, folders = ("a/k.cu", other), [tmp_path / "common"]
    jobs = [Job(source % n, name=f"{tmp_path}/{name}", include_dirs=folders) for n, name in enumerate(names)]
    assert methods(check(make_pool(), jobs))[1] == "plain"


def test_sources_in_one_folder_share_the_headers_beside_them(make_pool, tmp_path):
    (tmp_path / "config.inc").write_text("#define TILE 3\n")
    jobs = [job(f'{INCLUDE}#include "config.inc"\n{KERNEL % "TILE"}', name=f"{tmp_path}/k{n}.cu") for n in range(3)]
    assert methods(check(make_pool(), jobs)) == ["checkpoint"] * 3


def test_nvrtcs_bundled_headers_can_be_in_a_checkpoint(make_pool, tmp_path, needs):
    needs(13, 3)
    pool, options = make_pool(), [f"--use-bundled-headers={tmp_path}"]
    pool.compile(STORE % 0, options=options)  # which installs them
    jobs = [Job(f"#include <cuda/std/version>\n{COSTLY}{STORE % n}", options=options) for n in range(2)]
    assert methods(check(pool, jobs)) == ["checkpoint"] * 2


CONFIGS = {
    "included by another header too": ('#include "config.h"\nenum { Y = X };', "#pragma once\nenum { X = %d, Z };"),
    "included twice": ("", "#pragma once\nenum { X = %d, Y };"),
    "with a warning": ("", "#pragma once\n#warning careful\nenum { X = %d, Y };"),
    "with an error": ("", "#pragma once\nenum { X = %d, Y } nonsense nonsense"),
    "with its path": ("", "#pragma once\nenum { X = %d, Y = sizeof __FILE__ };"),
    "with its level": ("", "#pragma once\nenum { X = %d, Y = __INCLUDE_LEVEL__ };"),
    "with an open comment": ("", "#pragma once\nenum { X = %d, Y }; /* "),
    "with an include": ("", '#pragma once\n#include "a.h"\nenum { X = %d, Y };'),
}


@pytest.mark.parametrize("how", choose(CONFIGS, release=["included twice"]))
def test_a_header_in_memory_means_the_same_in_a_fork(make_pool, how):
    library, config = CONFIGS[how]
    source = '#include "a.h"\n#include "config.h"\n#include <config.h>\n' + STORE % "X * 100 + Y"
    library = COSTLY + library if library else CHEAP  # a cut within a header has to pay
    headers = ({"a.h": f"#pragma once\n{library}", "config.h": config % n} for n in range(3))
    outcomes = check(make_pool(), [Job(source, headers=each) for each in headers])
    assert set(methods(outcomes)) <= {"checkpoint", "error"} or how == "included by another header too"


@pytest.mark.parametrize("is_on_disk", [False, True])
def test_a_checkpoint_stops_at_a_header_that_differs_within_its_includes(make_pool, tmp_path, is_on_disk):
    library = COSTLY + '#include "config.h"\nenum { Y = X + 1 };'
    (tmp_path / "a.h").write_text(library)
    headers = [{"config.h": f"enum {{ X = {n} }};"} | ({} if is_on_disk else {"a.h": library}) for n in range(2)]
    jobs = [Job('#include "a.h"\n' + STORE % "Y", headers=each, include_dirs=[tmp_path]) for each in headers]
    # Forks would share their position in a file that is open.
    expected = "another header includes config.h" if is_on_disk else "forked at the header config.h"
    assert check(make_pool(), jobs)[0].explanation == expected


@pytest.mark.release
def test_a_swept_header_may_be_empty(make_pool):
    source = f'{INCLUDE}#include "config.h"\n{STORE % "__LINE__"}'
    assert methods(check(make_pool(), [job(source, {"config.h": text}) for text in ("\n", "")])) == ["checkpoint"] * 2
    headers = ({"a.h": COSTLY + '#include "config.h"', "config.h": text} for text in ("\n", "", "struct Z;"))
    outcomes = check(make_pool(), [Job('#include "a.h"\n' + STORE % 1, headers=each) for each in headers])
    assert methods(outcomes) == ["checkpoint", "plain", "checkpoint"] and "is empty" in outcomes[1].explanation


def test_name_expressions_may_be_long_and_a_job_may_list_them_in_a_header_itself(make_pool):
    jobs = [job(INCLUDE + STORE % n, name_expressions=[f"inner<{' ' * 300_000}{n}>"]) for n in range(2)]
    assert methods(check(make_pool(), jobs)) == ["checkpoint"] * 2
    lists = ({"__nv_name_map": f"#pragma nv_mangled_name inner<{n}>\n"} for n in range(2))
    jobs = [job(INCLUDE + STORE % 1, each, name_expressions=["inner<7>"]) for each in lists]
    assert methods(check(make_pool(), costly(jobs))) == ["checkpoint"] * 2


def test_a_jobs_own_list_of_name_expressions_may_include_a_header(make_pool, tmp_path):
    pool, fields = make_pool(), {"headers": {"__nv_name_map": '#include "z.h"\n'}, "include_dirs": [tmp_path]}
    for value in (1, 2):
        (tmp_path / "z.h").write_text(f"__device__ int z = {value};")
        check(pool, [Job(STORE % 1, **fields)])


PRELUDE = "".join(f"__device__ int helper{n}(int x) {{ return x * {n}; }}\n" for n in range(600))


@pytest.mark.release
@pytest.mark.parametrize(("head", "foot"), [("", ""), (INCLUDE, ""), ("", INCLUDE)])
def test_jobs_that_share_a_pasted_prelude_fork_where_they_first_differ(make_pool, head, foot):
    sources = (f"{head}{PRELUDE}\n{STORE % f'helper{n}(*o)'}{foot}" for n in range(2))
    binaries = check(make_pool(), list(map(job, sources)))
    assert [each.explanation for each in binaries] == [f"forked after line {601 + bool(head)}"] * 2


def test_a_prelude_after_late_includes_is_found(make_pool):
    shared = f'{FILLER[:2000]}#include "a.h"\n{FILLER[:2000]}#include "b.h"\n{PRELUDE}{FILLER}'
    jobs = [Job(shared + STORE % f"helper{n}(*o)", headers={"a.h": "", "b.h": ""}) for n in range(2)]
    (line,) = {int(each.explanation.removeprefix("forked after line ")) for each in check(make_pool(), jobs)}
    assert line > 1400


@pytest.mark.parametrize("foot", ["", INCLUDE])
def test_a_long_prelude_is_cut_near_its_end_and_right_after_its_last_include(make_pool, foot):
    prelude = "".join(f"__device__ int helper{n}(int x,\n  int y) {{ return x * {n}; }}\n" for n in range(1500))
    jobs = [job(f"{prelude}{foot}{STORE % f'helper{n}(*o, TILE)'}", defines={"TILE": n}) for n in range(2)]
    (line,) = {int(each.explanation.removeprefix("forked after line ")) for each in check(make_pool(), jobs)}
    assert line == 3001 if foot else 2500 < line <= 3000 and line % 2 == 0


@pytest.mark.parametrize(
    ("kernel", "line"),
    [
        ("{\n  *o =\n  TILE;\n}", 603),
        ("{\n  *o = max(1,\n  TILE);\n}", 602),
        ("{ /* the size,\n  TILE */ *o = TILE; }", 601),
    ],
)
def test_a_macro_is_swept_up_to_the_last_plain_line_before_its_first_mention(make_pool, kernel, line):
    source = f'{PRELUDE}extern "C" __global__ void k(int *o)\n{kernel}'
    binaries = check(make_pool(), [Job(source, defines={"TILE": n}) for n in range(2)])
    assert [each.explanation for each in binaries] == [f"forked after line {line}"] * 2


def test_a_source_that_cannot_be_read_closely_is_cut_after_its_last_include(make_pool):
    source = f"\f\n{INCLUDE}{KERNEL % 'TILE'}"
    binaries = check(make_pool(), [job(source, defines={"TILE": n}) for n in range(2)])
    assert [each.explanation for each in binaries] == ["forked after line 2"] * 2


@pytest.mark.parametrize("seed", choose(range(8), test=[0], release=[0]))
def test_random_mixtures_of_the_shapes(make_pool, seed):
    chance = random.Random(seed)
    opening, closing = chance.choice(
        [("", ""), ("#ifndef K\n#define K\n", "#endif\n"), ("#if defined(__CUDACC__)\n", "#else\n#error\n#endif")]
    )
    extra = chance.sample(["#pragma once\n", "#define TOP 3\n", "#include <cuda_fp16.h>\n", "#undef LOST\n"], 2)
    options, jobs = chance.choice(FLAGS[:4]).split(), []
    for n in range(8):
        lines = opening, *extra, f"typedef {chance.choice(TYPES)} X;\n", INCLUDE
        lines = [chance.choice(("", "\n", f"// {n}\n", f"/* {n}\n*/ ")) + line for line in lines]
        source = f'{"".join(lines)}#include "config.h"\n{KERNEL % "CONFIG * A + B + sizeof(X)"}{closing}'
        name = chance.choice((f"k{n}.cu", f"sub/k{n}.cu", "k0.cu", f"longer{n}.cu"))
        fields = {"name": name, "options": options, "defines": {"A": chance.randrange(2), "B": n // 4}}
        jobs.append(job(source, {"config.h": f"#define CONFIG {chance.randrange(3)}"}, **fields))
    assert "checkpoint" in methods(check(make_pool(2), costly(jobs), run=chance.choice((one_by_one, run_together))))
