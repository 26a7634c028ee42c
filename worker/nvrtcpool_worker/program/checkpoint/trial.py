"""Tries one tiny fork, to learn whether checkpoints are exact with this NVRTC on this system."""

import os
from collections.abc import Callable
from contextlib import nullcontext

from ...common.reasons import WhyPlain
from ...common.wire import Compile, Declined
from ..attempt import attempt
from ..nvrtc import Nvrtc
from .cloning import ReportingChild
from .texts import Texts, UnknownLayout, headers_of, slots_for

# Without a kernel that is no template, the symbols would hold the process's id.
_PREFIX = b"__global__ void e() {}\ntemplate <int N> __global__ void k(int *o) {\n"
_REMAINDER, _HEADERS = b'#include "h"\n  *o = V + __LINE__;\n}', {"h": b"enum { V = 7 }; int unused;"}
_JOB = Compile(_PREFIX + _REMAINDER, "k.cu", _HEADERS, ("k<1>",), ("-lineinfo",), (), "/")
_SLOTS = tuple(slots_for(_JOB.name_expressions).values())
_STUB = _JOB._replace(source=_PREFIX, headers=dict.fromkeys(headers_of(_JOB), b""), name_expressions=_SLOTS)
_FAILED = Declined(WhyPlain.UNSUPPORTED("a trial fork did not give NVRTC's own result"), is_final=True)
_LOST = Declined(WhyPlain.CHECKPOINT_LOST("its trial gave no result"), transient=True)


def begin(nvrtc: Nvrtc) -> Callable[[], Declined | None]:
    """Starts the trial, in which two children compile one job, plainly and as a fork.

    Returns a function that waits for both, and gives None if they agree, or else the reason to decline.
    """
    children = _compile_in_a_child(nvrtc, _JOB), _compile_in_a_child(nvrtc, _STUB)
    return lambda: (
        _LOST if "" in (reports := set(map(ReportingChild.wait, children))) else _FAILED if len(reports) > 1 else None
    )


def _compile_in_a_child(nvrtc: Nvrtc, job: Compile) -> ReportingChild:
    """Starts a child that compiles the job and reports its outputs. The stub is stopped, forked and completed."""

    def stopped(_: str | None) -> None:
        if not (fork := ReportingChild()).is_child:
            fork.wait()  # it goes on below, and reports in this child's place
            os._exit(0)
        try:
            texts.fill(_REMAINDER, _JOB)
        except UnknownLayout as error:
            child.report(str(error))

    if (child := ReportingChild()).is_child:
        try:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # the worker's capture is in use
            texts = Texts(job, job.headers, stopped)
            done = attempt(nvrtc, job, traced=False, within=texts.guarding if job is _STUB else nullcontext).result
            child.report(repr(job if done.status else (done.log, done.outputs, *done.lowered_names.values())))
        except UnknownLayout as error:
            child.report(str(error))
        finally:
            os._exit(0)
    return child
