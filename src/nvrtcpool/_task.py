"""What passes between a pool and whatever runs its jobs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from signal import Signals
from typing import TYPE_CHECKING, NamedTuple, Protocol, TypeAlias

from nvrtcpool_worker.wire import Hello, Result

from ._errors import Error

if TYPE_CHECKING:
    from ._resolve import Plan


class Cause(Enum):
    CRASH = auto()
    TIMEOUT = auto()
    MEMORY = auto()


class Death(NamedTuple):
    """The worker died, or was killed, while it had the task."""

    cause: Cause
    detail: str  # why the pool killed it; empty if it died by itself
    exit_status: int | None  # negative for a signal; None if it was lost, or is the pool's own doing
    printed: bytes
    seconds: float


def signal_of(exit_status: int | None) -> Signals | None:
    return next((each for each in Signals if -each == exit_status), None)


def describe_exit(exit_status: int | None) -> str:
    if exit_status is None:
        return "died (its exit status was lost, because the host ignores SIGCHLD or reaps its own children)"
    if exit_status >= 0:
        return f"exited with code {exit_status}"
    signal = signal_of(exit_status)
    return f"was killed by {signal.name if signal else f'signal {-exit_status}'}"


class Hit(NamedTuple):
    result: Result


Ending: TypeAlias = Result | Hit | Death | Error


@dataclass(eq=False, slots=True)
class Task:
    """`deliver` is called at most once, on any thread, and must not block. It may still be called after a cancel."""

    plan: Plan
    priority: int
    deliver: Callable[[Ending], None]
    dispatched: bool = False  # set before any file is read on its behalf


@dataclass(frozen=True, kw_only=True)
class WorkerStats:
    pid: int
    busy: bool
    rss: int


@dataclass(frozen=True, kw_only=True)
class Stats:
    """`compiled` counts the jobs that a worker answered, compile errors included."""

    workers: tuple[WorkerStats, ...] = ()
    spawned: int = 0
    compiled: int = 0
    cache_hits: int = 0
    crashes: int = 0
    timeouts: int = 0


class Runner(Protocol):
    """Runs tasks. Every method is safe from any thread."""

    def submit(self, task: Task) -> None: ...

    def cancel(self, task: Task) -> None: ...

    def stats(self) -> Stats: ...

    def join(self) -> None:
        """Waits, after `stop`, until its threads and processes are gone."""


class Backend(Runner, Protocol):
    """The runner at the end of the line, which has workers."""

    @property
    def width(self) -> int:
        """The most compiles at once."""

    @property
    def hello(self) -> Hello | None:
        """What the library said of itself, once a worker has loaded it."""

    def promote(self, task: Task, priority: int) -> None: ...

    def resume_all(self) -> None:
        """Ends every pause, for good."""

    def stop(self, error: Error | None = None) -> None:
        """Ends all work without blocking. Unfinished tasks get `error`, or nothing if the caller cancels them."""
