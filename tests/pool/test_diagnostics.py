"""The records that real logs give. `tests/contract.py` has them through a server and Ray."""

import pickle

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nvrtcpool import Diagnostic, Job
from support import COSTLY, direct, lines_in, methods, run_host, run_together

BRIEF = "--brief-diagnostics=true"
BAD_ASM = 'asm volatile("bogus.u32 %0;" :: "r"(*o));'


def kernel(*lines):
    """Its first statement is on line 2."""
    return "\n".join(['extern "C" __global__ void k(int *o) {', *lines, "}\n"])


def diagnostics(pool, source, **fields):
    future = pool.submit(source, **fields)
    return (future.exception() or future.result()).diagnostics


def places(found):
    return [(each.severity, each.stage, each.file, each.line, each.column) for each in found]


@pytest.mark.release
def test_an_error_and_a_warning(pool):
    error, warning = diagnostics(pool, kernel("  int unused;", "\t*o = nope;"))
    at = {"stage": "frontend", "file": "kernel.cu"}
    assert error == Diagnostic(severity="error", message='identifier "nope" is undefined', line=3, column=7, **at)
    unused = 'variable "unused" was declared but never referenced'
    assert warning == Diagnostic(severity="warning", message=unused, line=2, column=7, code=177, **at)
    assert diagnostics(pool, kernel("  int unused;")) == (warning,) == pickle.loads(pickle.dumps((warning,)))
    assert diagnostics(pool, kernel()) == ()


@pytest.mark.release
@pytest.mark.parametrize("options", [[], [BRIEF]])
def test_instantiations_and_candidates_are_notes(pool, options, needs):
    source = """template <class T> __device__ void inner(T t) { t.x(); }
        template <class T> __device__ void outer(T t) { inner(t); }
        __device__ int f(int *);
        __device__ int f(char *);
        __global__ void k() { outer(1); f(1.0); }"""
    overload, member = diagnostics(pool, source, options=options)
    assert (member.line, member.column, overload.line) == (1, None if options else 49, 5)
    assert member.notes == (
        'instantiation of "void inner(T) [with T=int]" at line 2',
        'instantiation of "void outer(T) [with T=int]" at line 5',
    )
    candidates = ['kernel.cu(4): function "f(char *)"', 'kernel.cu(3): function "f(int *)"'] * (needs.version > (12, 1))
    assert [note.partition(" does")[0] for note in overload.notes] == ["argument types are: (double)", *candidates]


@pytest.mark.release
def test_the_other_forms_of_a_compiles_log(pool):
    def forms(source, **fields):
        return [(each.severity, each.stage, each.line, each.message) for each in diagnostics(pool, source, **fields)]

    assert forms("__global__ void k() {") == [("error", "frontend", None, 'expected a "}"')]
    assert forms("\n#error stop") == [("error", "frontend", 2, "#error directive: stop")]
    for options in ([], [BRIEF]):  # the line that counts these two errors begins with a space
        found = diagnostics(pool, "__device__ int a = ;\n#error stop", options=options)
        assert [(each.message, each.notes) for each in found][1:] == [("#error directive: stop", ())]
    assert forms('#pragma message("hi")') == [("remark", "frontend", 1, '#pragma message: "hi"')]
    assert forms("", options=["--nope"]) == [("error", "frontend", None, "unrecognized option --nope found")]
    assert forms(r'static_assert(0, "a\n\nb.cu(3): error: c\n  d");') == [
        ("error", "frontend", 1, 'static assertion failed with "a\n\nb.cu(3): error: c\n  d"')
    ]
    assert forms("__device__ int f();" + kernel("*o = f();")) == [
        ("error", "assembler", None, "Unresolved extern function '_Z1fv'")
    ]
    assert [form[:3] for form in forms("struct S { char c[99999]; };\n__global__ void k(S) {}")] == [
        ("error", "frontend", 2)
    ]
    assert [form[:2] for form in forms(kernel(), options=["-maxrregcount=2"])] == [("warning", "assembler")]
    assert {form[:2] for form in forms(kernel(), options=["-Xptxas=-v"])} == {("remark", "assembler")}
    in_name = diagnostics(pool, "", name_expressions=["nope"])[0]
    assert (in_name.file, in_name.line, in_name.notes) == (None, None, ("in the name expression nope",))


