"""Compiles jobs for a pack, on any backend.

Equal inputs must give an equal file. So each job is compiled plainly, since the choice of a speed-up depends on timing
and shows in the log. And nothing that was measured now goes into the pack.
"""

import time
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, replace
from typing import Any

from nvrtcpool_worker.common import printed, wire

from .._base.errors import ConfigError, PoolClosed
from .._base.threads import log, new_queue, take
from .._cache import is_worth_keeping
from .._headers.copy import Copies
from .._headers.trial import Trial
from .._model.errors import CompileError
from .._model.job import Job, as_job
from .._model.outcomes import Outcome
from .._pool.attachments import Miss
from .._pool.config import PoolConfig
from .._pool.engine import Engine
from .._pool.futures import JobFuture
from .._pool.results import to_result
from .._resolve.resolver import ResolvedJob
from .._workers.account import Account
from .._workers.submission import Reply
from . import rebuild
from .contents import Contents, check_cacheable
from .jobs import LeftOut, PackedJob, reads_another_file
from .tasks import Task, checked_archs, tasks_for

_MIN_AHEAD, _AHEAD_A_WORKER = 64, 4  # jobs, each of which may have a copy of its headers on disk

Failure = CompileError | ConfigError | LeftOut


@dataclass
class _Work:
    task: Task
    job: ResolvedJob  # as its program would send it
    trial: Trial | None = None  # if it is compiled among copies
    accelerate: bool = False
    has_been_repeated: bool = False


class _ReplyFuture(JobFuture):
    """Its result is the backend's reply."""

    def answer(self, job: ResolvedJob, reply: Any, account: Account) -> None:
        self.deliver(reply)


def pack(
    config: PoolConfig, engine: Engine, jobs: Iterable[str | bytes | Job], path: object, archs: object
) -> list[Outcome]:
    if isinstance(jobs, (str, bytes, Job)):
        raise ConfigError("pack takes an iterable of jobs: put a single job in a list")
    packer, wanted = Packer(config, engine, path), checked_archs(archs)
    tasks = tasks_for((as_job(each, {}) for each in jobs), wanted)
    errors = {task: error for task, error in packer.compile(tasks) if error}
    packer.write()
    return [_outcome(task, errors[task]) for task in tasks if task in errors]


class Packer:
    def __init__(self, config: PoolConfig, engine: Engine, path: object) -> None:
        config.require_nvrtc("a pack cannot be built")
        self._resolver, self._engine = config.resolver, engine
        self.contents = Contents(path, config.features.keys)
        self._running: dict[JobFuture, _Work] = {}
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
                    self._engine.check_can_wait()
                future = take(self._finished)
                work = self._running.pop(future)
                try:
                    if self._finish(work, future.result()):
                        yield work.task, None
                    else:
                        self._start(work)
                except (CompileError, ConfigError, LeftOut) as error:
                    yield work.task, error.with_traceback(None)
        except CancelledError:
            raise PoolClosed("the pool was closed while it was building a pack") from None
        finally:
            for future in reversed(self._running):
                future.cancel()

    def write(self) -> None:
        self.contents.write()
        if pinned := [item.job.pinned for item in self.contents.items.values() if item.job.pinned]:
            folders = sorted({folder for each in pinned for folder in each})
            listed = ", ".join(folders[:3] + ["..."] * (len(folders) > 3))
            message = "%d of the jobs in %s may record a path, as assert and -lineinfo do, and serve only at it: %s"
            log.warning(message, len(pinned), self.contents.path, listed)

    def _fill(self, waiting: Iterator[Task], copies: Copies) -> Iterator[tuple[Task, Failure]]:
        ahead = max(_MIN_AHEAD, _AHEAD_A_WORKER * self._engine.backend.width)
        while len(self._running) < ahead and (task := next(waiting, None)):
            try:
                if isinstance(task.origin, PackedJob):
                    copy = copies.of(task.origin, job := rebuild.job_for(task.origin, task.arch, self._resolver))
                    self._start(_Work(task, job, Trial(copy, job) if copy else None))
                else:
                    self._start(_Work(task, self._resolver.resolve(task.origin, task.arch)))
            except (ConfigError, LeftOut) as error:
                yield task, error.with_traceback(None)

    def _start(self, work: _Work) -> None:
        check_cacheable(work.job)
        job = work.trial.job if work.trial else work.job
        assert isinstance(job.request, wire.Compile)
        request = job.request._replace(track=True, accelerate=work.accelerate, pch=False, submitted_ns=time.time_ns())
        job = replace(job, request=request, for_pack=True, submitted=time.time())
        future, engine = _ReplyFuture(work.task.job, self._engine), self._engine
        self._running[future] = work
        future.watch(self._finished.put)
        if not isinstance(found := engine.look_up(job), Miss):
            future.settle(found)  # type: ignore[arg-type]
        else:
            engine.submit(future, job, 0, found)

    def _finish(self, work: _Work, reply: Reply | None) -> bool:
        """False if the job must be compiled again. Raises its failure."""
        job, backend = work.job, self._engine.backend
        assert isinstance(job.request, wire.Compile)
        packed = work.task.origin if isinstance(work.task.origin, PackedJob) else None
        if isinstance(reply, wire.Result) and reply.fallback:
            if backend.runs_fallbacks:
                raise LeftOut("a fallback's result holds only under the server's limits: build the pack with a Pool")
            if job.request.accelerate and not work.accelerate:  # with a speed-up, it might have needed no fallback
                work.accelerate = True
                return False
        if isinstance(reply, wire.Result) and work.trial:
            reply = work.trial.after(reply)
        if reply is None:
            return False
        may_fail = packed is not None and packed.fails
        if (
            packed
            and not may_fail
            and isinstance(reply, wire.Result)
            and (missing := printed.missing_header(reply.log))
        ):
            raise reads_another_file(missing)
        if not isinstance(reply, wire.Result) or (reply.status and not (may_fail and is_worth_keeping(job, reply))):
            error = to_result(work.task.job, job, reply, backend.hellos.get(job.toolkit.library))
            assert isinstance(error, Exception)
            raise error
        if reply.dependencies is None and not work.has_been_repeated:  # a folder that it probed may have changed
            work.has_been_repeated = True
            return False
        if packed and (other := next(packed.tree.other_files_in(job.request, reply.dependencies or ()), None)):
            raise reads_another_file(other)
        reply = reply._replace(seconds=packed.seconds if packed else 0.0, explanation="")
        self.contents.add(job, reply, packed, work.trial.copy.text_of if work.trial else None)
        return True


def _outcome(task: Task, error: Failure) -> Outcome:
    assert task.job
    error = ConfigError(f"{task} cannot be packed: {error}") if isinstance(error, LeftOut) else error
    return Outcome(job=task.job, error=error, seconds=getattr(error, "_seconds", 0.0))
