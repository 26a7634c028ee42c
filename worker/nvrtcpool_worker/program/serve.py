"""The worker's main loop. It compiles on the main thread, the only one whose stack NVRTC can enlarge."""

import os

from ..common import capture, environment, wire
from . import channel, system
from .compiler import Compiler
from .nvrtc import LibraryError, Nvrtc

_BURST_GAP_SECONDS = 0.25
# A worker that keeps more private memory than this after trimming exits, and the pool starts another when it needs one.
_SWOLLEN = 160 << 20
# Between the jobs of a burst, it is trimmed only above this.
_SWOLLEN_IN_BURST = 512 << 20


def main(allocation_cap: str, library: str, builtins: str, *variables: str) -> None:
    """The `variables` are names and values in turn."""
    system.prepare(int(allocation_cap))
    environment.adopt(dict(zip(variables[::2], variables[1::2], strict=True)))
    try:
        nvrtc = Nvrtc(library, builtins)
        hello = wire.Hello(nvrtc.version, nvrtc.architectures(), nvrtc.identity)
    except (OSError, AttributeError, LibraryError) as error:
        channel.send(wire.Unavailable(str(error)))
        return
    capture.take(2)
    channel.send(hello)
    compiler = Compiler(nvrtc)
    while (request := _next_request()) is not None and not _has_stale_linker(request):
        channel.send_started()
        answer = _answer(nvrtc, compiler, request)
        channel.send_result(answer)
        if nvrtc.counts_calls and _may_have_counted_calls(answer):
            return
        del request, answer
        if system.holds_more_than(_SWOLLEN_IN_BURST) and _stays_swollen():
            return


def _answer(nvrtc: Nvrtc, compiler: Compiler, request: wire.Message) -> wire.Result | wire.Declined:
    if isinstance(request, wire.Link):
        from .linker import link

        return link(request)
    if isinstance(request, wire.Park):
        from .checkpoint.parking import Checkpoint

        return Checkpoint(nvrtc, request).park()
    assert isinstance(request, wire.Compile)
    return compiler.compile(request)


def _has_stale_linker(request: wire.Message) -> bool:
    """A process cannot load a library anew after an upgrade in place. The pool gives the job to a fresh worker."""
    if not isinstance(request, wire.Link):
        return False
    from .linker import has_been_replaced

    return has_been_replaced(request.library)


def _may_have_counted_calls(answer: wire.Result | wire.Declined) -> bool:
    """Whether NVRTC may have numbered a call. A failure in the assembler leaves no PTX in which to look."""
    if isinstance(answer, wire.Declined):
        return False
    if answer.status:
        return "ptxas" in answer.log
    return any(b"callseq" in output for output in answer.outputs.values())


def _next_request() -> wire.Message | None:
    """None when the pool has closed its end, or when this worker should make way for a fresh one."""
    if not channel.has_request(_BURST_GAP_SECONDS):
        os.chdir("/")  # do not keep the user's folder busy
        if _stays_swollen():
            return None
    return channel.receive()


def _stays_swollen() -> bool:
    system.trim()
    return system.holds_more_than(_SWOLLEN)
