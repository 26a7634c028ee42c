"""Makes random families of jobs that could share a checkpoint, by crossing all that has ever mattered to one.

In the texts here, `$` becomes a number that is unique in the source, and `@` the job's own number.
"""

import random

from nvrtcpool import Job
from nvrtcpool._checkpoints.outline import PRELUDE_LINES

# Each defines `f$`.
CONSTRUCTS = [
    "static __device__ int count$;\nstatic __device__ __noinline__ int f$(int x) {\n  return count$ += x * @;\n}",
    "__device__ __noinline__ int f$(int x) {\n  static int calls;\n  static __shared__ int s[8];\n"
    "  s[x & 7] = @;\n  return calls += s[0];\n}",
    "namespace {\n__device__ int hidden$;\nstruct Local$ { int a; };\n"
    "__device__ __noinline__ int f$(int x) { return hidden$++ + Local${x}.a + @; }\n}",
    "template <class F> __device__ __noinline__ int apply$(F f) {\n  assert(f(1));\n  return f(@);\n}\n"
    "__device__ int f$(int x) {\n  return apply$([=](int y) {\n    return x * y;\n  });\n}",
    "__device__ int f$(int x) {\n  enum Mode { A, B = @ + 1 } mode = Mode(x);\n  enum { C = 3 } c = C;\n"
    "  return mode + c;\n}",
    "template <class T> __device__ T f$(T x) {\n  enum Step { ONE = 1 } step = Step(x);\n"
    "  return [&] { return step + @; }();\n}",
    '__device__ int f$(int x) {\n  assert(x > @ &&\n         "positive");\n  return __LINE__;\n}',
    '__device__ int f$(int x) {\n  printf("%s %s %d",\n         __FILE__, __PRETTY_FUNCTION__, @);\n'
    "  return x + __INCLUDE_LEVEL__;\n}",
    '__device__ const char text$[] = R"x(\n#include <none>\n/* @ (\n)x";\n'
    "__device__ int f$(int x) { return text$[x]; }",
    "#define TWICE$(x) \\\n  (2 * \\\n   (x))\n/* a comment\n   @ */\n"
    "__device__ int f$(int x) { return TWICE$\n(\nx); }",
    "#if 0\nit's dead (\n@\n#elif 1\n__device__ int f$(int x) {\n  return x + @;\n}\n#else\n#error\n#endif",
    "#pragma pack(push, 1)\nstruct Packet$ {\n  char kind[@ + 1];\n  int length;\n};\n#pragma pack(pop)\n"
    "__device__ int f$(int x) {\n  int sum = 0;\n#pragma unroll 2\n  while (x--) sum += x * sizeof(Packet$);\n"
    "  return sum;\n}",
]
WARNINGS = [
    "static __device__ int idle$;\nstatic __device__ int idler$() { return @; }",
    "static __device__ int only_set$;\n__device__ void set$() {\n  only_set$ = @;\n}",
    "__device__ int warn$() {\n  int unused, set;\n  set = @;\n}",
    "#warning number $",
    "#define AGAIN$ 1\n#define AGAIN$ 2",
    "[[deprecated]] __device__ void old$() {}\n__device__ void new$() {\n  if (false) old$();\n}",
]
ERRORS = [
    "__device__ int bad$() {\n  return nonsense@;\n}",
    'template <int N> struct Check$ {\n  static_assert(N != 1, "one");\n};\nCheck$<@> *make$(Check$<@>);',
    "struct Twice$;\nunion Twice$;",
    "#pragma nv_diag_error 177\nstatic __device__ int strict$;",
    "#define SWEPT 9",
]
MARKERS = ["#line 900", '#line 7 "other.cu"', '# 1 "in$.h" 1 3 4\nstruct In$;\n# 40 "out.cu" 2', '# 5 "marked.h"']
ENDINGS = ["// \\", "/* open", "#if 1", "#if 0", "namespace open {", 'auto s = R"(', "assert(", "// \udcff\nlost", "\\"]
FLAGS = [
    *("-G", "-G", "-dlto", "-dlto", "-lineinfo", "-lineinfo", "-rdc=true", "-Werror=all-warnings", "--diag-error=177"),
    *("--use_fast_math", "-std=c++20", "-default-device", "-brief-diag=true", "-Xptxas=-v", "-Wreorder", "-w"),
]
FILLER = "// ;\n" * PRELUDE_LINES  # which passes for a prelude
TEMPLATE = """template <int N> __global__ void named(int *o) {
  enum Kind { FIRST = N } kind = Kind(*o);
  *o = [=] { return kind + N; }();
}"""


