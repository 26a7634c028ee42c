"""What is to be compiled for a pack, and in which order."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

from .._base.arch import NATIVE, normalise
from .._base.errors import ConfigError
from .._cuda import devices
from .._cuda.symbols import plain_name
from .._model.job import Job, JobGiven
from .._model.link import Link
from . import rebuild
from .jobs import PackedJob


@dataclass(frozen=True, eq=False)
class Task:
    """One job to compile for one architecture. It comes from the user, or from an older pack."""

    origin: Job | Link | PackedJob
    arch: str | None  # None for the job's own

    @property
    def job(self) -> Job | Link | None:
        """The user's job, with the task's architecture. None for a packed job."""
        if isinstance(self.origin, PackedJob):
            return None
        return replace(self.origin, arch=self.arch) if self.arch else self.origin

    @property
    def name(self) -> str:
        """What to call the job in a message. A packed job also names its kernel, since many share a file's name."""
        if isinstance(origin := self.origin, Job):
            return origin.name
        if isinstance(origin, Link):
            return "the link"
        return f"{origin.request.name} ({plain_name(origin.kernel)})" if origin.kernel else origin.request.name

    def __str__(self) -> str:
        return f"{self.name} for {self.arch}" if self.arch else self.name


def checked_archs(archs: object) -> Sequence[str | None]:
    """The user's `archs`, normalised and without repeats. None gives `[None]`, for each job's own architecture."""
    if archs is None:
        return [None]
    if isinstance(archs, (str, bytes)) or not isinstance(archs, Iterable) or not (named := [*map(normalise, archs)]):
        raise ConfigError(f"archs must be None, or a sequence such as ['sm_80', 'sm_90'], not {archs!r}")
    return list(dict.fromkeys(devices.gpu(0).arch if arch == NATIVE else arch for arch in named))


def tasks_for(jobs: Iterable[JobGiven | PackedJob], archs: Sequence[str | None]) -> list[Task]:
    """A task for each job and architecture, with the longest first, so that no long compile is left for the end.

    A job that several packs hold, or that one pack holds for several architectures, gets one task for each
    architecture.
    """
    tasks: list[Task] = []
    alike: defaultdict[tuple[Hashable, str | None], list[PackedJob]] = defaultdict(list)
    for job, arch in product(jobs, archs):
        if isinstance(job, PackedJob):
            arch = rebuild.arch_for(job, arch)
            alike[rebuild.identity(job, arch), arch].append(job)
        else:
            tasks.append(Task(job, arch))
    tasks += (Task(job, arch) for (_, arch), packed in alike.items() for job in rebuild.merged(packed, arch))
    return sorted(tasks, key=lambda task: _expected_work(task.origin), reverse=True)


def in_waves(tasks: Sequence[Task]) -> Iterator[list[Task]]:
    """Divides tasks into groups to run in turn, so that a packed link follows the jobs that make its parts."""
    packed = {task: task.origin for task in tasks if isinstance(task.origin, PackedJob)}
    needs = {task: rebuild.needs(job).difference(job.made) for task, job in packed.items() if job.inputs}
    while tasks:
        coming = {name for task in tasks if task in packed for name in packed[task].made}
        waiting = {task for task in tasks if not coming.isdisjoint(needs.get(task, ()))}
        waiting = waiting if len(waiting) < len(tasks) else set()  # only a forged pack has a cycle
        yield [task for task in tasks if task not in waiting]
        tasks = [task for task in tasks if task in waiting]


def _expected_work(job: Job | Link | PackedJob) -> tuple[float, int]:
    """A key to sort jobs by how long they will take. A job that was never compiled may be the longest of all."""
    return (job.seconds, job.size) if isinstance(job, PackedJob) else (math.inf, 0)
