"""Tries one tiny fork, to learn whether checkpoints are exact with this NVRTC on this system."""

import os

from ..common.wire import Compile
from .attempt import attempt
from .cloning import Scout
from .nvrtc import Nvrtc
from .texts import Texts, slots_for

_PREFIX, _REMAINDER = b"template <int N> __global__ void k(int *o) {\n", b'#include "h"\n  *o = V + __LINE__;\n}'
_JOB = Compile(_PREFIX + _REMAINDER, "k.cu", {"h": b"enum { V = 7 }; int unused;"}, ("k<1>",), ("-lineinfo",), (), "/")
_STUB = _JOB._replace(source=_PREFIX, headers={"h": b""}, name_expressions=(*slots_for(["k<1>"]).values(),))


def begin(nvrtc: Nvrtc) -> Scout:
    """The trial runs in a child, beside whatever the worker does next. Its report is empty unless it has passed."""

    def stopped(_: str | None) -> None:
        if not (fork := Scout()).is_child:
            scout.report(fork.wait())  # which adds nothing: the fork goes on below, and reports for itself
        texts.fill(_REMAINDER, _JOB.headers, _JOB.name_expressions)

    if (scout := Scout()).is_child:
        try:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # the worker's capture is in use
            plain, texts = attempt(nvrtc, _JOB, traced=False).result, Texts(_STUB, _JOB.headers, stopped)
            forked = attempt(nvrtc, _STUB, traced=False, within=texts.guarding).result
            ours, theirs = ((each.log, each.outputs, *each.lowered_names.values()) for each in (forked, plain))
            scout.report("passed" if plain.outputs and ours == theirs else "")
        finally:
            os._exit(0)
    return scout
