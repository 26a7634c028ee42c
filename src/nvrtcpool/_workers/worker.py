"""The conversation with one worker. All times are the pool's, which stands still during a pause."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from nvrtcpool_worker import flags, prologue, wire

from .._task import Cause, Task
from . import syscalls
from .process import Process

_START_SECONDS = 30  # to say hello, or to take a request
_STALL_SECONDS = 3  # in the middle of a reply
_STOPPED_SECONDS = 1  # stopped by someone else; a job scheduler that resumes us one by one takes less
_LOOK_SECONDS = 0.25  # between looks at whether it is stopped


@dataclass(eq=False, slots=True)
class Assignment:
    """A request on its way through the manager. One without a task is the pool's own."""

    task: Task | None
    request: wire.Request
    timeout: float
    lane: str
    family: bytes | None = None
    priority: int = 0
    ticket: int = 0
    false_starts: int = 0
    worker: Worker | None = None

    @classmethod
    def of(cls, task: Task) -> Assignment:
        request, family = task.plan.request, None
        if isinstance(request, wire.Compile) and request.accelerate and (start := prologue.split(request.source)):
            family = prologue.family(request, flags.parse(request.flags), start)
        return cls(task, request, task.plan.timeout, task.plan.settings.lane, family, task.priority)


class Fault(NamedTuple):
    """Why a worker must go. Without a `detail`, it has died by itself."""

    cause: Cause = Cause.CRASH
    detail: str = ""
    blameless: bool = False  # the job had no part in it, and should run again


class Lost(Exception):
    def __init__(self, fault: Fault) -> None:
        self.fault = fault


class Worker:
    def __init__(self, process: Process, now: float) -> None:
        self.process = process
        self.lane: str | None = None
        self.holds: dict[bytes, int] = {}
        self.hello: wire.Hello | None = None
        self.unavailable: str | None = None
        self.assignment: Assignment | None = None
        self.started: float | None = None
        self.served = 0
        self._decoder = wire.Decoder()
        self._outgoing, self._sent = b"", 0
        self._heard = self._looked = now
        self._stopped_since: float | None = None

    @property
    def sending(self) -> bool:
        return bool(self._outgoing)

    @property
    def needs_watching(self) -> bool:
        return self.assignment is not None or self.hello is None or self._decoder.mid_frame

    def assign(self, assignment: Assignment, now: float) -> None:
        self.assignment, assignment.worker = assignment, self
        if assignment.task:
            assignment.task.dispatched = True
        self._outgoing, self._sent = wire.encode(assignment.request), 0
        self._heard = self._looked = now
        self.send(now)

    def unassign(self) -> Assignment | None:
        assignment, self.assignment, self.started = self.assignment, None, None
        if assignment:
            assignment.worker = None
        return assignment

    def send(self, now: float) -> None:
        try:
            count = syscalls.write(self.process.requests, self._outgoing[self._sent : self._sent + syscalls.CHUNK])
        except BrokenPipeError:  # it is dead, and the end of its replies will say so
            count = len(self._outgoing)
        self._sent += count
        if count:
            self._heard = now
        if self._sent >= len(self._outgoing):
            self._outgoing = b""

    def receive(self, reader: syscalls.Reader, now: float) -> wire.Result | None:
        """Reads what has come. Raises `Lost` if the worker is dead, or says anything out of turn."""
        data = reader.read(self.process.replies)
        if data is None:
            return None
        if not data:
            raise Lost(Fault())
        self._heard = now
        result = None
        try:
            for message in self._decoder.feed(data):
                if isinstance(message, wire.Hello) and self.hello is None:
                    self.hello = message
                elif isinstance(message, wire.Unavailable) and self.hello is None:
                    self.unavailable = message.reason
                elif isinstance(message, wire.Holding):
                    self.holds = message.sizes
                elif isinstance(message, wire.Started) and self.hello and self.assignment and self.started is None:
                    self.started = now
                elif isinstance(message, wire.Result) and self.started is not None and result is None:
                    result = message
                    self.served += 1
                else:
                    raise wire.FrameError(f"{type(message).__name__} came out of turn")
        except wire.FrameError as error:
            raise Lost(Fault(detail=f"its reply was garbled: {error}")) from None
        return result

    def fault(self, now: float) -> Fault | None:
        """Whether it has run out of time, in one way or another."""
        if self._decoder.mid_frame:
            if now - self._heard > _STALL_SECONDS:
                return Fault(detail="its reply was cut short")
        elif self.assignment and self.started is not None:
            if now - self.started >= self.assignment.timeout:
                return Fault(Cause.TIMEOUT, f"it ran past its timeout of {self.assignment.timeout:g} s")
        elif now - self._heard > _START_SECONDS:
            return Fault(detail=f"it did not answer within {_START_SECONDS} s")
        if now - self._looked > _LOOK_SECONDS:
            self._looked = now
            self._stopped_since = (self._stopped_since or now) if self.process.state() == b"T" else None
            if self._stopped_since and now - self._stopped_since >= _STOPPED_SECONDS:
                return Fault(detail="something kept stopping it with a signal", blameless=True)
        return None
