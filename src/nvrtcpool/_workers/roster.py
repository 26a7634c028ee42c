"""The set of worker processes: starting, polling, pausing and burying them. It knows nothing of the queue."""

import select
import signal
import time
from collections.abc import Iterator
from dataclasses import dataclass

from nvrtcpool_worker.printed import readable

from .._errors import Error, NvrtcUnavailable, WorkerStartError
from .._machine import worker_python
from .._toolkit import INSTALL_NVRTC
from .memory import MemoryLimit
from .process import Process
from .program import Program
from .worker import Fault, Worker

# How long to hold back a verdict until the process is gone: for its exit status, or else just for tidiness.
_WAIT_FOR_STATUS_SECONDS = 5.0
_WAIT_FOR_EXIT_SECONDS = 0.03
_WAIT_FOR_STOP_SECONDS = 2.0


@dataclass(eq=False)
class Grave:
    worker: Worker
    fault: Fault
    seconds: float  # of compiling
    report_by: float | None  # None once it has been reported


class Roster:
    def __init__(self, library: str, limit: MemoryLimit, program: Program) -> None:
        self._library, self._limit, self._program = library, limit, program
        self._python = ""
        self._poll = select.poll()  # unlike select it takes any descriptor, and unlike epoll a fork does not share it
        self._by_descriptor: dict[int, Worker] = {}
        self._graves: list[Grave] = []
        self._paused_at: float | None = None
        self._time_paused = 0.0
        self.live: list[Worker] = []

    @property
    def paused(self) -> bool:
        return self._paused_at is not None

    @property
    def burying(self) -> bool:
        return bool(self._graves)

    def now(self) -> float:
        return (self._paused_at or time.monotonic()) - self._time_paused

    def listen(self, descriptor: int) -> None:
        self._poll.register(descriptor, select.POLLIN)

    def spawn(self) -> Worker:
        self._python = worker_python()
        try:
            process = Process(self._python, self._program, (self._library, str(self._limit.allocation_cap)))
        except (OSError, ValueError, MemoryError) as error:
            raise WorkerStartError(f"cannot start a worker with {self._python!r}: {error}. {_CURE}") from None
        worker = Worker(process, self.now())
        self.live.append(worker)
        self._by_descriptor[process.replies] = worker
        self.listen(process.replies)
        return worker

    def start_error(self, worker: Worker, how: str) -> Error:
        """The error for a worker that died before its hello."""
        if worker.unavailable is not None:
            return NvrtcUnavailable(
                f"cannot load {self._library} as NVRTC: {worker.unavailable}. Set NVRTC_PATH to a working libnvrtc.so, "
                f"or {INSTALL_NVRTC}"
            )
        output = readable(worker.process.take_printed()[-2000:])
        return WorkerStartError(f"the worker {self._python!r} {how} before it was ready. {_CURE}\n{output}".rstrip())

    def watch_output(self, worker: Worker) -> None:
        """Asks to hear of room in the worker's pipe for as long as it has something to send."""
        descriptor = worker.process.requests
        if worker.sending and worker in self.live:
            self._by_descriptor[descriptor] = worker
            self._poll.register(descriptor, select.POLLOUT)
        elif self._by_descriptor.pop(descriptor, None):
            self._poll.unregister(descriptor)

    def poll(self, timeout: float | None) -> list[tuple[Worker | None, int]]:
        events = self._poll.poll(None if timeout is None else timeout * 1000)
        return [(self._by_descriptor.get(descriptor), descriptor) for descriptor, _ in events]

    def kill(self, worker: Worker, fault: Fault) -> None:
        """SIGKILL is the only prompt way to stop NVRTC. Reaping a large process is slow, so that comes later."""
        worker.process.send_signal(signal.SIGKILL)
        self.live.remove(worker)
        self.watch_output(worker)
        del self._by_descriptor[worker.process.replies]
        self._poll.unregister(worker.process.replies)
        seconds = 0.0 if worker.started is None else self.now() - worker.started
        patience = _WAIT_FOR_EXIT_SECONDS if fault.detail else _WAIT_FOR_STATUS_SECONDS
        self._graves.append(Grave(worker, fault, seconds, time.monotonic() + patience))

    def deaths(self) -> Iterator[Grave]:
        """Reaps, and yields each death once."""
        for grave in list(self._graves):
            gone = grave.worker.process.reap()
            if grave.report_by is not None and (gone or time.monotonic() > grave.report_by):
                grave.report_by = None
                yield grave
            if gone:
                self._graves.remove(grave)
                grave.worker.process.close()

    def pause(self) -> None:
        """Returns when every worker has stopped. A signal is only a request."""
        if self.paused:
            return
        self._paused_at = time.monotonic()
        for worker in self.live:
            worker.process.send_signal(signal.SIGSTOP)
        for worker in (*self.live, *(grave.worker for grave in self._graves)):
            while worker.process.state() not in (b"T", b"t", b"Z", b""):
                if time.monotonic() > self._paused_at + _WAIT_FOR_STOP_SECONDS:
                    return
                time.sleep(0.0001)

    def resume(self) -> None:
        if self._paused_at is not None:
            self._time_paused += time.monotonic() - self._paused_at
            self._paused_at = None
            for worker in self.live:
                worker.process.send_signal(signal.SIGCONT)

    def kill_all(self) -> None:
        for worker in list(self.live):
            self.kill(worker, Fault())
        while self._graves:
            process = self._graves.pop().worker.process
            process.reap(block=True)
            process.close()


_CURE = (
    "If that is not a Python 3.10 or later, set NVRTCPOOL_PYTHON to one; otherwise the machine may be short of "
    "memory, processes or file descriptors."
)