@pytest.mark.release
@pytest.mark.parametrize("option", ["-rdc=true", "-dlto"])
def test_a_links_errors(pool, option):
    def errors(*inputs):
        with pytest.raises(Exception, match="the link for sm_90 failed") as caught:
            pool.link(inputs)
        return [each for each in caught.value.diagnostics if each.severity == "error"]

    sources = "__device__ int f();" + kernel("*o = f();"), "__device__ int f() { return 1; }"
    caller, callee = (pool.compile(source, options=[option]) for source in sources)
    (missing,), (twice,) = errors(caller), errors(caller, callee, callee)
    assert (missing.stage, twice.stage) == ("assembler" if option == "-dlto" else "linker", "linker")
    assert "'_Z1fv'" in missing.message and "ultipl" in twice.message and missing.file is twice.line is None
    linked = pool.link([caller, callee], options=["-verbose", "-time"])
    assert {each.severity for each in linked.diagnostics} == {"remark"}
    (refused,) = errors(pool.compile(kernel("", BAD_ASM), arch="compute_90", options=["-lineinfo"]))
    assert (refused.stage, refused.line) == ("assembler", None) and refused.notes[0].endswith(": bogus.u32 %r1;")


NAMES = st.sampled_from(["k.cu", " my k.cu", "k (copy) [2].cu", "k(7).cu", "c: d.cu", "été.cu", "INFO 1.cu", "ERROR.h"])
FILLERS = st.sampled_from(["\t", " ", "/* é */", "/* 核 🙂 */", "/* ^ */", "*o += 1;", '(void)"a(1): error: b";'])


@pytest.mark.release
@settings(max_examples=60, deadline=None, database=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    name=NAMES,
    place=st.sampled_from(["source", "memory", "disk"]),
    above=st.lists(st.sampled_from(["", "\t", "// é", "*o = 2 + \\"]), max_size=4),
    before=st.lists(FILLERS, max_size=5),
    encoding=st.sampled_from(["utf-8", "latin-1"]),
    newline=st.sampled_from(["\n", "\r\n"]),
    is_brief=st.booleans(),
)
def test_a_planted_error_is_found_where_it_was_planted(
    pool, tmp_path_factory, name, place, above, before, encoding, newline, is_brief
):
    start = "".join(before).encode(encoding, "ignore").decode(encoding)
    text = kernel(*above, "0;" * any(above), f"{start}*o = planted;").replace("\n", newline).encode(encoding)
    job = Job(text, name=name) if place == "source" else Job(f'#include "{name}"', headers={name: text})
    if place == "disk":
        (path := tmp_path_factory.mktemp("a (b)") / name).write_bytes(text)
        job, name = Job(f'#include "{name}"', include_dirs=[path.parent]), str(path)
    for _ in ("compiles", "hits"):
        (error,) = (each for each in diagnostics(pool, job, options=[BRIEF] * is_brief) if "planted" in each.message)
        column = None if is_brief else len(f"{start}*o = ") + 1
        assert places([error]) == [("error", "frontend", name, len(above) + 3, column)]


@pytest.mark.parametrize("fault", ["*o = nope;", BAD_ASM, "*o = 1 / 0;"])
@pytest.mark.parametrize("swept", ["source", "macro", "name"])
def test_a_fork_has_the_records_of_a_plain_compile(make_pool, plain, fault, swept):
    def job(n):
        source = COSTLY + kernel(f"*o = {'N' if swept == 'macro' else n};", fault if n == 2 else "")
        return Job(source, defines={"N": n * (swept == "macro")}, name=f"k{n * (swept == 'name')}.cu")

    *others, last = run_together(make_pool(), list(map(job, range(3))))
    assert "checkpoint" in methods(others)
    expected = diagnostics(plain, job(2))
    assert [each.line for each in expected] == [4]
    assert last.diagnostics == expected


@pytest.mark.release
@pytest.mark.parametrize("options", [[], ["-lineinfo"], ["-G"], ["-rdc=true"]])
def test_an_assemblers_error_quotes_the_ptx_and_gives_the_sources_line(pool, options):
    source = kernel("*o = 1;", BAD_ASM, "o[1] = 2;", 'asm volatile("other;");')
    error = pool.submit(source, options=options).exception()
    assert error.log == direct(source, options).log
    assert places(error.diagnostics) == [("error", "assembler", "kernel.cu", line, None) for line in (3, 5)]
    ptx = direct(source, options, arch="compute_90").ptx.decode().split("\n")
    number = next(number for number, line in enumerate(ptx, 1) if "bogus.u32 %r" in line)
    assert error.diagnostics[0].notes == (f"line {number} of the PTX: {ptx[number - 1].strip()}",)


@pytest.mark.release
def test_the_line_of_an_asm_that_is_inlined_or_lacks_its_semicolon(pool):
    header = f"\n\n__device__ __forceinline__ void f(int *o) {{ {BAD_ASM} }}"
    found = diagnostics(pool, '#include "a b.h"\n' + kernel("f(o);"), headers={"a b.h": header})
    assert places(found) == [("error", "assembler", "a b.h", 3, None)]
    found = diagnostics(pool, kernel('asm volatile("membar.gl");', "", "*o = 2;"))
    assert {(each.line, each.notes[1]) for each in found} == {(2, "the asm before it lacks a semicolon: membar.gl")}
    assert diagnostics(pool, kernel('asm volatile("membar.gl");'))[0].line == 2
    assert (
        diagnostics(pool, kernel('long r; asm volatile("mov.b64 %0, {%1,%1}" : "=l"(r) : "r"(*o));', "*o = r;"))[0].line
        == 2
    )
    (error,) = diagnostics(pool, kernel(r'asm volatile("membar.gl; /* a\nmark */");', 'asm volatile("bogus;");'))
    assert (error.line, len(error.notes)) == (3, 1)


