"""What passes between a pool and whatever runs its jobs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, Protocol, TypeAlias

from nvrtcpool_worker.common.wire import Hello, Result

from .._base.errors import Error
from .._model.outcomes import Stats
from .outline import Outline
from .resolver import ResolvedJob


class Cause(Enum):
    CRASH = auto()
    TIMEOUT = auto()
    MEMORY = auto()


class Death(NamedTuple):
    """The worker died, or was killed, while it had the job."""

    cause: Cause
    detail: str  # why the pool killed it; empty if it died by itself
    exit_status: int | None  # negative for a signal; None if it was lost, or is the pool's own doing
    printed: bytes
    seconds: float
    tried: tuple[str, ...] = ()  # each fallback, and how it failed
    cpu_seconds: float = 0.0  # that a compile had used when it timed out, if that is known


Reply: TypeAlias = Result | Death | Error


@dataclass(eq=False, slots=True)
class Submission:
    """One compile on its way through a backend, which alone changes it from `submit` on."""

    job: ResolvedJob
    priority: int
    dispatched: bool = False  # set before any file is read on its behalf
    ticket: int = 0  # its place among those of equal priority, once it has been queued
    false_starts: int = 0
    # If set, a backend may call this when it has a place for the job, and then waits for `proceed` or `cancel`.
    ask: Callable[[Submission], None] | None = None
    outline: Outline | str = ""  # what it could share with others, or why it is compiled plainly

    @property
    def lane(self) -> str:
        return self.job.settings.lane

    @property
    def library(self) -> str:
        return self.job.toolkit.library

    @property
    def client(self) -> int:
        return self.job.client

    @property
    def timeout(self) -> float:
        return self.job.timeout


# Called at most once for a submission, even after a cancel. It never blocks, and runs no code of the user's.
Deliver: TypeAlias = Callable[[Submission, Reply], None]


class Backend(Protocol):
    """Runs submissions. Every method is safe from any thread."""

    @property
    def width(self) -> int:
        """The most compiles at once."""

    @property
    def hello(self) -> Hello | None:
        """What the library said of itself, once a worker has loaded it."""

    def hello_of(self, library: str) -> Hello | None: ...

    def submit(self, submission: Submission) -> None: ...

    def cancel(self, submission: Submission) -> None: ...

    def proceed(self, submission: Submission) -> None: ...

    def promote(self, submission: Submission, priority: int) -> None: ...

    def stats(self) -> Stats:
        """Only its `workers` and `spawned` are used. The pool counts the rest."""

    def resume_all(self) -> None:
        """Ends every pause, for good."""

    def stop(self, error: Error | None = None) -> None:
        """Ends all work without blocking. Unfinished submissions get `error`, or nothing if the caller cancels them."""

    def join(self) -> None:
        """Waits, after `stop`, until its threads and processes are gone."""


class BackendWithWorkers(Backend, Protocol):
    """One whose workers are on this machine."""

    def ready(self, count: int) -> Hello | None:
        """What the library said, if that many workers are known to be ready."""

    def warm(self, count: int) -> Hello: ...

    def pause(self, token: object) -> None:
        """Returns when the workers have stopped."""

    def resume(self, token: object) -> None: ...
