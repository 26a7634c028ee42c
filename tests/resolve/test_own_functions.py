"""A source's own function never silently loses to a stand-in of the same name, unless it loses under nvcc too."""

import re
import subprocess

import pytest

from nvrtcpool import CompileError, Job

pytestmark = pytest.mark.release

INCLUDES = "#include <cmath>\n#include <cstdlib>\n"
TYPES = """enum { FOUR = 4 };
struct Base { float value; __device__ operator float() const { return value; } };
struct Derived : Base {};
struct View { __device__ View(const char *) {} };
"""
KERNEL = "__global__ void k(double *o, char *s, const char *text, size_t size, float x, short n, Derived derived)"
REFUSAL = r"rename yours|more than one instance of overloaded function"

# The declaration of each own function, and a call that it can take.
OF_STRINGS = {
    "int strlen(const char *)": "strlen(text)",
    "int strlen(char *)": "strlen(s)",
    "template <class T> int strlen(T *)": "strlen(s)",
    "int strncpy(char *, const char *, int)": "strncpy(s, text, 4)",
    "int strchr(const char *, char)": "strchr(text, 'a')",
    "template <class T> int memmove(T *, const T *, size_t)": "memmove(s, text, size)",
}
# C++ would give these calls to the standard function, or finds them ambiguous.
CONTESTED = {
    "template <class T> int strlen(const T *)": "strlen(s)",
    "template <class T> int strlen(T &&)": "strlen(text)",
    "template <class... T> int strcmp(T...)": "strcmp(text, text)",
    "int strlen(const void *)": "strlen(text)",
    "int strlen(View)": "strlen(text)",
    "int strncpy(char *, const char *, int)": "strncpy(s, text, size)",
    "int strncmp(const char *, const char *, unsigned)": "strncmp(text, text, size)",
    "int memcmp(const void *, const void *, int)": "memcmp(s, text, size)",
    "int memmove(void *, const void *, long)": "memmove(s, text, size)",
    "int memchr(const void *, char, size_t)": "memchr(text, 0, size)",
    "int strchr(const char *, char)": "strchr(text, 0)",
    "int strrchr(const char *, long)": "strrchr(text, 0)",
    "template <class T> int strcpy(T *, const T *)": "strcpy(s, text)",
    "template <class T> int strcmp(const T &, const T &)": "strcmp(text, text)",
    "template <class T> int strlen(const volatile T *)": "strlen(text)",
    "template <class T> int memmove(T *, const T *, size_t)": "memmove((void *)s, (const void *)text, size)",
}
OF_MATH = {
    "int abs(const Base &)": "abs(derived)",
    "int sqrt(const Base &)": "sqrt(derived)",
    "int pow(const Base &, int)": "pow(derived, n)",
    "int log2(int)": "log2(FOUR)",
    "int ldexp(int, int)": "ldexp(1, n)",
    "template <class T> int abs(T)": "abs(n)",
    "template <class T> int floor(T)": "floor(n)",
    "template <class T> int isless(T, T)": "isless(x, x)",
    "template <class... T> int isnan(T...)": "isnan(derived)",
    "template <class... T> int fmax(T...)": "fmax(x, x, x)",
    "int fmin(double, double, double)": "fmin(x, x, x)",
    "int hypot(double, double, double, double)": "hypot(x, x, x, x)",
    "int abs(double, double)": "abs(x, x)",
}
# The standard library has an overload that fits better, and nvcc has that overload on the device.
LOSERS = {"template <class T> int sqrt(T)": "sqrt(x)", "int exp(int)": "exp(n)", "int abs(char)": "abs(n)"}


def defined(declaration):
    return declaration.replace("int ", "__device__ int ", 1) + " { return 7777; }\n"


def source_of(declaration, call, *, own_first):
    own, includes = defined(declaration), INCLUDES if declaration in OF_MATH else "#include <cstring>\n"
    start = TYPES + own + includes if own_first else includes + TYPES + own
    return f"{start}using namespace std;\n{KERNEL} {{ *(int *)o = {call}; }}"


@pytest.fixture(autouse=True)
def with_libcudacxx(needs):
    needs(12, 4)


@pytest.mark.parametrize("own_first", [False, pytest.param(True, marks=pytest.mark.full)])
def test_it_wins_the_calls_that_it_fits_as_well(pool, own_first):
    cases = (OF_STRINGS | OF_MATH).items()
    jobs = (Job(source_of(*case, own_first=own_first), std_headers=True, tag=case) for case in cases)
    lost = [(done.job.tag, done.error) for done in pool.map(jobs) if not (done.ok and b"7777" in done.binary.ptx)]
    assert lost == []


