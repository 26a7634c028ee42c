"""Decides which checkpoints a pool makes, uses and drops. It reads no clock, and does no I/O of its own.

The rules:

1. A job uses the deepest checkpoint that fits it, even if it has to wait while that checkpoint is made.
2. A checkpoint is made when more jobs wait for the same prefix than can start, or when so many would start at once
   that they would slow each other down. It is also made when a costly prefix comes a second time. If another worker
   is free, that second job compiles plainly and does not wait.
3. The cut is where the most jobs still agree, and of several such cuts the last. The swept macros are the macros in
   which the jobs differ. A deeper checkpoint follows only if the forks still do most of the parsing.
4. If a prefix turns out to use a macro, the macro stays in the prefix. Only jobs with the same value share it then.
5. If a checkpoint was declined or did not pay, its prefix is skipped for a number of jobs, which grows each time.
6. The checkpoints' number, memory and descriptors are limited. At a limit, a checkpoint is dropped only if no job has
   used it since the new checkpoint was first needed. Otherwise the job compiles plainly.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from typing import NamedTuple

from nvrtcpool_worker.common import wire

from .._resolve.outline import Outline
from .checkpoint import TYPICAL_BYTES, Checkpoint
from .process import DESCRIPTORS, START_DESCRIPTORS
from .submission import Submission

_MAX_COUNT = 16
_MAX_BYTES = 8 << 30
_CROWD = 8
_HORIZON = 256  # the waiting jobs of a family, and the finished jobs of the pool, that a decision looks at
_MAX_BACKOFFS = 4096
_SKIPS_IF_TRANSIENT, _SKIPS_IF_LASTING = 1, 64


class Route(NamedTuple):
    """Where a job goes: to `checkpoint`, or else to a plain worker for the reason given."""

    checkpoint: Checkpoint | None = None
    why_plain: str = ""
    make: Checkpoint | None = None
    drop: tuple[Checkpoint, ...] = ()


@dataclass
class Backoff:
    """What failed checkpoints have shown about a prefix."""

    reason: str = ""
    used: set[str] = field(default_factory=set)
    skip_count: int = 0
    skips_left: int = 0


class _Finished(NamedTuple):
    outline: Outline
    ticket: int
    parse_seconds: float


class CheckpointPolicy:
    def __init__(self, memory: Callable[[], int], free_descriptors: Callable[[], int]) -> None:
        self._memory, self._free_descriptors = cache(memory), free_descriptors
        self.all: list[Checkpoint] = []
        self._waiting: dict[int, dict[Submission, Outline]] = {}
        self._finished: deque[_Finished] = deque(maxlen=_HORIZON)
        self._backoffs: dict[int, Backoff] = {}

    def enter(self, job: Submission) -> None:
        if isinstance(job.outline, Outline):
            self._waiting.setdefault(job.outline.family, {})[job] = job.outline

    def leave(self, job: Submission) -> None:
        """The job has been sent to a worker, or cancelled."""
        if isinstance(job.outline, Outline) and (family := self._waiting.get(job.outline.family)):
            family.pop(job, None)
            if not family:
                del self._waiting[job.outline.family]

    def route(self, job: Submission, outline: Outline, free: int, reserved: Iterable[Submission]) -> Route:
        """`free` more compiles can start, this job's included. Each `reserved` job has a worker starting for it."""
        best = max((each for each in self.all if each.fits(outline)), key=lambda each: each.request.cut, default=None)
        cuts = [cut for cut in outline.usable if best is None or (best.outgrown and cut > best.request.cut)]
        route = Route()
        if cuts:
            family = self._waiting.get(outline.family, {})
            route = self._plan(job, outline, cuts, free + sum(each in family for each in reserved))
        if best and not route.checkpoint and best not in route.drop:
            best.last_ticket = max(best.last_ticket, job.ticket)
            return route._replace(checkpoint=best)
        return route

    def has_room(self, size: int, without: tuple[Checkpoint, ...] = ()) -> bool:
        budget = min(_MAX_BYTES, self._memory() // 4)
        return sum(each.size for each in self.all if each not in without) + size <= budget

    def on_result(self, job: Submission, result: wire.Result, origin: Checkpoint | None) -> bool:
        """Whether the checkpoint that served the job, if any, is still worth having."""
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
        """Whether the checkpoint is still worth having, now that a fork has declined a job."""
        origin.profit -= seconds
        return origin.parked is not None and origin.profit > -origin.parked.seconds

    def remove(self, checkpoint: Checkpoint, why: wire.Declined | None) -> None:
        self.all.remove(checkpoint)
        if why is None:
            return
        prefixes, cut = checkpoint.outline.prefixes, checkpoint.request.cut
        for key in prefixes[why.from_cut :] if why.used else prefixes[cut : cut + 1]:
            backoff = self._backoffs.setdefault(key, Backoff())
            backoff.reason = why.reason
            if why.used:
                backoff.used.update(why.used)
            elif why.transient and checkpoint.served > 1:
                backoff.skip_count = 0
            else:
                least = _SKIPS_IF_TRANSIENT if why.transient else _SKIPS_IF_LASTING
                backoff.skips_left = backoff.skip_count = max(4 * backoff.skip_count, least)
        while len(self._backoffs) > _MAX_BACKOFFS:
            del self._backoffs[next(iter(self._backoffs))]

    def _plan(self, job: Submission, outline: Outline, cuts: list[int], free: int) -> Route:
        waiting = list(islice(self._waiting.get(outline.family, {job: outline}).values(), _HORIZON))
        finished = [each for each in self._finished if each.outline.family == outline.family]
        choices, reason = [], ""
        for cut in cuts:
            backoff = self._backoffs.get(outline.prefixes[cut]) or Backoff()
            if backoff.skips_left or backoff.used:
                reason = backoff.reason
            if backoff.skips_left:
                backoff.skips_left -= 1
                continue
            now = [each for each in waiting if _agree(outline, each, cut, backoff.used)]
            before = [each for each in finished if _agree(outline, each.outline, cut, backoff.used)]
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
        made = Checkpoint(outline, park, job.timeout, job.lane, job.ticket)
        if not crowded and free > len(now):
            made.wanted_ahead = True
            return Route(None, "a checkpoint for later jobs was made beside it", made, drop)
        return Route(made, "", made, drop)

    def _making_room(self, wanted_since: int) -> tuple[Checkpoint, ...] | None:
        drop: tuple[Checkpoint, ...] = ()
        candidates = self._unwanted(wanted_since)
        most = min(_MAX_COUNT, self._most_for_descriptors())
        while len(self.all) - len(drop) >= most or not self.has_room(TYPICAL_BYTES, drop):
            if (candidate := next(candidates, None)) is None:
                return None
            drop += (candidate,)
        return drop

    def _most_for_descriptors(self) -> int:
        """Checkpoints and their spares leave half of the free descriptors to the host and to the workers."""
        held = sum(DESCRIPTORS * (1 + bool(each.spare)) + START_DESCRIPTORS for each in self.all)
        return (self._free_descriptors() + held) // 2 // (2 * DESCRIPTORS + START_DESCRIPTORS)

    def _unwanted(self, since: int) -> Iterator[Checkpoint]:
        for each in sorted(self.all, key=lambda each: each.last_ticket):
            waiting = islice(self._waiting.get(each.outline.family, {}).values(), _HORIZON)
            if each.parked and each.last_ticket < since and not any(map(each.fits, waiting)):
                yield each


def _agree(one: Outline, other: Outline, cut: int, used: set[str]) -> bool:
    return one.shares(other, cut) and all(one.macros.get(name) == other.macros.get(name) for name in used)
