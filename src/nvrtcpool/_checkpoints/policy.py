"""Decides which checkpoints a pool makes, uses and drops. It reads no clock, and does no I/O of its own.

A *crowd* is more waiting jobs than can start, or so many that they would slow each other down. A *guess* is a
checkpoint that a free core makes beside the first job with its prefix. The rules:

1. A job uses the deepest checkpoint that fits it, even if it has to wait while that checkpoint is made. But only a
   crowd waits for a checkpoint that is made beside a job that is still running, and that job itself never uses it.
2. A crowd waits for a new checkpoint. So does a costly prefix that comes a second time, or a first job with `--pch`, if
   no core is left to make the checkpoint beside it.
3. A core that has nothing to do makes a checkpoint beside a running job. A pool holds few unused guesses.
4. No job waits for a prefix that is known to be cheap. Its checkpoint serves only while a core is free.
5. The cut is where the most jobs still agree, and of several such cuts the last. A guess cuts where most can be swept.
   A deeper checkpoint follows only if the forks still do most of the parsing.
6. All that can be swept is swept. But a first crowd with headers of its own sweeps only what differs, since all of it
   would wait in vain if a header used one more macro. So do jobs that differ in a nested header, at which NVRTC may
   stop before the cut. That header stays in the prefix from then on, if the forks do most of the parsing.
7. If a prefix turns out to use a part, the part stays in the prefix. Only jobs with the same value share it then.
8. Where jobs would wait, a macro that a header only *may* use stays in the prefix too, for a number of jobs.
9. Names of different lengths share a checkpoint once results have shown that the outputs do not hold the name.
10. If a checkpoint was declined or did not pay, its prefix is skipped for a number of jobs, which grows each time.
11. The checkpoints' number, memory and descriptors are limited. At a limit, a checkpoint is dropped only if no job has
    used it since the new one was first needed, or for a guess, if it is idle. Otherwise the job compiles plainly.
"""

from collections.abc import Callable, Collection, Iterable
from functools import cache
from itertools import islice
from typing import NamedTuple
from weakref import WeakSet

from nvrtcpool_worker.common import wire
from nvrtcpool_worker.common.reasons import WhyPlain

from .._system.forks import START_DESCRIPTORS
from .._system.process import DESCRIPTORS
from .._workers.submission import Submission
from .checkpoint import PARKED, TYPICAL_BYTES, Checkpoint
from .history import COSTLY_SECONDS, HORIZON, Finished, History, Option
from .outline import Outline

_MAX_COUNT, _MAX_BYTES = 16, 8 << 30
_MAX_GUESSES = 2
_CROWD = 8
_TRIAL = 4  # jobs that a checkpoint serves before it has to pay


class Route(NamedTuple):
    """Where a job goes: to `checkpoint`, or else to a plain worker for the reason given."""

    checkpoint: Checkpoint | None = None
    why_plain: wire.Reason | None = None
    make: Checkpoint | None = None
    drop: tuple[Checkpoint, ...] = ()