@pytest.mark.parametrize("own_first", [False, pytest.param(True, marks=pytest.mark.full)])
def test_a_call_that_it_would_lose_does_not_compile(pool, own_first):
    jobs = (Job(source_of(*case, own_first=own_first), std_headers=True, tag=case) for case in CONTESTED.items())
    assert [done.job.tag for done in pool.map(jobs) if not re.search(REFUSAL, str(done.error))] == []


def test_one_in_an_unnamed_namespace_does_not_silently_lose(pool):
    own = "namespace { __device__ int strncmp(const char *, const char *, int) { return 7777; } }"
    source = f"#include <cstring>\n{TYPES}{own}\n{KERNEL} {{ *(int *)o = strncmp(s, text, %s); }}"
    assert b"7777" in pool.compile(source % "4", std_headers=True).ptx
    with pytest.raises(CompileError, match="rename yours"):
        pool.compile(source % "size", std_headers=True)


def test_a_wrapper_never_calls_itself(pool):
    body = "const char *b) { return strcmp((const char *)a, b); }"
    source = '#include <cstring>\n%s\n__global__ void k(int *o, unsigned char *s) { *o = %s(s, "a"); }'
    extension = f"namespace my {{ using std::strcmp; __device__ int strcmp(const void *a, {body} }}"
    assert b"st.global" in pool.compile(source % (extension, "my::strcmp"), std_headers=True).ptx
    template = f"template <class T> __device__ int strcmp(const T *a, {body}"
    with pytest.raises(CompileError, match=REFUSAL):
        pool.compile(source % (template, "strcmp"), std_headers=True)


@pytest.mark.parametrize("wrapper", ["const unsigned char *text", "Text text"])
def test_one_that_cannot_take_a_standard_call_may_wrap_the_standard_function(pool, wrapper):
    source = f"""#include <cstring>
    struct Text {{ const char *start; __device__ explicit operator const char *() {{ return start; }} }};
    __device__ size_t %s({wrapper}) {{ return 1 + strlen((const char *)text); }}
    extern "C" __global__ void k(size_t *o, {wrapper}) {{ *o = %s(text); }}"""
    own, renamed = (pool.compile(source % (name, name), std_headers=True) for name in ("strlen", "length"))
    assert own.kernels["k"].code_digest == renamed.kernels["k"].code_digest


def test_where_it_loses_it_loses_under_nvcc_too(pool, nvcc, tmp_path):
    own = "".join(map(defined, LOSERS))
    body = "".join(f"((int *)o)[{index}] = {call};" for index, call in enumerate(LOSERS.values()))
    (tmp_path / "k.cu").write_text(source := f"{INCLUDES}{TYPES}{own}using namespace std;\n{KERNEL} {{ {body} }}")
    by_nvcc = subprocess.check_output([nvcc, "-ptx", "--expt-relaxed-constexpr", "-o", "-", "k.cu"], cwd=tmp_path)
    assert b".entry" in by_nvcc and b"7777" not in by_nvcc + pool.compile(source, std_headers=True).ptx


@pytest.mark.parametrize("call", ["std::fmax(x, x, x)", "std::abs(x, x)", "std::hypot(x, x, x, x)"])
def test_no_argument_is_ignored(pool, call):
    with pytest.raises(CompileError, match="no instance of overloaded function"):
        pool.compile(f"{INCLUDES}{TYPES}{KERNEL} {{ *o = {call}; }}", std_headers=True)


def test_string_functions_take_what_the_real_ones_take_and_ignore_the_sources_own(pool):
    source = """__device__ int strncmp(const char *, const char *, unsigned long) { return 7777; }
    #include <string.h>
    struct Buffer { char bytes[8]; unsigned used : 3; __device__ operator char *() { return bytes; } };
    constexpr int COUNT = 2;
    __global__ void k(long *o, Buffer *b) {
      int (*compare)(const char *, const char *) = strcmp;
      *o = compare(*b, "a") + strlen(strcpy(b[1], *b)) + memcmp(b, o, b->used) + memcmp(o, 0, COUNT);
    }"""
    ptx = pool.compile(source, std_headers=True).ptx
    assert b"7777" not in ptx and b"__nvrtcpool" not in ptx
