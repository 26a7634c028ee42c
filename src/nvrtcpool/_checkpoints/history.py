"""What finished jobs and failed checkpoints have shown about each prefix, and the cuts that this leaves. No I/O."""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from nvrtcpool_worker.common import wire
from nvrtcpool_worker.common.reasons import WhyPlain

from .._cuda.toolkit import Library
from .checkpoint import Checkpoint
from .mismatch import mismatches
from .outline import PRELUDE_LINES, Outline

HORIZON = 256  # the waiting jobs of a family, and the finished jobs of the pool, that a decision looks at
COSTLY_SECONDS = 0.03  # includes that take less cost no more CPU time than a fork does
_MAX_BACKOFFS, _MAX_EXAMPLES = 4096, 8
_NEIGHBOURS = 4  # the waiting jobs, and the finished ones, with which a job's prelude is compared
_SKIPS_IF_TRANSIENT, _SKIPS_IF_LASTING = 1, 64


@dataclass
class _Backoff:
    """What failures have shown about one prefix: the parts that it uses, and for how many jobs to avoid it."""

    reason: wire.Reason | None = None
    used: set[str] = field(default_factory=set)
    skip_count: int = 0
    skips_left: int = 0
    doubted: frozenset[str] = frozenset()  # the parts that it may use. They count as used until `doubts_left` is 0
    doubts_left: int = 0


class FinishedJob(NamedTuple):
    """What is remembered of a job that has a result."""

    outline: Outline
    ticket: int
    parse_seconds: float
    holds_name: bool | None  # whether its outputs do; None if it has none


class CutOption(NamedTuple):
    """A cut at which a checkpoint could be made for a job."""

    cut: int
    used: set[str]  # the parts that must stay in the prefix
    waiting: list[Outline]  # the jobs that could share it, that job among them
    finished: list[FinishedJob]  # and those that could have
    differences: set[str]  # between that job and all of these
    was_doubted: bool

    @property
    def is_costly(self) -> bool:
        """Whether the last finished job that could have shared it took longer to parse than a fork would cost."""
        return bool(self.finished) and self.finished[-1].parse_seconds > COSTLY_SECONDS

    @property
    def rank(self) -> tuple[int, int]:
        """The key for choosing among options: the most jobs served, and then the latest cut."""
        return len(self.waiting) + len(self.finished), self.cut


