"""Tries one tiny fork, to learn whether checkpoints are exact with this NVRTC on this system."""

import os

from ..common.wire import Compile
from .attempt import Attempt, attempt
from .cloning import Scout
from .nvrtc import Nvrtc
from .texts import Texts, slots_for

PASSED = "passed"
_KNOWN, _REMAINDER = b"template <int N> __global__ void k(int *o) {\n", b'#include "h"\n  *o = V + __LINE__;\n}'
_HEADERS = {"h": b"enum { V = 1618 }; int unused;"}
_JOB = Compile(_KNOWN + _REMAINDER, "trial.cu", _HEADERS, ("k<1>",), ("-lineinfo",), (), "/")


def begin(nvrtc: Nvrtc) -> Scout:
    """The trial runs in a child, beside whatever the worker does next. It reports `PASSED`, or nothing."""
    scout = Scout()
    if scout.is_child:
        try:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # the worker's capture is in use
            _try(nvrtc, scout)
        finally:
            os._exit(0)
    return scout


def _try(nvrtc: Nvrtc, scout: Scout) -> None:
    forks: list[Scout] = []

    def stopped(_: str | None) -> None:
        forks.append(Scout())
        if not forks[0].is_child:
            scout.report(PASSED if forks[0].wait() == plain.wait() != "" else "")
        texts.fill(_REMAINDER, _HEADERS, _JOB.name_expressions)

    if (plain := Scout()).is_child:
        plain.report(_outcome(attempt(nvrtc, _JOB, traced=False)))
    stub = _JOB._replace(source=_KNOWN, headers={"h": b""}, name_expressions=(slots_for(["k<1>"])["k<1>"],))
    texts = Texts(stub, _HEADERS, stopped)
    done = attempt(nvrtc, stub, traced=False, within=texts.guarding)
    forks[0].report(_outcome(done))


def _outcome(done: Attempt) -> str:
    result = done.result
    return "" if result.status else repr((result.log, result.outputs, *result.lowered_names.values()))
