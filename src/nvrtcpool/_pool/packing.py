"""Compiles jobs for a pack, on any backend.

Equal inputs must give an equal file. So each job is compiled plainly, since the choice of a speed-up depends on timing
and shows in the log. And nothing that was measured now goes into the pack.
"""

import math
import time
from collections import Counter
from collections.abc import Generator, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from nvrtcpool_worker.common import wire

from .._base.arch import NATIVE, normalise
from .._base.errors import ConfigError, PoolClosed
from .._base.threads import log, new_queue, take
from .._cache import is_worth_keeping
from .._cuda import devices
from .._model.errors import CompileError
from .._model.job import Job, as_job
from .._model.outcomes import Outcome
from .._pack import rebuild
from .._pack.contents import Contents, LeftOut, check_cacheable
from .._pack.copy import Copies, Copy, reads_another_file
from .._pack.jobs import PackedJob
from .._resolve.resolver import ResolvedJob
from .._workers.account import Account
from .._workers.submission import Reply
from .config import PoolConfig
from .engine import AtOnce
from .futures import JobFuture
from .results import to_result
from .settler import Settler

_MIN_AHEAD, _AHEAD_A_WORKER = 64, 4  # jobs, each of which may have a copy of its headers on disk

Failure = CompileError | ConfigError


class Task(NamedTuple):
    origin: Job | PackedJob
    arch: str | None  # None for the job's own

    @property
    def expected_work(self) -> tuple[float, int]:
        """A job that was never compiled may be the longest of all."""
        return (self.origin.seconds, self.origin.size) if isinstance(self.origin, PackedJob) else (math.inf, 0)

    @property
    def name(self) -> str:
        if isinstance(origin := self.origin, Job):
            return origin.name
        return origin.request.name + f" ({origin.kernel})" * bool(origin.kernel)


@dataclass
class _Attempt:
    task: Task
    job: ResolvedJob  # as its program would send it
    sent: ResolvedJob
    copy: Copy | None
    is_first: bool


class _ReplyFuture(JobFuture):
    """Its result is the backend's reply."""

    def answer(self, job: ResolvedJob, reply: Any, account: Account) -> None:
        self._settler.settle(self, reply)


def checked_archs(archs: object) -> Sequence[str | None]:
    if archs is None:
        return [None]
    if isinstance(archs, (str, bytes)) or not isinstance(archs, Iterable) or not (named := [*map(normalise, archs)]):
        raise ConfigError(f"archs must be None, or a sequence such as ['sm_80', 'sm_90'], not {archs!r}")
    return list(dict.fromkeys(devices.gpu(0).arch if each == NATIVE else each for each in named))


def tasks_for(jobs: Iterable[Job | PackedJob], archs: Sequence[str | None]) -> list[Task]:
    """The longest first. A job that several packs hold, or one pack for several architectures, is there once."""
    ordered = sorted(
        (Task(job, arch) for job in jobs for arch in archs), key=lambda each: each.expected_work, reverse=True
    )
    tasks: dict[Hashable, Task] = {}
    for number, task in enumerate(ordered):
        if isinstance(packed := task.origin, PackedJob):
            arch = rebuild.arch_for(packed, task.arch)
            tasks.setdefault(rebuild.identity(packed, arch), Task(packed, arch))
        else:
            tasks[number] = task
    return list(tasks.values())


def pack(
    config: PoolConfig, settler: Settler, jobs: Iterable[str | bytes | Job], path: object, archs: object
) -> list[Outcome]:
    if isinstance(jobs, (str, bytes, Job)):
        raise ConfigError("pack takes an iterable of jobs: put a single job in a list")
    packer, wanted = Packer(config, settler, path), checked_archs(archs)
    tasks = tasks_for((as_job(each, {}) for each in jobs), wanted)
    errors = {id(task): error for task, error in packer.compile(tasks) if error}
    packer.write()
    failed = ((_job_of(task), errors[id(task)]) for task in tasks if id(task) in errors)
    return [Outcome(job=job, error=error, seconds=getattr(error, "_seconds", 0.0)) for job, error in failed if job]


