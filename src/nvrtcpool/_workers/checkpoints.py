"""Decides which checkpoints a pool makes, uses and drops.

It reads no clock, and its only I/O is to ask how much memory and how many descriptors there are.

The rules:

1. A job uses the deepest checkpoint that fits it, and waits for one that is still being made.
2. One is made when more jobs wait for the same prefix than can start, or when so many would start at once that they
   would slow each other down. It is also made when a costly prefix comes a second time; then, if another worker is
   free, that job does not wait for it.
3. It is cut where most of those jobs still agree, and among such places at the last. Its swept macros are those in
   which they differ. A deeper one follows only if its forks still do most of the parsing.
4. A macro that a prefix is found to use stays in it, so only jobs with the same value share that prefix.
5. A prefix whose checkpoint was declined or did not pay is left alone for a number of jobs, which grows each time.
6. Their number, their memory and their descriptors are bounded. At a bound, a checkpoint is dropped only if no job has
   used it since the new one was first needed.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from nvrtcpool_worker.common import wire

from .._base.machine import free_descriptors, usable_memory
from .._resolve.backend import Submission
from .._resolve.outline import Outline
from .process import DESCRIPTORS, RESERVED

if TYPE_CHECKING:
    from .worker import Worker

IDLE_SECONDS = 40  # long enough to outlast a search's pause for timing
_MAX_COUNT = 16
_MAX_BYTES = 8 << 30
_TYPICAL_BYTES = 384 << 20  # for one that is still being made
_CROWD = 8
_HORIZON = 256  # the waiting jobs of a family, and the finished jobs of the pool, that a decision looks at
_MAX_LESSONS = 4096
_PATIENCE_PASSING, _PATIENCE_LASTING = 1, 64


@dataclass(eq=False)
class Checkpoint:
    outline: Outline
    request: wire.Park
    timeout: float
    lane: str
    library: str
    last_ticket: int
    last_used: float = 0.0
    worker: Worker | None = None
    spare: Worker | None = None
    parked: wire.Parked | None = None
    held: dict[Submission, None] = field(default_factory=dict)  # the jobs that wait for it to be made
    wanted_ahead: bool = False  # it is made for jobs that have not come yet
    served: int = 0
    profit: float = 0.0  # seconds
    outgrown: bool = False

    @property
    def size(self) -> int:
        return (self.parked.size if self.parked else _TYPICAL_BYTES) * (3 if self.spare else 2) // 2

    def fits(self, outline: Outline) -> bool:
        cut = self.request.cut
        return self.outline.shares(outline, cut) and self.outline.differences(outline, cut) <= set(self.request.swept)


class Route(NamedTuple):
    """Where a job goes: to `checkpoint`, or else to a plain worker for the reason given."""

    checkpoint: Checkpoint | None = None
    why_plain: str = ""
    make: Checkpoint | None = None
    drop: tuple[Checkpoint, ...] = ()


@dataclass
class _Lesson:
    reason: str = ""
    used: set[str] = field(default_factory=set)
    patience: int = 0
    skips: int = 0


class _Finished(NamedTuple):
    outline: Outline
    ticket: int
    parse_seconds: float


class Checkpoints:
    def __init__(self) -> None:
        self.all: list[Checkpoint] = []
        self._waiting: dict[int, dict[Submission, Outline]] = {}
        self._finished: deque[_Finished] = deque(maxlen=_HORIZON)
        self._lessons: dict[int, _Lesson] = {}
        self._budget = 0

    def enter(self, job: Submission) -> None:
        if isinstance(job.outline, Outline):
            self._waiting.setdefault(job.outline.family, {})[job] = job.outline

    def leave(self, job: Submission) -> None:
        """The job has been sent to a worker, or cancelled."""
        if isinstance(job.outline, Outline) and (family := self._waiting.get(job.outline.family)):
            family.pop(job, None)
            if not family:
                del self._waiting[job.outline.family]

    def route(self, job: Submission, free: int, reserving: Iterable[Submission]) -> Route:
        """`free` counts the places for a compile, this job's included. The `reserving` still wait, but have theirs."""
        if not isinstance(outline := job.outline, Outline):
            return Route(why_plain=outline)
        best = max((each for each in self.all if each.fits(outline)), key=lambda each: each.request.cut, default=None)
        cuts = [cut for cut in outline.usable if best is None or (best.outgrown and cut > best.request.cut)]
        route = Route()
        if cuts:
            family = self._waiting.get(outline.family, {})
            route = self._plan(job, outline, cuts, free + sum(each in family for each in reserving))
        if best and not route.checkpoint:
            best.last_ticket = max(best.last_ticket, job.ticket)
            return route._replace(checkpoint=best)
        return route

    def has_room(self, size: int, without: tuple[Checkpoint, ...] = ()) -> bool:
        self._budget = self._budget or min(_MAX_BYTES, usable_memory() // 4)
        return sum(each.size for each in self.all if each not in without) + size <= self._budget

    def on_result(self, job: Submission, result: wire.Result, origin: Checkpoint | None) -> bool:
        """Whether the checkpoint that served the job, if one did, is still worth having."""
        saved = origin.parked.seconds if origin and origin.parked else 0.0
        if isinstance(job.outline, Outline):
            self._finished.append(_Finished(job.outline, job.ticket, saved + result.parse_seconds))
        if origin is None:
            return True
        origin.served += 1
        origin.outgrown = result.parse_seconds > saved
        origin.profit += saved - result.system_seconds
        return origin.profit >= 0 or origin.served < 2

    def on_wasted_fork(self, origin: Checkpoint, seconds: float) -> bool:
        """The same, for a job that a fork has handed back."""
        origin.profit -= seconds
        return origin.parked is not None and origin.profit > -origin.parked.seconds

    def remove(self, checkpoint: Checkpoint, why: wire.Declined | None) -> None:
        self.all.remove(checkpoint)
        if why is None:
            return
        prefixes, cut = checkpoint.outline.prefixes, checkpoint.request.cut
        for key in prefixes[why.from_cut :] if why.used else prefixes[cut : cut + 1]:
            lesson = self._lessons.setdefault(key, _Lesson())
            lesson.reason = why.reason
            if why.used:
                lesson.used.update(why.used)
            elif why.passing and checkpoint.served > 1:
                lesson.patience = 0
            else:
                least = _PATIENCE_PASSING if why.passing else _PATIENCE_LASTING
                lesson.skips = lesson.patience = max(4 * lesson.patience, least)
        while len(self._lessons) > _MAX_LESSONS:
            del self._lessons[next(iter(self._lessons))]

    def _plan(self, job: Submission, outline: Outline, cuts: list[int], free: int) -> Route:
        waiting = list(islice(self._waiting.get(outline.family, {job: outline}).values(), _HORIZON))
        finished = [each for each in self._finished if each.outline.family == outline.family]
        choices, reason = [], ""
        for cut in cuts:
            lesson = self._lessons.get(outline.prefixes[cut]) or _Lesson()
            if lesson.skips or lesson.used:
                reason = lesson.reason
            if lesson.skips:
                lesson.skips -= 1
                continue
            now = [each for each in waiting if _agree(outline, each, cut, lesson.used)]
            before = [each for each in finished if _agree(outline, each.outline, cut, lesson.used)]
            crowded = len(now) > free or len(now) >= _CROWD
            if crowded or (before and before[-1].parse_seconds > wire.COSTLY_SECONDS):
                choices.append((len(now) + len(before), cut, crowded, now, before))
            elif before:
                reason = reason or "its includes take too little time to be worth a checkpoint"
            elif len(now) > 1:
                reason = reason or "the jobs with these includes can all start at once"
        if not choices:
            return Route(why_plain=reason or "the first job with these includes")

        _, cut, crowded, now, before = max(choices, key=lambda choice: choice[:2])
        others = (*now, *(each.outline for each in before))
        swept = {name for other in others for name in outline.differences(other, cut)}
        if (drop := self._making_room(job.ticket if crowded else before[-1].ticket)) is None:
            return Route(why_plain="the pool holds as many checkpoints as it may")
        request = job.job.request
        assert isinstance(request, wire.Compile)
        park = wire.Park(request, cut, tuple(sorted(swept)))
        made = Checkpoint(outline, park, job.timeout, job.lane, job.library, job.ticket)
        if not crowded and free > len(now):
            made.wanted_ahead = True
            return Route(None, "a checkpoint for later jobs was made beside it", made, drop)
        return Route(made, "", made, drop)

    def _making_room(self, wanted_since: int) -> tuple[Checkpoint, ...] | None:
        drop: tuple[Checkpoint, ...] = ()
        candidates = self._unwanted(wanted_since)
        most = min(_MAX_COUNT, self._most_for_descriptors())
        while len(self.all) - len(drop) >= most or not self.has_room(_TYPICAL_BYTES, drop):
            if (candidate := next(candidates, None)) is None:
                return None
            drop += (candidate,)
        return drop

    def _most_for_descriptors(self) -> int:
        """Checkpoints and their spares leave half of the free descriptors to the host and to the workers."""
        held = sum(DESCRIPTORS * (1 + bool(each.spare)) + RESERVED for each in self.all)
        return (free_descriptors() + held) // 2 // (2 * DESCRIPTORS + RESERVED)

    def _unwanted(self, since: int) -> Iterator[Checkpoint]:
        for each in sorted(self.all, key=lambda each: each.last_ticket):
            waiting = islice(self._waiting.get(each.outline.family, {}).values(), _HORIZON)
            if each.parked and each.last_ticket < since and not any(map(each.fits, waiting)):
                yield each


def _agree(one: Outline, other: Outline, cut: int, used: set[str]) -> bool:
    return one.shares(other, cut) and all(one.macros.get(name) == other.macros.get(name) for name in used)