def family(seed, size=3):
    """The jobs share their text up to a random line, or else only up to their includes."""
    chance, numbers = random.Random(seed), iter(range(1000))

    def sometimes(odds):
        return chance.random() < odds

    def pieces(count, *extras):
        """Some constructs among the extras, and the sum of their values."""
        chosen = [(text, next(numbers)) for text in (*chance.sample(CONSTRUCTS, count), *extras)]
        chance.shuffle(chosen)
        calls = "".join(f" + f{number}(*o)" for text, number in chosen if text in CONSTRUCTS)
        return "\n".join(text.replace("$", str(number)) for text, number in chosen) + "\n", calls

    def some(texts, odds):
        return chance.sample(texts, sometimes(odds))

    flags = list(dict.fromkeys(chance.sample(FLAGS, chance.randrange(3))))
    is_limited = bool({"-G", "-dlto", "-Wreorder"} & set(flags))  # then jobs that differ early share nothing
    differs = {part for part in ("flag", "define", "alias", "banner") if sometimes(0.05 if is_limited else 0.3)}
    name = chance.choice(["k.cu"] * (18 if is_limited else 3) + ["k@.cu", "in@/k.cu", "a/b/k@.cu"])
    config = chance.choice(["", "", "", "by the source", "by the source", "by a header"])
    expressions = chance.choice([[], [], ["named<7>"], ["named<@>", "named< 1@ >"], ["named<@> // é", "k"]])
    expressions += some(["nonsense<@>"], 0.05)

    library, library_calls = pieces(2, *some(WARNINGS, 0.3), *some(MARKERS, 0.2))
    library = "#pragma once\n" + library.replace("@", "0") + '#include "config.h"\n' * (config == "by a header")
    own_config, config_calls = pieces(1, *some(WARNINGS, 0.3), *some(MARKERS, 0.2)) if config else ("", "")
    head = "// job @\n" * ("banner" in differs) + "#define TOP %s\n" % ("@" if "define" in differs else 5)
    head += "typedef TYPE X;\n" * ("alias" in differs) + '#include "library.h"\n'
    body, calls = pieces(4, *some(WARNINGS, 0.6), *some(ERRORS, 0.2), *some(MARKERS, 0.3))
    kernel = f'extern "C" __global__ void k(int *o) {{\n  *o = SWEPT + TOP{library_calls}{config_calls}{calls};\n}}'
    lines = f"{body}{TEMPLATE}\n".splitlines(keepends=True)
    cut = chance.randrange(len(lines)) if sometimes(0.7) else None
    filler = FILLER + "// ;\n" * chance.randrange(500, 1300) * sometimes(0.3)  # beyond 1,024 lines, cuts are sparse
    shared = "" if cut is None else filler + "".join(lines[:cut]).replace("@", "0")
    rest = "".join(lines[cut:]) + '#include "config.h"\n' * (config == "by the source") + kernel
    rest += chance.choice(["", "\n", "\n", *("\n" + each for each in some(ENDINGS, 0.4))])
    head = "\f\n" * sometimes(0.1) + head  # which keeps the rest from being read closely

    def job(number):
        def own(text):
            return text.replace("@", str(number)).replace("TYPE", ("char", "float", "long")[number % 3])

        source = own(head).replace("//", "//\n" * number + "//") + shared + " " * number + own(rest)
        return Job(
            source,
            name=own(name),
            headers={"library.h": library, "config.h": own(own_config)},
            options=flags,
            defines={"SWEPT": number if "flag" in differs else 4},
            name_expressions=list(map(own, expressions)),
        )

    return [job(number) for number in range(size)]
