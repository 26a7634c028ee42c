"""Which jobs may share a worker.

Some flags change what a process makes of later jobs: -G, --restrict, --Ofast-compile=mid and max, and
--optimization-info are known to. No list of them can be complete, so the lists here are of the others. A test shows
for each of them that it leaves nothing behind. Jobs with any further flags share a worker only if those are equal.
"""

from collections.abc import Sequence

from nvrtcpool_worker.flags import Flag

PLAIN = "plain"

_OF_PTXAS = (
    *("opt-level", "generate-line-info", "verbose", "maxrregcount", "device-function-maxrregcount", "maxntid"),
    *("minnctapersm", "override-directive-values", "def-load-cache", "def-store-cache", "force-load-cache"),
    *("force-store-cache", "allow-expensive-optimizations", "disable-optimizer-constants", "dont-merge-basicblocks"),
    *("compile-only", "position-independent-code", "preserve-relocs", "return-at-end", "make-errors-visible-at-exit"),
    *("disable-warnings", "warning-as-error", "warn-on-double-precision-use", "warn-on-local-memory-usage"),
    *("warn-on-spills", "suppress-stack-size-warning", "entry", "gpu-name"),
)
CLEAN = frozenset(
    {
        *("gpu-architecture", "define-macro", "undefine-macro", "include-path", "pre-include", "std", "minimal"),
        *("use_fast_math", "ftz", "prec-div", "prec-sqrt", "fmad", "extra-device-vectorization", "maxrregcount"),
        *("relocatable-device-code", "device-c", "device-w", "extensible-whole-program", "dlink-time-opt", "dopt"),
        *("generate-line-info", "no-source-include", "jump-table-density", "device-stack-protector", "frandom-seed"),
        *("device-as-default-execution-space", "device-int128", "builtin-move-forward", "builtin-initializer-list"),
        *("disable-warnings", "warning-as-error", "diag-error", "diag-warn", "diag-suppress", "brief-diagnostics"),
        *("no-cache", "Ofast-compile=0", "Ofast-compile=min"),
        *(f"ptxas:{name}" for name in _OF_PTXAS),
    }
)
# nvJitLink is a library of its own, with its own state.
CLEAN_IN_LINKS = frozenset(
    {
        *("gpu-architecture", "lto", "ftz", "prec-div", "prec-sqrt", "fma", "maxrregcount", "generate-line-info"),
        *(f"ptxas:{name}" for name in _OF_PTXAS),
    }
)
# Beside -G these choose another pipeline, which the flags of an earlier job could have altered.
_PIPELINES = {"dopt", "dlink-time-opt", "lto"}
# A precompiled header can be used only by the process that made it.
_OWN_PCH = {"create-pch", "use-pch", "pch-dir", "pch-verbose", "pch-messages", "instantiate-templates-in-pch"}


def lane(flags: Sequence[Flag], clean: frozenset[str] = CLEAN) -> str:
    marks = ["pch" if flag.name in _OWN_PCH else _mark(flag) for flag in flags if not _is_clean(flag, clean)]
    if not marks:
        return PLAIN
    return " ".join(sorted({*marks, *(flag.name for flag in flags if flag.name in _PIPELINES)}))


def _is_clean(flag: Flag, clean: frozenset[str]) -> bool:
    hides_more = flag.name.startswith("ptxas:") and "-" in flag.value  # as -Xptxas=-O3,-g does
    return (flag.name in clean or _mark(flag) in clean) and not hides_more


def _mark(flag: Flag) -> str:
    return f"{flag.name}={flag.value}"
