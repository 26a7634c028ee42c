"""The ways in which two jobs can differ, and the call of NVRTC that each job stands for.

A case is a dict of settings: the fields of `Job`, those of the pool with "pool." before them, the working directory,
and the parts of the source. "packed" is the case that a compatible pack holds.
"{root}" stands for a folder with two projects, `a` and `b`, whose cfg.h differ.
"""

from typing import NamedTuple

import nvrtcpool
from direct import locate
from nvrtcpool._cuda.toolkit import STD_HEADERS
from support import ARCH, COSTLY, CRASH

INCLUDES = {
    "none": "",
    "in the prefix": '#include "cfg.h"\n#include <own.h>\n#include <shared.h>\n',
    # No cut is tried after an include that is spelled so.
    "in the remainder": '#include <own.h>\n#include <shared.h>\n#ifndef CURED\n%:include "cfg.h"\n#endif\n',
}
# What a generator puts around the includes and the kernel.
SHAPES = {
    "bare": "{}{}",
    "a banner": "// generated\n{}{}",
    "a longer banner": "/* generated\n   anew */\n\n{}{}",
    "an alias": "typedef float Real;\n{}{}",
    "a guard": "#ifndef K_CUH\n#define K_CUH\n{}{}#endif\n",
    "only for NVRTC": "#ifdef __CUDACC_RTC__\n{}#endif\n{}",
}
KERNEL = """
#ifndef VALUE
#define VALUE 7
#endif
#ifndef OWN
#define OWN SHARED
#endif
#ifndef SHARED
#define SHARED 0
#endif
#define ALL VALUE + OWN * 100 + SHARED * 1000 + MACRO * 10000
template <int N> __global__ void t(int *o) { *o = N; }
extern "C" __global__ void k(float *o) { o[0] = VALUE + OWN * 100 + SHARED * 1000 + MACRO / o[1]; %s }
#ifdef CURED
__device__ int cured = 1;
#endif
"""
BODIES = {
    "plain": "",
    "asserts": "assert(o[2]);",
    "has its name in a symbol": "}\nnamespace { __device__ int hidden; }\n__global__ void j() { hidden++;",
    "counts its path": "o[2] = sizeof __FILE__;",
    # These two fail, each with a message that shows the values of the macros.
    "has an error": "}\ntemplate <int> struct S; template <int N> struct U { S<N> s; };\nU<ALL> u; void j() {",
    "has a bad asm": 'asm volatile("bad%0;" :: "n"(ALL));',
    "probes": "\n#if __has_include(<stdint.h>)\no[2] = 1;\n#endif\n",
}
FAILING = "has an error", "has a bad asm"
# Half a second and 250 MiB, unless a fallback leaves it out.
HEAVY = (
    "#define S0(n) struct s##n { int a, b; };\n"
    + "".join(f"#define S{n + 1}(n) {' '.join(f'S{n}(n##{digit})' for digit in range(10))}\n" for n in range(4))
    + "#ifndef CURED\nS4(0) S4(1)\n#endif\n"
)
CURE = ("-DCURED",)
SHORT, SMALL = 0.2, "190MiB"

CRASHING = CRASH.replace(" k(", " crash(")

# The cfg.h in each folder. a/src has none at first, so that one can come to shadow the others.
HEADERS = {
    **{
        folder: f"#define VALUE {n}\n"
        for n, folder in enumerate(("a/inc", "a/common", "b/src", "b/inc", "b/common"), 10)
    },
    "a/telling": "enum { LENGTH = sizeof __FILE__ };\n#define VALUE LENGTH\n",
    "a/crashing": CRASHING,
}
EDITS = ["#define VALUE 1\n", "#define VALUE 2\n", "#error no\n", *HEADERS.values()]

USUAL = {
    "directory": "{root}/a",
    "includes": "in the prefix",
    "costly": False,
    "shape": "bare",
    "heavy": 0,
    "body": "plain",
    "name": "{root}/a/src/k.cu",
    "defines": {"MACRO": 3},
    "include_dirs": ("{root}/a/inc",),
    "headers": {"own.h": "#define OWN 1"},
    "pool.workers": 1,  # so that two jobs are enough for a checkpoint
    "pool.arch": ARCH,
    "pool.include_dirs": ("{root}/a/common",),
    "pool.headers": {"shared.h": "#define SHARED 1"},
}


class Difference(NamedTuple):
    setting: str
    values: tuple
    shows_with: dict = {}  # noqa: RUF012  the other settings under which the values give different answers

    @property
    def is_limit(self):
        return "heavy" in self.shows_with


_FILES = {"includes": "in the prefix"}
_COUNTS = {"body": "counts its path"}
_RELATIVE = _FILES | {"name": "src/k.cu", "include_dirs": ("inc",)}
_FOLDERS = _FILES | {"name": "k.cu"}  # with no header beside the source
_CRASHES = {"includes": "in the remainder", "name": "k.cu", "include_dirs": ("{root}/a/crashing",)}
_RESCUED = {"heavy": 1, "costly": False, "pool.fallbacks": (CURE,)}

