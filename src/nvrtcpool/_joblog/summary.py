"""Adds up a job log's lines, in memory that does not grow with their number. It does no I/O."""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Hashable
from itertools import compress
from operator import ne
from typing import Generic, NamedTuple, TypeVar

from . import cures
from .reader import Line, other_work

T = TypeVar("T", bound=Hashable)

_Earlier = tuple[tuple[str | None, ...], str | None, str, str | None]  # a job's key, arch, status and miss

_KEY_PARTS = "source", "headers", "flags", "names", "nvrtc", "directory", "cache_key"
_SLOWEST = 5
_MAX_DISTINCT = 4096
_MAX_REMEMBERED = 30_000


class Commonest(Generic[T]):
    """Counts items. When there are too many distinct items it forgets the rarest, so a count can then be too low."""

    def __init__(self) -> None:
        self.counts: Counter[T] = Counter()

    def add(self, item: T, count: int = 1) -> None:
        self.counts[item] = self.counts.get(item, 0) + count
        if len(self.counts) > _MAX_DISTINCT:
            self.counts = Counter(dict(self.counts.most_common(_MAX_DISTINCT // 4)))


class Reason(NamedTuple):
    jobs: int
    example: str  # the commonest wording
    has_others: bool
    cure: str


class Reasons:
    """Reasons that have the same cure count as one reason, though each may name another header or flag."""

    def __init__(self, cure_of: Callable[[str], tuple[str, str]]) -> None:
        self._cure_of = cure_of
        self._unsorted: dict[str, int] = {}
        self._jobs: Counter[str] = Counter()  # by cure
        self._wordings: dict[str, Commonest[str]] = {}

    def add(self, text: str) -> None:
        self._unsorted[text] = self._unsorted.get(text, 0) + 1
        if len(self._unsorted) > _MAX_DISTINCT:
            self._sort()

    def most_common(self) -> list[Reason]:
        self._sort()
        counted = ((jobs, self._wordings[cure].counts, cure) for cure, jobs in self._jobs.most_common())
        return [Reason(jobs, each.most_common(1)[0][0], len(each) > 1, cure) for jobs, each, cure in counted]

    def _sort(self) -> None:
        for text, jobs in self._unsorted.items():
            reason, cure = self._cure_of(text)
            self._jobs[cure] += jobs
            self._wordings.setdefault(cure, Commonest()).add(reason, jobs)
        self._unsorted.clear()


class Changes:
    """Compares each miss with the earlier job of its kernel that is most like it."""

    def __init__(self) -> None:
        self.found: Commonest[tuple[str, str]] = Commonest()  # a kernel, and what had changed
        # Each job is filed three times: by its kernel and key, by its kernel and source, and by its kernel alone.
        self._recent: dict[int, _Earlier] = {}
        self._older: dict[int, _Earlier] = {}

    def add(self, kernel: str, line: Line) -> None:
        key, recent, older = tuple(map(line.key.get, _KEY_PARTS)), self._recent, self._older
        by_key, by_source, by_kernel = filings = hash((kernel, key)), hash((kernel, key[0])), hash(kernel)
        if not line.cached and (by_kernel in recent or by_kernel in older):
            for filing in filings:
                if earlier := recent.get(filing) or older.get(filing):
                    self.found.add((kernel, _change(earlier, key, line)))
                    break
        recent[by_key] = recent[by_source] = recent[by_kernel] = key, line.arch, line.status, line.miss
        if len(recent) > _MAX_REMEMBERED:
            self._older, self._recent = recent, {}


class Summary:
    def __init__(self) -> None:
        self.first, self.last = math.inf, 0.0
        self.statuses: Counter[str] = Counter()
        self.methods: Counter[str] = Counter()  # of the jobs that had a compile of their own
        self.hits = self.shared = self.fallbacks = 0
        self.spent = self.waited = self.saved = 0.0
        self.spent_on_checkpoints = 0.0
        self.failures: Commonest[tuple[str, str, str | None]] = Commonest()  # a kernel, its status and the detail
        self.misses, self.plain = Reasons(cures.for_miss), Reasons(cures.for_plain_compile)
        self.changes = Changes()
        self._slowest: list[tuple[float, int, Line]] = []  # a heap

    @property
    def slowest(self) -> list[tuple[float, Line]]:
        return [(seconds, line) for seconds, _, line in sorted(self._slowest, reverse=True)]

    def add(self, line: Line) -> None:
        if line.time < self.first:
            self.first = line.time
        if (end := line.time + line.waited + line.seconds * (line.worker is not None)) > self.last:
            self.last = end
        self.statuses[line.status] += 1
        if line.key and not line.shared:
            self.changes.add(label(line), line)
        if line.status not in ("ok", "cancelled"):
            self.failures.add((label(line), line.status, line.detail))
        if line.cached or line.shared:
            self.hits += line.cached
            self.shared += not line.cached
            self.saved += line.seconds
        else:
            self._add_compile(line)

    def _add_compile(self, line: Line) -> None:
        seconds = line.seconds
        for work in other_work(line) if line.other_work else ():
            if work.what == "checkpoint":
                self.spent += work.seconds
                self.spent_on_checkpoints += work.seconds
            else:
                seconds += work.seconds
        self.spent += seconds
        self.waited += line.waited
        self.fallbacks += bool(line.fallback)
        if line.method:
            self.methods[line.method] += 1
        if line.miss:
            self.misses.add(line.miss)
        if line.method == "plain" and line.explanation:
            self.plain.add(line.explanation)
        if seconds and (len(self._slowest) < _SLOWEST or seconds > self._slowest[0][0]):
            push = heapq.heappush if len(self._slowest) < _SLOWEST else heapq.heappushpop
            push(self._slowest, (seconds, self.statuses.total(), line))


def label(line: Line) -> str:
    """Without its folder, which may be a temporary one."""
    return line.kernel or line.name.rpartition("/")[2]


def _change(earlier: _Earlier, key: tuple[str | None, ...], line: Line) -> str:
    old_key, old_arch, old_status, old_miss = earlier
    if not (parts := ", ".join(compress(_KEY_PARTS, map(ne, old_key, key)))):
        return cures.despite_the_same_key(line.miss, was_kept=old_status == "ok" and not cures.was_not_kept(old_miss))
    if old_arch != line.arch:
        parts += f" ({old_arch} to {line.arch})"
    return f"{parts}, unless it only has the same name" if old_key[0] != key[0] else parts