class Packer:
    def __init__(self, config: PoolConfig, settler: Settler, path: object) -> None:
        config.require_nvrtc("a pack cannot be built")
        self._resolver, self._settler = config.resolver, settler
        self.contents = Contents(path, config.keys)
        self._running: dict[JobFuture, _Attempt] = {}
        self._finished = new_queue()

    def compile(self, tasks: Sequence[Task]) -> Generator[tuple[Task, Failure | None], None, None]:
        """Yields each task when it has ended. A broken machine raises."""
        waiting, copies = iter(tasks), Copies(each.origin for each in tasks if isinstance(each.origin, PackedJob))
        try:
            while True:
                yield from self._fill(waiting, copies)
                if not self._running:
                    return
                if self._finished.empty():
                    self._settler.check_can_wait()
                future = take(self._finished)
                attempt = self._running.pop(future)
                try:
                    if self._finish(attempt, future.result()):
                        yield attempt.task, None
                except (LeftOut, CompileError, ConfigError) as error:
                    yield attempt.task, _failure(attempt.task, error)
        except CancelledError:
            raise PoolClosed("the pool was closed while it was building a pack") from None
        finally:
            for future in reversed(self._running):
                future.cancel()

    def write(self) -> None:
        self.contents.write()
        pinned = Counter(item.job.pinned for item in self.contents.items.values() if item.job.pinned)
        if pinned:
            message = "%d of the jobs in %s may record a path, as assert and -lineinfo do, and serve only at it: %s"
            folders = sorted({folder for each in pinned for folder in each})
            log.warning(
                message, pinned.total(), self.contents.path, ", ".join(folders[:3] + ["..."] * (len(folders) > 3))
            )

    def _fill(self, waiting: Iterator[Task], copies: Copies) -> Iterator[tuple[Task, Failure]]:
        ahead = max(_MIN_AHEAD, _AHEAD_A_WORKER * self._settler.engine.backend.width)
        while len(self._running) < ahead and (task := next(waiting, None)):
            try:
                if isinstance(task.origin, PackedJob):
                    job = rebuild.job_for(task.origin, task.arch, self._resolver)
                    self._start(task, job, copies.of(task.origin, job))
                else:
                    self._start(task, self._resolver.resolve(task.origin, task.arch), None)
            except (LeftOut, ConfigError) as error:
                yield task, _failure(task, error)

    def _start(
        self, task: Task, job: ResolvedJob, copy: Copy | None, *, accelerate: bool = False, is_first: bool = True
    ) -> None:
        check_cacheable(job)
        sent = copy.job_for(job) if copy else job
        assert isinstance(sent.request, wire.Compile)
        request = sent.request._replace(track=True, accelerate=accelerate, pch=False, submitted_ns=time.time_ns())
        sent = replace(sent, request=request, for_pack=True, submitted=time.time())
        future, engine = _ReplyFuture(_job_of(task), self._settler), self._settler.engine
        self._running[future] = _Attempt(task, job, sent, copy, is_first)
        future.watch(self._finished.put)
        if isinstance(found := engine.look_up(sent), AtOnce):
            future.settle(found)  # type: ignore[arg-type]
        else:
            engine.submit(future, sent, 0, found)

    def _finish(self, attempt: _Attempt, reply: Reply) -> bool:
        """Whether the task has ended. Raises its failure."""
        task, job, sent, copy = attempt.task, attempt.job, attempt.sent, attempt.copy
        assert isinstance(job.request, wire.Compile) and isinstance(sent.request, wire.Compile)
        packed = task.origin if isinstance(task.origin, PackedJob) else None
        may_fail = packed is not None and packed.fails
        if not isinstance(reply, wire.Result) or (reply.status and not (may_fail and is_worth_keeping(job, reply))):
            if copy and isinstance(reply, wire.Result):
                reply = reply._replace(log=reply.log.replace(copy.root, ""))
            error = to_result(_job_of(task), job, reply, self._settler.engine.backend.hellos.get(job.toolkit.library))
            assert isinstance(error, Exception)
            raise error
        if reply.fallback and self._settler.engine.backend.runs_fallbacks:
            raise LeftOut("a fallback's result holds only under the server's limits: build the pack with a Pool")
        if reply.fallback and job.request.accelerate and not sent.request.accelerate:
            self._start(task, job, copy, accelerate=True)  # with a speed-up, it might have needed no fallback
            return False
        if reply.dependencies is None and attempt.is_first:  # a folder that it probed may have changed meanwhile
            self._start(task, job, copy, accelerate=sent.request.accelerate, is_first=False)
            return False
        if copy:
            reply = copy.result_for(job, sent, reply)
        elif packed and (other := next(packed.tree.other_files_in(job.request, reply.dependencies or ()), None)):
            raise LeftOut(reads_another_file(other))
        reply = reply._replace(seconds=packed.seconds if packed else 0.0, explanation="")
        self.contents.add(job, reply, packed, copy.text_of if copy else None)
        return True


def _job_of(task: Task) -> Job | None:
    if isinstance(task.origin, PackedJob):
        return None
    return replace(task.origin, arch=task.arch) if task.arch else task.origin


def _failure(task: Task, error: LeftOut | Failure) -> Failure:
    if isinstance(error, LeftOut):
        return ConfigError(f"{task.name} cannot be packed{f' for {task.arch}' * bool(task.arch)}: {error}")
    return error.with_traceback(None)
