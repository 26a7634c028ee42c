"""Tries one tiny fork, to learn whether checkpoints are exact with this NVRTC on this system."""

import os
from collections.abc import Callable
from contextlib import nullcontext

from ..common.wire import Compile
from .attempt import attempt
from .cloning import Scout
from .nvrtc import Nvrtc
from .texts import Texts, slots_for

_PREFIX, _REMAINDER = b"template <int N> __global__ void k(int *o) {\n", b'#include "h"\n  *o = V + __LINE__;\n}'
_JOB = Compile(_PREFIX + _REMAINDER, "k.cu", {"h": b"enum { V = 7 }; int unused;"}, ("k<1>",), ("-lineinfo",), (), "/")
_STUB = _JOB._replace(source=_PREFIX, headers={"h": b""}, name_expressions=(*slots_for(["k<1>"]).values(),))


def begin(nvrtc: Nvrtc) -> Callable[[], bool]:
    """Two children compile the job, beside whatever the worker does next. Returns what waits for the verdict."""
    plain, forked = _compile_in_a_child(nvrtc, _JOB), _compile_in_a_child(nvrtc, _STUB)
    return lambda: plain.wait() == forked.wait() != ""


def _compile_in_a_child(nvrtc: Nvrtc, job: Compile) -> Scout:
    def stopped(_: str | None) -> None:
        if not (fork := Scout()).is_child:
            scout.report(fork.wait())  # which adds nothing: the fork goes on below, and reports for itself
        texts.fill(_REMAINDER, _JOB.headers, _JOB.name_expressions)

    if (scout := Scout()).is_child:
        try:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # the worker's capture is in use
            texts = Texts(job, job.headers, stopped)
            done = attempt(nvrtc, job, traced=False, within=texts.guarding if job is _STUB else nullcontext).result
            scout.report("" if done.status else repr((done.log, done.outputs, *done.lowered_names.values())))
        finally:
            os._exit(0)
    return scout
