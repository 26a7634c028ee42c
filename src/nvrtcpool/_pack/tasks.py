"""What is to be compiled for a pack, and in which order."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import product

from .._base.arch import NATIVE, normalise
from .._base.errors import ConfigError
from .._cuda import devices
from .._cuda.symbols import plain_name
from .._model.job import Job
from . import rebuild
from .jobs import PackedJob


@dataclass(frozen=True, eq=False)
class Task:
    """One job to compile for one architecture. It comes from the user, or from an older pack."""

    origin: Job | PackedJob
    arch: str | None  # None for the job's own

    @property
    def job(self) -> Job | None:
        """The user's job, with the task's architecture. None for a packed job."""
        if isinstance(self.origin, PackedJob):
            return None
        return replace(self.origin, arch=self.arch) if self.arch else self.origin

    @property
    def name(self) -> str:
        """What to call the job in a message. A packed job also names its kernel, since many share a file's name."""
        if isinstance(origin := self.origin, Job):
            return origin.name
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


def tasks_for(jobs: Iterable[Job | PackedJob], archs: Sequence[str | None]) -> list[Task]:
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


def _expected_work(job: Job | PackedJob) -> tuple[float, int]:
    """A key to sort jobs by how long they will take. A job that was never compiled may be the longest of all."""
    return (job.seconds, job.size) if isinstance(job, PackedJob) else (math.inf, 0)
