"""The set of worker processes: starting, polling, pausing and reaping them. It knows nothing of the queue."""

import errno
import select
import signal
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from nvrtcpool_worker.common import wire
from nvrtcpool_worker.common.printed import readable

from .._base.errors import Error, NvrtcUnavailable, WorkerStartError
from .._base.loop import Loop
from .._base.threads import unpatched
from .._checkpoints.checkpoint import Checkpoint
from .._cuda.toolkit import INSTALL_NVRTC, Library
from .._resolve.memory import MemoryLimit
from .._system import syscalls
from .._system.machine import worker_python
from .._system.process import Process
from .submission import Cause
from .worker import Fault, Worker, WorkerState

# How long to hold back a verdict until the process is gone: for its exit status, or else just for tidiness.
_WAIT_FOR_STATUS_SECONDS = 5.0
_WAIT_FOR_EXIT_SECONDS = 0.03
_WAIT_FOR_STOP_SECONDS = 2.0
_SHARING_SECONDS = 0.25  # between counts of shared pages


@dataclass(eq=False)
class DyingWorker:
    worker: Worker
    fault: Fault
    state: WorkerState  # in which it was lost
    seconds: float  # of compiling
    report_by: float | None  # None once it has been reported


class WorkerSet:
    def __init__(self, loop: Loop, hear: Callable[[Worker], None], limit: MemoryLimit, cache: Path | None) -> None:
        """`hear` is called with each worker that has something to say."""
        self._loop, self._hear, self._limit, self._cache = loop, hear, limit, cache
        self._python = ""
        self.paused = False
        self._paused_at = self._time_paused = 0.0
        self._shared, self._shared_until = 0, 0.0
        self.reader = syscalls.Reader()
        self.live: list[Worker] = []
        self.dying: list[DyingWorker] = []

    def now(self) -> float:
        return (self._paused_at if self.paused else time.monotonic()) - self._time_paused

    def spawn(self, library: Library) -> Worker:
        self._python, arguments = worker_python(), (str(self._limit.allocation_cap), *library.arguments)
        try:
            process = Process.spawn(self._python, self._cache, arguments)
        except (OSError, ValueError, MemoryError) as error:
            cure = _CURE_FOR_SIZE if getattr(error, "errno", None) == errno.EFBIG else _CURE
            raise WorkerStartError(f"cannot start a worker with {self._python!r}: {error}. {cure}") from None
        return self._add(Worker(process, library, self.now()))

    def fork(self, checkpoint: Checkpoint) -> Worker:
        """Raises OSError."""
        assert checkpoint.worker is not None
        return self._add(Worker(checkpoint.worker.process.fork(), checkpoint.lane.library, self.now(), checkpoint))

    def start_error(self, worker: Worker, how: str) -> Error:
        """The error for a worker that died before its hello."""
        if worker.unavailable is not None:
            return NvrtcUnavailable(
                f"cannot load {worker.lane.library.path} as NVRTC: {worker.unavailable}. Set NVRTC_PATH to a "
                f"working libnvrtc.so, or {INSTALL_NVRTC}"
            )
        output = readable(worker.process.take_printed()[-2000:])
        return WorkerStartError(f"the worker {self._python!r} {how} before it was ready. {_CURE}\n{output}".rstrip())

    def request(self, worker: Worker, request: wire.Request) -> None:
        worker.request(request, self.now())
        self._watch_output(worker)

    def faults(self) -> Iterator[tuple[Worker, Fault]]:
        """The workers that are over a limit. A worker that seems late is heard first, in case this thread was late."""
        now = self.now()
        for worker in list(self.live):
            if worker in self.live and worker.overdue(now):
                if worker.sending:
                    self._send(worker)
                self._hear(worker)
            if worker in self.live and (fault := worker.overdue(now) or worker.stuck(now)):
                yield worker, fault
        if self._limit.allocation_cap:
            usage = {
                each: each.process.memory(self.reader) for each in self.live if each.state is not WorkerState.STARTING
            }
            expendable = [
                each for each in usage if isinstance(each.work, Checkpoint) or (each.origin and not each.work)
            ]
            for worker, detail in self._limit.offenders(usage, expendable, self._counted_twice):
                self._shared_until = 0.0
                yield worker, Fault(Cause.MEMORY, detail)

    def kill(self, worker: Worker, fault: Fault) -> None:
        """SIGKILL is the only prompt way to stop NVRTC. Reaping a large process is slow, so that comes later."""
        worker.process.send_signal(signal.SIGKILL)
        worker.end_span()
        self.live.remove(worker)
        self._loop.unwatch(worker.process.requests)
        self._loop.unwatch(worker.process.replies)
        seconds = worker.seconds(self.now()) if worker.state is WorkerState.WORKING else 0.0
        wait = _WAIT_FOR_EXIT_SECONDS if fault.detail else _WAIT_FOR_STATUS_SECONDS
        self.dying.append(DyingWorker(worker, fault, worker.state, seconds, time.monotonic() + wait))

    def deaths(self) -> Iterator[DyingWorker]:
        """Reaps, and yields each death once."""
        for each in list(self.dying):
            gone = each.worker.reap(self.reader)
            if each.report_by is not None and (gone or time.monotonic() > each.report_by):
                each.report_by = None
                yield each
            if gone:
                self.dying.remove(each)
                each.worker.process.close()

    def pause(self) -> None:
        """Returns when every worker has stopped. A signal is only a request."""
        if self.paused:
            return
        self.paused, self._paused_at = True, time.monotonic()
        # A parked checkpoint is idle anyway. A checkpoint that is being made may have a probe in its group.
        stopping = [worker for worker in self.live if worker.state is not WorkerState.PARKED and worker.process.pid]
        for worker in stopping:
            worker.process.send_signal(signal.SIGSTOP, group=True)
        for worker in (*stopping, *(each.worker for each in self.dying if each.worker.process.pid)):
            while worker.process.state() not in (b"T", b"t", b"Z", b""):
                if time.monotonic() > self._paused_at + _WAIT_FOR_STOP_SECONDS:
                    return
                unpatched(time, "sleep")(0.0001)

    def resume(self) -> None:
        if self.paused:
            self._time_paused += time.monotonic() - self._paused_at
            self.paused = False
            for worker in self.live:
                worker.process.send_signal(signal.SIGCONT, group=True)

    def kill_all(self) -> None:
        for worker in list(self.live):
            self.kill(worker, Fault())
        while self.dying:
            worker = self.dying.pop().worker
            worker.reap(self.reader, block=True)
            worker.process.close()

    def _add(self, worker: Worker) -> Worker:
        self.live.append(worker)
        self._loop.watch(worker.process.replies, select.POLLIN, lambda _: self._hear(worker))
        return worker

    def _send(self, worker: Worker) -> None:
        worker.send(self.now())
        self._watch_output(worker)

    def _watch_output(self, worker: Worker) -> None:
        """Waits for room in the worker's channel for as long as there is something to send."""
        if worker.sending:
            self._loop.watch(worker.process.requests, select.POLLOUT, lambda _: self._send(worker))
        else:
            self._loop.unwatch(worker.process.requests)

    def _counted_twice(self, needed: int) -> int:
        """The bytes by which the workers' sizes overstate their sum. A recent count serves while it is enough."""
        if self._shared < needed or self.now() >= self._shared_until:
            relatives = (each for each in self.live if each.origin or each.state is WorkerState.PARKED)
            self._shared = sum(each.process.others_share() for each in relatives)
            self._shared_until = self.now() + _SHARING_SECONDS
        return self._shared


_CURE = (
    "If that is not a Python 3.10 or later, set NVRTCPOOL_PYTHON to one; otherwise the machine may be short of "
    "memory, processes or file descriptors."
)
_CURE_FOR_SIZE = "Its program does not fit under the limit on the size of a file: raise `ulimit -f` to at least 8 MiB."