@pytest.mark.release
@pytest.mark.parametrize("options", [[], ["-lineinfo"]])
def test_the_line_of_an_asm_that_is_moved_out_of_a_loop(pool, options):
    moved = [f'asm("add.u32 %0, {n};" : "=r"(r)); o[i] += r;' for n in range(3)]
    found = diagnostics(pool, kernel("for (int r, i = 1, n = *o; i < n; i++) {", *moved, "}"), options=options)
    assert {(each.line, each.notes[0][-2:]) for each in found} == {(3, "0;"), (4, "1;"), (5, "2;")}


def test_equal_statements_each_get_their_own_line(pool):
    assert [each.line for each in diagnostics(pool, kernel(BAD_ASM, "*o += 2;", BAD_ASM))] == [2, 4]
    moved, stays = (f'asm("add.u32 %0, %1;" : "=r"(r) : "r"({value})); o[i] += r;' for value in ("n", "o[i]"))
    found = diagnostics(pool, kernel("for (int r, i = 1, n = *o; i < n; i++) {", stays, moved, "}"))
    assert {each.line for each in found} == {3, 4}


@pytest.mark.parametrize(
    ("unused", "used"),
    [(".reg .f64 t; \\n add.u32 %0, t, 1;", "add.u32 %0, t, 1;"), ("mov.u32 %0, %%t1;", "mov.u32 %0, %%t2;")],
)
def test_an_unused_statement_with_another_fault_is_not_named(pool, unused, used):
    statements = (f'asm("{{\\n{code}\\n}}" : "=r"({name}));' for code, name in ((unused, "r"), (used, "s")))
    assert {
        each.line for each in diagnostics(pool, kernel("int r, s;", *statements, "*o = s;")) if each.severity == "error"
    } == {4}


def test_statements_that_change_places_keep_their_lines(pool):
    stays, moved = 'asm volatile("mov.u32 %0, %%clock3;" : "=r"(r));', 'asm("mov.u32 %0, %%clock4;" : "=r"(s));'
    loop = "#pragma unroll 1", "for (int r, s, i = 1, n = *o; i < n; i++) {", stays, moved, "o[i] = r * s; }"
    assert {(each.line, each.notes[0][-2:]) for each in diagnostics(pool, kernel(*loop))} == {(4, "3;"), (5, "4;")}


def test_the_log_counts_the_compile_that_finds_the_lines_as_other_work(make_pool, log):
    with make_pool() as pool:
        pool.submit(kernel(BAD_ASM)).exception()
    (line,) = lines_in(log)
    (work,) = line["other_work"]
    assert work["what"] == "lines" and work["time"] > line["time"] + line["waited"]


@pytest.mark.parametrize(("spaces", "column"), [(65_000, 65_006), (70_000, None)])
def test_a_caret_that_has_wrapped_round_gives_no_column(pool, spaces, column):
    assert places(diagnostics(pool, kernel(" " * spaces + "*o = y;"))) == [
        ("error", "frontend", "kernel.cu", 2, column)
    ]


@pytest.mark.parametrize("place", ["source", "header"])
def test_the_file_of_an_asm_is_spelled_as_its_line_directive_has_it(pool, tmp_path, monkeypatch, place):
    monkeypatch.chdir(tmp_path)
    for number, name in enumerate(["gen.py", f"{tmp_path}/gen.py", "/elsewhere/gen.py"]):
        (tmp_path / f"{number}.h").write_text(text := f'#line 40 "{name}"\n' + kernel(BAD_ASM))
        found = diagnostics(pool, text if place == "source" else f'#include "{number}.h"')
        assert places(found) == [("error", "assembler", name, 41, None)]


def test_an_asm_in_a_header_of_the_toolkits_is_laid_at_the_users_call(pool):
    start = "#undef __CUDA_ARCH__\n#define __CUDA_ARCH__ 800\n#include <cuda_pipeline_primitives.h>\n"
    (error,) = diagnostics(pool, start + kernel("__pipeline_commit();"), arch="sm_75")
    assert (error.stage, error.file, error.line) == ("assembler", "kernel.cu", 5) and "cp.async" in error.message


def test_a_log_is_not_read_until_its_records_are_asked_for():
    script = """
        from nvrtcpool_worker.common.messages import read
        binary = new_pool().compile("__global__ void k() { int unused; }")
        print(read.cache_info().misses, binary.diagnostics[0].code)
    """
    assert run_host(script) == "0 177"