class CheckpointPolicy:
    def __init__(self, memory: Callable[[], int], free_descriptors: Callable[[], int]) -> None:
        self._memory, self._free_descriptors = cache(memory), free_descriptors
        self.all: list[Checkpoint] = []
        self.considered: WeakSet[Submission] = WeakSet()  # the jobs for which `plan_beside` has been asked
        self._waiting: dict[int, dict[Submission, Outline]] = {}
        self._history = History()

    def enter(self, submission: Submission) -> None:
        if isinstance(submission.note, Outline):
            self._waiting.setdefault(submission.note.family, {})[submission] = submission.note

    def leave(self, submission: Submission) -> None:
        """The job has been sent to a worker, or cancelled."""
        if isinstance(submission.note, Outline) and (family := self._waiting.get(submission.note.family)):
            family.pop(submission, None)
            if not family:
                del self._waiting[submission.note.family]

    def route(
        self,
        submission: Submission,
        outline: Outline,
        free: int,
        reserved: Iterable[Submission],
        *,
        has_spare_core: bool,
    ) -> Route:
        """`free` more compiles can start, this job's included. Each `reserved` job has a worker starting for it."""
        family, fitting = self._waiting.get(outline.family, {}), self._fitting(outline)
        free += sum(each in family for each in reserved)
        usable = [
            each for each in fitting if not each.beside or (each.state is PARKED and each.beside is not submission)
        ]
        ready = [each for each in fitting if each in usable or self._wanted_by(each) > free]
        route = Route(why_plain=WhyPlain.NOT_READY())
        if (cuts := self._deeper_cuts(submission, outline, fitting)) or not fitting:
            route = self._plan(submission, outline, cuts, free)
        elif fitting[-1].beside is submission:  # which began while the job's worker was starting
            options = self._history.options(outline, [fitting[-1].request.cut], [outline])
            route = Route(why_plain=self._history.why_plain(_request(submission), outline, options))
        if ready and not route.checkpoint and (best := ready[-1]) not in route.drop:
            if best.served and best.parked and best.parked.seconds < COSTLY_SECONDS and not has_spare_core:
                return route._replace(why_plain=WhyPlain.CHEAP())
            best.last_ticket = max(best.last_ticket, submission.ticket)
            return route._replace(checkpoint=best)
        return route

    def plan_beside(
        self,
        submission: Submission,
        outline: Outline,
        idle: Collection[Checkpoint],
        memory_is_short: Callable[[], bool],
    ) -> Route:
        """A checkpoint for a free core to make while the job runs, if one is worth it."""
        self.considered.add(submission)
        options = self._history.options(
            outline, self._deeper_cuts(submission, outline, self._fitting(outline)), [outline]
        )
        if costly := [each for each in options if each.is_costly]:
            option = max(costly, key=lambda each: each.rank)
            drop = self._making_room(lambda each: each.last_ticket < option.finished[-1].ticket)
        elif (unknown := [each for each in options if not each.finished]) and not memory_is_short():
            option = _most_general(outline, unknown)
            guesses = [each for each in self.all if each.wanted_ahead and not each.served]
            surplus = tuple(guesses[: 1 - _MAX_GUESSES])
            drop = self._making_room(idle.__contains__, surplus) if set(surplus) <= set(idle) else None
        else:
            return Route()
        if drop is None:
            return Route()
        made = self._checkpoint(submission, outline, option, is_first_crowd=False)
        made.wanted_ahead, made.beside = True, submission
        return Route(make=made, drop=drop)

    def has_room(self, size: int, without: tuple[Checkpoint, ...] = ()) -> bool:
        budget = min(_MAX_BYTES, self._memory() // 4)
        return sum(each.size for each in self.all if each not in without) + size <= budget

    def on_result(self, submission: Submission, result: wire.Result, origin: Checkpoint | None) -> wire.Declined | None:
        """Why the checkpoint that served the job is no longer worth having, if that is so."""
        saved = origin.parked.seconds if origin and origin.parked else 0.0
        if isinstance(submission.note, Outline):
            holds_name = None if result.status else wire.BEFORE_NAME in result.outputs.get("ptx", b"")
            self._history.finished.append(
                Finished(submission.note, submission.ticket, saved + result.parse_seconds, holds_name)
            )
        for each in self.all:
            each.beside = None if each.beside is submission else each.beside
        if origin is None:
            return None
        origin.served, self._history.verdicts[submission.lane.library] = origin.served + 1, None
        origin.outgrown = result.parse_seconds > saved
        origin.profit += saved - result.system_seconds
        if origin.outgrown and (nested := sorted(origin.outline.nested.intersection(origin.request.swept))):
            return wire.Declined(WhyPlain.EARLY_HEADER(nested[0]), (*nested,))
        if origin.profit < 0 and origin.served > _TRIAL:
            return wire.Declined(WhyPlain.UNPROFITABLE(), too_cheap=True)
        return None

    def on_wasted_fork(self, origin: Checkpoint, why: wire.Declined, seconds: float) -> bool:
        """Whether the checkpoint is still worth having, now that a fork has declined a job."""
        assert origin.parked is not None
        if why.used == (wire.NAME_LENGTH,):  # it still serves the names of its own length
            self._history.finished.append(Finished(origin.outline, origin.last_ticket, origin.parked.seconds, True))
            return True
        origin.profit -= seconds
        return not (why.used or why.transient) and origin.profit > -origin.parked.seconds

    def remove(self, checkpoint: Checkpoint, why: wire.Declined | None) -> None:
        self.all.remove(checkpoint)
        if checkpoint.beside and why and not why.transient:  # another cut may do, or fewer swept parts
            self.considered.discard(checkpoint.beside)
        if why:
            self._history.back_off(checkpoint, why)

    def _plan(self, submission: Submission, outline: Outline, cuts: list[int], free: int) -> Route:
        options = self._history.options(outline, cuts, self._waiting_like(outline) or [outline])
        is_first = not self._history.finished_like(outline)
        crowds = [each for each in options if _is_crowd(outline, each, free) and (each.is_costly or not each.finished)]
        without_core = [each for each in options if len(each.waiting) >= free]
        others = [each for each in without_core if each.is_costly]
        if outline.asks_for_pch and is_first and without_core:
            others = [_most_general(outline, without_core)]
        if not (option := max(crowds + others, key=lambda each: each.rank, default=None)):
            reason = self._history.verdicts.get(submission.lane.library) or self._history.skip(outline, cuts)
            return Route(why_plain=reason or self._history.why_plain(_request(submission), outline, options))
        since = submission.ticket if option in crowds or is_first else option.finished[-1].ticket
        if (drop := self._making_room(lambda each: each.last_ticket < since)) is None:
            return Route(why_plain=WhyPlain.TOO_MANY())
        made = self._checkpoint(submission, outline, option, is_first_crowd=is_first and option in crowds)
        made.request = made.request._replace(cautious=not option.was_doubted)
        return Route(made, None, made, drop)

    def _checkpoint(self, submission: Submission, outline: Outline, option: Option, is_first_crowd: bool) -> Checkpoint:
        is_sparing = (is_first_crowd and outline.has_own_headers) or option.differences & outline.nested
        swept = option.differences if is_sparing else outline.sweepable(option.cut) - outline.nested - option.used
        with_trial = submission.lane.library not in self._history.verdicts
        park = wire.Park(
            _request(submission), option.cut, tuple(sorted(swept - {wire.NAME_LENGTH})), with_trial=with_trial
        )
        return Checkpoint(outline, park, submission.timeout, submission.lane, submission.ticket)

    def _deeper_cuts(self, submission: Submission, outline: Outline, fitting: list[Checkpoint]) -> list[int]:
        if (fitting and not fitting[-1].outgrown) or self._history.verdicts.get(submission.lane.library):
            return []
        cuts = self._history.cuts(outline, self._waiting_like(outline))
        return [cut for cut in cuts if not fitting or cut > fitting[-1].request.cut]

    def _fitting(self, outline: Outline) -> list[Checkpoint]:
        """The deepest last."""
        any_length = self._history.suits_any_length(outline)
        fitting = (each for each in self.all if each.fits(outline, any_length=any_length))
        return sorted(fitting, key=lambda each: each.request.cut)

    def _wanted_by(self, checkpoint: Checkpoint) -> int:
        return sum(map(checkpoint.fits, self._waiting_like(checkpoint.outline)))

    def _waiting_like(self, outline: Outline) -> list[Outline]:
        return list(islice(self._waiting.get(outline.family, {}).values(), HORIZON))

    def _making_room(
        self, is_spent: Callable[[Checkpoint], bool], drop: tuple[Checkpoint, ...] = ()
    ) -> tuple[Checkpoint, ...] | None:
        """The checkpoints to drop for a new checkpoint, or None if there is no room."""
        parked = sorted((each for each in self.all if each.parked), key=lambda each: each.last_ticket)
        candidates = (each for each in parked if is_spent(each) and each not in drop and not self._wanted_by(each))
        # Checkpoints and their spares leave half of the free descriptors to the host and to the workers.
        held = sum(DESCRIPTORS * (1 + bool(each.spare)) + START_DESCRIPTORS for each in self.all)
        most = min(_MAX_COUNT, (self._free_descriptors() + held) // 2 // (2 * DESCRIPTORS + START_DESCRIPTORS))
        while len(self.all) - len(drop) >= most or not self.has_room(TYPICAL_BYTES, drop):
            if (candidate := next(candidates, None)) is None:
                return None
            drop += (candidate,)
        return drop


def _request(submission: Submission) -> wire.Compile:
    assert isinstance(submission.job.request, wire.Compile)  # a link has no outline
    return submission.job.request


def _most_general(outline: Outline, options: list[Option]) -> Option:
    """The last of the cuts that lie before the code, leave the most headers to be swept, and keep no macro."""

    def generality(option: Option) -> tuple[int, ...]:
        headers = sum(name.startswith('"') for name in outline.sweepable(option.cut))
        return -len(option.used), headers + (option.cut < outline.portable_cuts), option.cut

    return max(options, key=generality)


def _is_crowd(outline: Outline, option: Option, free: int) -> bool:
    """Jobs that could all start do not wait for a checkpoint that a header's use of a macro may spoil."""
    if len(option.waiting) > free or len(option.waiting) < _CROWD:
        return len(option.waiting) > free
    return not (outline.has_own_headers and any(map(str.isidentifier, option.differences)))