class History:
    """A pool's memory of its recent jobs and of its failed checkpoints."""

    def __init__(self) -> None:
        self.finished: deque[FinishedJob] = deque(maxlen=HORIZON)
        self.verdicts: dict[Library, wire.Reason | None] = {}  # why a library's trial failed, or None if it passed
        self._backoffs: dict[int, _Backoff] = {}
        self._examples: dict[tuple[bytes, ...], tuple[wire.Compile, Outline]] = {}  # by includes, the first job

    def suits_any_length(self, outline: Outline) -> bool:
        """Whether results have shown that the outputs of such jobs do not hold their names."""
        return {job.holds_name for job in self.finished_like(outline)} - {None} == {False}

    def cuts(self, outline: Outline, waiting: list[Outline]) -> list[int]:
        """Lists the cuts worth trying: after each include, and where the prelude ends, as far as other jobs show."""
        others = [other for other in waiting if other is not outline][:_NEIGHBOURS]
        others += (job.outline for job in self.finished_like(outline)[-_NEIGHBOURS:])
        if not (others or outline.includes):
            return [outline.first_kernel] if outline.first_kernel in outline.prelude_cuts else []
        return sorted({*outline.includes, *filter(None, map(outline.end_of_prelude, others))})

    def options(self, outline: Outline, cuts: list[int], waiting: list[Outline]) -> list[CutOption]:
        """Works out, for each cut that is not being skipped, which waiting and finished jobs could share it."""
        finished, any_length, options = self.finished_like(outline), self.suits_any_length(outline), []
        for cut in cuts:
            backoff = self._backoffs.get(outline.key(cut)) or _Backoff()
            used = backoff.used | backoff.doubted if backoff.doubts_left else backoff.used
            allowed = outline.sweepable(cut) - (used if any_length else used | {wire.NAME_LENGTH})
            if not backoff.skips_left:
                now = [other for other in waiting if outline.differences(other, cut) <= allowed]
                before = [job for job in finished if outline.differences(job.outline, cut) <= allowed]
                others = *now, *(job.outline for job in before)
                differences = {name for other in others for name in outline.differences(other, cut)}
                options.append(CutOption(cut, used, now, before, differences, bool(backoff.doubted)))
        return options

    def back_off(self, checkpoint: Checkpoint, why: wire.Declined) -> None:
        """Records why a checkpoint failed, so that the next jobs with its prefix do not repeat the failure.

        If the reason names parts, they stay in the prefix. Otherwise the prefix is skipped for a growing number of
        jobs, unless the cause was passing and the checkpoint had served several.
        """
        outline, cut = checkpoint.outline, checkpoint.request.cut
        if why.is_final:
            self.verdicts[checkpoint.lane.library] = why.reason
        first, last = (why.from_cut, len(outline.prefixes)) if why.used else (0 if why.too_cheap else cut, cut)
        for key in {
            outline.key(cut),
            *(outline.key(include_cut) for include_cut in outline.includes if first <= include_cut <= last),
        }:
            backoff = self._backoffs.setdefault(key, _Backoff())
            backoff.reason = why.reason
            if why.is_doubt:
                backoff.doubted, backoff.doubts_left = backoff.doubted.union(why.used), _SKIPS_IF_LASTING
            elif why.used:
                backoff.used.update(why.used)
            elif why.transient and checkpoint.served > 1:
                backoff.skip_count = 0
            else:
                least = _SKIPS_IF_TRANSIENT if why.transient else _SKIPS_IF_LASTING
                backoff.skips_left = backoff.skip_count = max(4 * backoff.skip_count, least)
        while len(self._backoffs) > _MAX_BACKOFFS:
            del self._backoffs[next(iter(self._backoffs))]

    def skip(self, outline: Outline, cuts: list[int]) -> wire.Reason | None:
        """Counts a plain compile against the backoffs of its prefixes. Returns the reason for the deepest, if any."""
        reason = None
        for backoff in filter(None, map(self._backoffs.get, dict.fromkeys(map(outline.key, cuts)))):
            reason = backoff.reason if backoff.skips_left or backoff.used or backoff.doubts_left else reason
            backoff.skips_left, backoff.doubts_left = max(backoff.skips_left - 1, 0), max(backoff.doubts_left - 1, 0)
        return reason

    def why_plain(self, request: wire.Compile, outline: Outline, options: list[CutOption]) -> wire.Reason:
        """Explains why a job gets no checkpoint, when no checkpoint for its prefix has failed."""
        if any(option.is_costly for option in options):
            return WhyPlain.MADE_BESIDE()
        if any(len(option.waiting) > 1 and not option.finished for option in options):
            return WhyPlain.ALL_START()
        if not outline.includes:
            return WhyPlain.CHEAP() if any(option.finished for option in options) else WhyPlain.ALONE(PRELUDE_LINES)
        job, example = self._examples.setdefault(tuple(outline.includes.values()), (request, outline))
        if len(self._examples) > _MAX_EXAMPLES:
            del self._examples[next(iter(self._examples))]
        last = max(outline.includes)
        if not outline.shares(example, last) and (reason := next(mismatches(request, outline, job, example), None)):
            return reason
        if any(option.finished for option in options):
            return WhyPlain.CHEAP()
        if outline.shares(example, last) and wire.NAME_LENGTH in outline.differences(example, last):
            return WhyPlain.OTHER_NAME_LENGTH(job.name)
        return WhyPlain.FIRST_JOB()

    def finished_like(self, outline: Outline) -> list[FinishedJob]:
        """The recent finished jobs of the same family, the oldest first."""
        return [job for job in self.finished if job.outline.family == outline.family]
