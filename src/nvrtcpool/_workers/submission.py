"""One attempt at a job, on its way through a backend.

A submission is in one `JobState`. Only the backend's thread moves it, and only as `_TRANSITIONS` allows. Its reply is a
`Result` or a `Death`, and an `Error` only if a machine is broken.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import Literal, NamedTuple, TypeAlias

from nvrtcpool_worker.common.wire import Result

from .._base.errors import Error
from .._cache import Claim, Verdict
from .._checkpoints.outline import Outline
from .._resolve.resolver import ResolvedJob
from .account import Account
from .queue import JobQueue, Lane


class JobState(IntEnum):
    NEW = auto()
    QUEUED = auto()
    DEFERRED = auto()  # another process has claimed its cache entry
    HELD = auto()  # at a checkpoint that is still being made
    RESERVED = auto()  # at a worker that is still starting
    RUNNING = auto()  # at a worker, a server or a node
    ENDED = auto()  # answered or withdrawn


NEW, QUEUED, DEFERRED, HELD, RESERVED, RUNNING, ENDED = JobState
_TRANSITIONS = {
    NEW: {QUEUED, RUNNING},  # a client's queue is the server's
    QUEUED: {QUEUED, DEFERRED, HELD, RESERVED, RUNNING, ENDED},  # it stays queued if no process could start for it
    DEFERRED: {QUEUED, ENDED},  # back, if the other process ends without a result, or takes too long
    HELD: {QUEUED, ENDED},  # back, when the checkpoint is ready or is dropped
    RESERVED: {QUEUED, RUNNING, ENDED},  # a fork takes it at once, but a new worker lets it be routed again
    RUNNING: {QUEUED, ENDED},  # back, if a fork declines it, or its worker is lost through no fault of the job's
    ENDED: set(),
}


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
Stored: TypeAlias = Literal[Verdict.STORED]  # in place of a reply: another process has put the result in the cache


@dataclass(eq=False)
class Submission:
    job: ResolvedJob
    priority: int
    deliver: Callable[[Reply | Stored], object]  # called at most once, and must not block
    claim: Claim | None = None
    ticket: int = 0  # its rank among jobs of equal priority, once it has been queued
    account: Account = field(default_factory=Account)
    outline: Outline | str = ""  # what it could share with other jobs, or why it is compiled plainly
    state: JobState = NEW
    at: object = None  # the checkpoint, worker, node or request that has it
    has_run: bool = False  # set before any file is read on its behalf; other threads may look at this
    false_starts: int = 0
    was_weighed: bool = False  # for a checkpoint beside it

    def __post_init__(self) -> None:
        job = self.job
        self.lane, self.timeout = Lane(job.toolkit.nvrtc, job.settings.lane), job.timeout


class Jobs:
    """A backend's unfinished submissions. Every change of state comes through `move`."""

    def __init__(self) -> None:
        self.queue = JobQueue()
        self.unfinished: set[Submission] = set()
        self._replies: deque[tuple[Submission, Reply | Stored]] = deque()

    def move(self, job: Submission, state: JobState, at: object = None) -> None:
        before = job.state
        assert state in _TRANSITIONS[before], f"a job cannot go from {before.name} to {state.name}"
        job.state, job.at, job.has_run = state, at, job.has_run or state is RUNNING
        if state is QUEUED:
            self.queue.add(job, keeps_turn=before is RESERVED)
        elif before is QUEUED:
            self.queue.withdraw(job)
        if state is ENDED:
            self.unfinished.remove(job)

    def end(self, job: Submission, reply: Reply | Stored) -> None:
        """The reply waits for `deliver`, so that the backend can first hand out more work."""
        self.move(job, ENDED)
        self._replies.append((job, reply))

    def deliver(self, error: Error | None = None) -> None:
        """With an error, every unfinished job gets that error."""
        while self._replies:
            job, reply = self._replies.popleft()
            job.deliver(reply)
        while error and self.unfinished:
            self.unfinished.pop().deliver(error)
