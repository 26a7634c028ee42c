"""The worker's main loop. It compiles on the main thread, the only one whose stack NVRTC can enlarge."""

import os
import select
from collections.abc import Iterator

from . import printed, process, wire
from .compiler import Compiler
from .nvrtc import LibraryError, Nvrtc

_BURST_GAP_SECONDS = 0.25
# A worker that keeps more private memory than this after trimming exits, and the pool starts another when it needs one.
_SWOLLEN = 160 << 20
# Between the jobs of a burst, it is trimmed only above this.
_SWOLLEN_IN_BURST = 512 << 20


def main(library: str, allocation_cap: str) -> None:
    process.prepare(int(allocation_cap))
    try:
        nvrtc = Nvrtc(library)
        hello = wire.Hello(nvrtc.version, nvrtc.architectures(), nvrtc.identity)
    except (OSError, AttributeError, LibraryError) as error:
        _send(wire.Unavailable(str(error)))
        return
    printed.take(2)
    _send(hello)
    _Server(nvrtc).run()


class _Server:
    def __init__(self, nvrtc: Nvrtc) -> None:
        self._compiler = Compiler(nvrtc)
        self._holding: dict[bytes, int] = {}

    def run(self) -> None:
        for request in self._requests():
            _send(wire.Started())
            result = self._answer(request)
            self._report_holdings()
            try:
                _send(result)
            except wire.FrameError as error:
                _send(wire.Result(wire.REPLY_TOO_LARGE, str(error), {}, {}, result.seconds))
            del request, result
            if self._memory() > _SWOLLEN_IN_BURST and self._stays_swollen():
                return

    def _answer(self, request: wire.Message) -> wire.Result:
        if isinstance(request, wire.Compile):
            return self._compiler.compile(request)
        if isinstance(request, wire.Link):
            from .linker import link

            self._compiler.make_room()
            return link(request)
        if isinstance(request, wire.Precompile) and self._compiler.precompiled:
            self._compiler.precompiled.make(request.folder)
        return wire.Result(None, "", {}, {}, 0.0)

    def _requests(self) -> Iterator[wire.Message]:
        """Ends when the pool closes the pipe, or when this worker should make way for a fresh one."""
        decoder = wire.Decoder()
        while True:
            if not _readable(_BURST_GAP_SECONDS) and not decoder.mid_frame:
                os.chdir("/")  # do not keep the user's folder busy
                if self._stays_swollen():
                    return
                while self._holding and not _readable(1):
                    self._report_holdings()
            if not (data := os.read(wire.REQUEST_FD, 1 << 16)):
                return
            yield from decoder.feed(data)

    def _report_holdings(self) -> None:
        if precompiled := self._compiler.precompiled:
            precompiled.expire()
            if (sizes := precompiled.sizes()) != self._holding:
                self._holding = sizes
                _send(wire.Holding(sizes))

    def _memory(self) -> int:
        precompiled = self._compiler.precompiled
        return process.private_memory() - (precompiled.memory if precompiled else 0)

    def _stays_swollen(self) -> bool:
        process.trim()
        return self._memory() > _SWOLLEN


def _readable(timeout: float) -> bool:
    return bool(select.select([wire.REQUEST_FD], [], [], timeout)[0])


def _send(message: wire.Message) -> None:
    data = memoryview(wire.encode(message))
    while data:
        data = data[os.write(wire.REPLY_FD, data) :]
