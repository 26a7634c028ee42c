"""The conversation with one worker. Each `now` is the pool's time, which stands still during a pause.

A worker is in one `WorkerState`, and only a message moves it to another. A message that `_TRANSITIONS` does not
list ends the worker. A fork is a worker that opens with `Forked` and serves one job.
"""

import select
import signal
import time
from contextlib import suppress
from enum import IntEnum, auto
from typing import NamedTuple

from nvrtcpool_worker.common import wire

from .._base.threads import unpatched
from .._checkpoints.checkpoint import Checkpoint
from .._cuda.toolkit import Library
from .._system import syscalls
from .._system.process import Process
from .account import Span
from .queue import Lane
from .submission import Cause, Submission

_START_SECONDS = 30  # to say hello, or to take a request
_STALL_SECONDS = 3  # in the middle of a reply
_STOPPED_SECONDS = 1  # stopped by someone else; a job scheduler that resumes us one by one takes less
_LOOK_SECONDS = 0.25  # between looks at whether it is stopped


class WorkerState(IntEnum):
    STARTING = auto()
    IDLE = auto()
    REQUESTED = auto()
    WORKING = auto()  # only now can its death be the job's fault
    PARKED = auto()  # it is a checkpoint


_TRANSITIONS: dict[tuple[WorkerState, type], WorkerState] = {
    (WorkerState.STARTING, wire.Hello): WorkerState.IDLE,
    (WorkerState.STARTING, wire.Forked): WorkerState.IDLE,
    (WorkerState.STARTING, wire.Unavailable): WorkerState.STARTING,
    (WorkerState.IDLE, wire.Prefault): WorkerState.IDLE,
    (WorkerState.IDLE, wire.Compile): WorkerState.REQUESTED,
    (WorkerState.IDLE, wire.Link): WorkerState.REQUESTED,
    (WorkerState.IDLE, wire.Park): WorkerState.REQUESTED,
    (WorkerState.REQUESTED, wire.Started): WorkerState.WORKING,
    (WorkerState.WORKING, wire.Started): WorkerState.WORKING,
    (WorkerState.WORKING, wire.Result): WorkerState.IDLE,
    (WorkerState.WORKING, wire.Declined): WorkerState.IDLE,
    (WorkerState.WORKING, wire.Parked): WorkerState.PARKED,
}


class Fault(NamedTuple):
    """Why a worker must go. Without a `detail`, it has died by itself."""

    cause: Cause = Cause.CRASH
    detail: str = ""
    blameless: bool = False  # the job had no part in it, and should run again
    cpu_seconds: float = 0.0  # of a time-out: how much of it the job really had a core


RETIRED = Fault(detail="it was no longer wanted")


class Lost(Exception):
    def __init__(self, fault: Fault) -> None:
        self.fault = fault


class Worker:
    def __init__(self, process: Process, library: Library, now: float, origin: Checkpoint | None = None) -> None:
        self.process = process
        self.origin = origin  # the checkpoint of which it is a fork
        self.state = WorkerState.STARTING
        self.lane = Lane(library)
        self.hello: wire.Hello | None = origin.worker.hello if origin and origin.worker else None
        self.unavailable: str | None = None
        self.work: Submission | Checkpoint | None = None
        self.span: Span | None = None  # while it has a request
        self.served = 0
        self.began_beside_checkpoints = False
        self._decoder = wire.Decoder()
        self._outgoing, self._sent = b"", 0
        self._started = self._heard = self._looked = now
        self._cpu_at_start = 0.0
        self._stopped_since: float | None = None

    @property
    def is_plain(self) -> bool:
        return not self.origin and not isinstance(self.work, Checkpoint)

    @property
    def sending(self) -> bool:
        return bool(self._outgoing)

    @property
    def needs_watching(self) -> bool:
        return self.state not in (WorkerState.IDLE, WorkerState.PARKED) or self._decoder.mid_frame

    def seconds(self, now: float) -> float:
        """Since it began its last request."""
        return now - self._started

    def request(self, request: wire.Request, now: float) -> None:
        self.state = _TRANSITIONS[self.state, type(request)]
        self._outgoing, self._sent = wire.encode(request), 0
        self._heard = self._looked = now
        self.send(now)

    def end_span(self) -> None:
        if self.span:
            self.span.ended, self.span = time.time(), None

    def send(self, now: float) -> None:
        try:
            count = syscalls.write(self.process.requests, self._outgoing[self._sent : self._sent + syscalls.CHUNK])
        except ConnectionError:  # it is dead, and the end of its replies will say so
            count = len(self._outgoing)
        self._sent += count
        if count:
            self._heard = now
        if self._sent >= len(self._outgoing):
            self._outgoing = b""

    def receive(self, reader: syscalls.Reader, now: float) -> wire.Message | None:
        """Reads what has come, and returns the last message. Raises `Lost` if the worker is dead, or garbled."""
        data = reader.read(self.process.replies)
        if data is None:
            return None
        if not data:
            raise Lost(Fault())
        self._heard, state, message = now, self.state, None
        try:
            for message in self._decoder.feed(data):
                self._accept(message, now)
        except wire.FrameError as error:
            self.state = state
            raise Lost(Fault(detail=f"its reply was garbled: {error}")) from None
        return message

    def overdue(self, now: float) -> Fault | None:
        """The fault, if it has passed its job's time-out or has fallen silent."""
        if self._decoder.mid_frame:
            if now - self._heard > _STALL_SECONDS:
                return Fault(detail="its reply was cut short")
        elif self.work and self.state is WorkerState.WORKING:
            if self.seconds(now) >= self.work.timeout:
                used = self.process.cpu_seconds() - self._cpu_at_start
                return Fault(Cause.TIMEOUT, f"it ran past its timeout of {self.work.timeout:g} s", cpu_seconds=used)
        elif self.needs_watching and now - self._heard > _START_SECONDS:
            return Fault(detail=f"it did not answer within {_START_SECONDS} s")
        return None

    def stuck(self, now: float) -> Fault | None:
        if self.needs_watching and now - self._looked > _LOOK_SECONDS:
            self._looked = now
            self._stopped_since = (self._stopped_since or now) if self.process.state() == b"T" else None
            if self._stopped_since and now - self._stopped_since >= _STOPPED_SECONDS:
                return Fault(detail="something kept stopping it with a signal", blameless=True)
        return None

    def reap(self, reader: syscalls.Reader, *, block: bool = False) -> bool:
        """Whether a killed worker is gone. A fork that had not yet said its id is killed once it has."""
        if self.process.pid is None:
            waiter = unpatched(select, "poll")()
            waiter.register(self.process.replies, select.POLLIN)
            if not waiter.poll(None if block else 0):
                return False
            with suppress(Lost):
                self.receive(reader, 0)
            self.process.send_signal(signal.SIGKILL)
        return self.process.reap(block=block)

    def _accept(self, message: wire.Message, now: float) -> None:
        if not isinstance(message, wire.FromWorker) or (self.state, type(message)) not in _TRANSITIONS:
            raise wire.FrameError(f"{type(message).__name__} came out of turn")
        self.state = _TRANSITIONS[self.state, type(message)]
        match message:
            case wire.Hello():
                self.hello = message
            case wire.Forked(pid):
                self.process.identify(pid)
            case wire.Unavailable(reason):
                self.unavailable = reason
            case wire.Started(cpu_seconds):
                self._started, self._cpu_at_start = now, cpu_seconds
            case _:
                self.served += 1
                self.end_span()
