"""One attempt at a job: the states that it passes through in a backend, and the replies with which it can end."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import NamedTuple, TypeAlias

from nvrtcpool_worker.common.wire import Reason, Result

from .._base.errors import Error
from .._cuda.toolkit import Library
from .._resolve.resolver import ResolvedJob
from .account import Account


class JobState(IntEnum):
    NEW = auto()
    QUEUED = auto()
    DEFERRED = auto()  # the gate keeps it back, while another process compiles the same job
    HELD = auto()  # the router keeps it back, for a quicker way to compile it
    RESERVED = auto()  # at a worker that is still starting
    RUNNING = auto()  # at a worker, a server or a node
    ENDED = auto()  # answered or withdrawn


NEW, QUEUED, DEFERRED, HELD, RESERVED, RUNNING, ENDED = JobState
TRANSITIONS = {
    NEW: {QUEUED, RUNNING},  # a server's client has no queue of its own
    QUEUED: {QUEUED, DEFERRED, HELD, RESERVED, RUNNING, ENDED},  # it stays queued if no process could start for it
    DEFERRED: {QUEUED, ENDED},
    HELD: {QUEUED, ENDED},
    RESERVED: {QUEUED, RUNNING, ENDED},
    RUNNING: {QUEUED, ENDED},  # back, if its worker is lost or gives up, through no fault of the job's
    ENDED: set(),
}


class Cause(Enum):
    CRASH = auto()
    TIMEOUT = auto()
    MEMORY = auto()


class Death(NamedTuple):
    """The reply if the worker died, or was killed, while it had the job."""

    cause: Cause
    detail: str  # why the pool killed it; empty if it died by itself
    exit_status: int | None  # negative for a signal; None if it was lost, or is the pool's own doing
    printed: bytes
    seconds: float
    tried: tuple[str, ...] = ()  # each fallback, and how it failed
    cpu_seconds: float = 0.0  # that a compile had used when it timed out, if that is known
    pack_miss: str = ""  # why no pack served the job


class Stored:
    """Comes in place of a reply if another process has stored the job's result meanwhile."""


Reply: TypeAlias = Result | Death | Error  # an `Error` only if a machine is broken


class Lane(NamedTuple):
    """What a worker is fit for. Jobs share a worker only if their lanes are equal."""

    library: Library
    flags: str | None = None  # the flags that are unsafe for a shared worker; None before a worker's first job


@dataclass(eq=False)
class Submission:
    """A job in the hands of a backend. Only the backend's thread changes it, through `Jobs.move`."""

    job: ResolvedJob
    priority: int
    deliver: Callable[[Reply | Stored], object]  # called at most once, and must not block
    claim: object = None  # for the gate: the job's right to a place in a store
    ticket: int = 0  # its rank among jobs of equal priority, once it has been queued
    account: Account = field(default_factory=Account)
    state: JobState = NEW
    at: object = None  # the worker, node or request that has it, or what the router holds it for
    has_run: bool = False  # set before any file is read on its behalf; other threads may look at this
    false_starts: int = 0
    note: object = None  # for the router: what it has found out about the job
    why_plain: Reason | None = None  # why the router gives it to an ordinary worker

    def __post_init__(self) -> None:
        self.lane, self.timeout = Lane(self.job.toolkit.nvrtc, self.job.settings.lane), self.job.timeout
