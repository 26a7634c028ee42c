"""A checkpoint as the pool sees it. It is in one `CheckpointState`, and moves only as `_TRANSITIONS` allows."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING

from nvrtcpool_worker.common import wire

from .._workers.queue import Lane
from .._workers.submission import Submission
from .outline import Outline

if TYPE_CHECKING:
    from .._workers.worker import Worker

TYPICAL_BYTES = 384 << 20  # for a checkpoint that is still being made


class CheckpointState(Enum):
    PLANNED = auto()  # it has no worker, or its worker is still starting
    PARSING = auto()
    PARKED = auto()  # it can be forked
    DROPPED = auto()  # its forks that have jobs carry on


PLANNED, PARSING, PARKED, DROPPED = CheckpointState
_TRANSITIONS = {PLANNED: {PARSING, DROPPED}, PARSING: {PARKED, DROPPED}, PARKED: {DROPPED}, DROPPED: set()}


@dataclass(eq=False)
class Checkpoint:
    outline: Outline
    request: wire.Park
    timeout: float
    lane: Lane
    last_ticket: int
    state: CheckpointState = PLANNED
    last_used: float = 0.0
    worker: "Worker | None" = None
    spare: "Worker | None" = None
    parked: wire.Parked | None = None
    held: dict[Submission, None] = field(default_factory=dict)  # the jobs that wait for it to be made
    wanted_ahead: bool = False  # it is made for jobs that have not come yet
    beside: Submission | None = None  # the job that it is made beside, until that job has a result
    served: int = 0
    profit: float = 0.0  # seconds
    outgrown: bool = False  # its forks still do most of the parsing

    @property
    def size(self) -> int:
        return (self.parked.size if self.parked else TYPICAL_BYTES) * (3 if self.spare else 2) // 2

    def fits(self, outline: Outline, *, any_length: bool = True) -> bool:
        """Unless `any_length`, the names must be equally long."""
        allowed = {*self.request.swept, wire.NAME_LENGTH} if any_length else {*self.request.swept}
        return self.outline.differences(outline, self.request.cut) <= allowed

    def move(self, state: CheckpointState) -> None:
        assert state in _TRANSITIONS[self.state], f"a checkpoint cannot go from {self.state} to {state}"
        self.state = state