DIFFERENCES = {
    "job": [
        Difference("body", ("plain", "asserts", "counts its path")),
        Difference("shape", ("bare", "a banner", "a longer banner"), {"body": "asserts", "costly": True}),
        Difference("arch", (None, "sm_80", "compute_90")),
        Difference("options", ((), ("--prec-div=false",), ("-G",))),
        Difference("defines", ({"MACRO": 3}, {"MACRO": 5}, {"MACRO": 6})),
        Difference("headers", ({"own.h": "#define OWN 1"}, {"own.h": "#define OWN 2"}), _FILES),
        Difference("name_expressions", ((), ("t<1>",), ("t<2>",))),
        Difference("timeout", (SHORT, 100), _RESCUED),
        Difference("std_headers", (False, True), {"body": "probes"}),
        Difference("tag", (1, 2)),
    ],
    "pool": [
        Difference("pool.workers", (1, 2)),
        Difference("pool.arch", (ARCH, "sm_80")),
        Difference("pool.options", ((), ("--ftz=true",))),
        Difference("pool.headers", ({"shared.h": "#define SHARED 1"}, {"shared.h": "#define SHARED 2"}), _FILES),
        Difference("pool.timeout", (SHORT, 100), _RESCUED),
        Difference("pool.memory_limit", (SMALL, "auto"), _RESCUED),
        Difference("pool.cache", (True, False)),
        Difference("pool.cache_key", ("cuda", "other")),
        Difference("pool.accelerate", (True, False), {"includes": "none", "costly": False, "options": ()}),
        Difference("pool.nvrtc", (None, "{root}/other_nvrtc")),
        Difference("pool.std_headers", (False, True), {"body": "probes"}),
        Difference("pool.fallbacks", ((), (CURE,)), _CRASHES),
        Difference("pool.packs", ((), ("{root}/usual.pack",))),
        Difference("pool.pack_match", ("exact", "compatible")),
    ],
    "places": [
        Difference("include_dirs", (("{root}/a/inc",), ("{root}/b/inc",), ("{root}/a/crashing",)), _FOLDERS),
        Difference("include_dirs", (("{root}/a/telling",), ("{root}/a/telling//",)), _FOLDERS),
        Difference("pool.include_dirs", (("{root}/a/common",), ("{root}/b/common",)), _FOLDERS | {"include_dirs": ()}),
        Difference("name", ("{root}/a/src/k.cu", "{root}/b/src/k.cu"), _FILES),
        Difference("name", ("{root}/a/src/k.cu", "{root}/a/src/j.cu", "k.cu"), {"body": "asserts"}),
        Difference("name", ("{root}/a/src/k.cu", "{root}/a/src//k.cu", "{root}/a//src/k.cu"), {"body": "asserts"}),
        Difference("name", ("{root}/a/src/k.cu", "{root}/link/src/k.cu", "{root}/b/../a/src/k.cu"), _COUNTS),
        Difference("name", ("k1.cu", "k2.cu", "k10.cu"), {"body": "has its name in a symbol", "costly": True}),
        Difference("name", (f"{'a' * 32}.cu", f"{'b' * 32}.cu"), {"body": "has its name in a symbol"}),
        Difference("directory", ("{root}/a", "{root}/b"), _RELATIVE),
        Difference("directory", ("{root}/a", "{root}/b"), {"options": ("-lineinfo",), "name": "k.cu"}),
    ],
}
# The settings that must change no answer, unless a limit is reached.
NEUTRAL = {"timeout", "tag", *(f"pool.{name}" for name in ("workers", "timeout", "memory_limit", "cache", "cache_key"))}
NEUTRAL |= {"pool.accelerate", "pool.nvrtc", "pool.packs", "pool.pack_match"}
PLACES = {each.setting for each in DIFFERENCES["places"]}

_NOT_OF_A_JOB = {"directory", "includes", "costly", "shape", "heavy", "body", "packed"}


def placed(value, root):
    """The case, or a value of it, with the real folder."""
    if isinstance(value, dict):
        return {name: placed(each, root) for name, each in value.items()}
    if isinstance(value, tuple):
        return tuple(placed(each, root) for each in value)
    return value.replace("{root}", str(root)) if isinstance(value, str) else value


def source_of(case):
    heavy = f"{HEAVY}// {case['heavy']}\n" if case["heavy"] else ""
    includes = COSTLY * case["costly"] + INCLUDES[case["includes"]]
    return SHAPES[case["shape"]].format(includes, heavy + KERNEL % BODIES[case["body"]])


def job_of(case):
    return nvrtcpool.Job(source_of(case), **job_fields(case))


def job_fields(case):
    return {name: value for name, value in case.items() if name not in _NOT_OF_A_JOB and "." not in name}


def pool_fields(case):
    return {name.removeprefix("pool."): value for name, value in case.items() if name.startswith("pool.")}


def call_of(case, more_flags=()):
    """For nvrtc_host.py. It follows the manual, and shares no code with the resolver."""
    job, pool = job_fields(case), pool_fields(case)
    library, toolkit_dirs = locate(pool.get("nvrtc"))
    flags = [*pool.get("options", ()), *job.get("options", ())]
    flags += (f"--include-path={folder}" for folder in (*job["include_dirs"], *pool["include_dirs"]))
    flags += (f"-D{name}={value}" for name, value in job["defines"].items())
    arguments = {
        "source": source_of(case),
        "flags": [*flags, *more_flags],
        "arch": job.get("arch") or pool["arch"],
        "name": job["name"],
        "headers": pool["headers"] | job["headers"],
        "name_expressions": job.get("name_expressions", ()),
    }
    std_headers = job.get("std_headers", pool.get("std_headers", False))
    return case["directory"], (library, (*toolkit_dirs, *[STD_HEADERS] * std_headers)), arguments
