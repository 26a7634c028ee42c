"""Builds a pack: compiles its jobs on any backend, and writes the file. `Pool.pack` and the command both call `build`.

Equal inputs must give an equal file. So each job is compiled plainly, since the choice of a speed-up depends on timing
and shows in the log. And nothing that was measured now goes into the pack.
"""

import os
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from nvrtcpool_worker.common import messages, wire

from .._base.errors import ConfigError, PoolClosed
from .._base.places import Places
from .._base.threads import log, new_queue, take
from .._cache import is_worth_keeping
from .._headers.errors import LeftOut, reads_another_file
from .._headers.exact import ExactCompile
from .._model.binary import Binary
from .._model.errors import CompileError
from .._model.job import Work, as_job
from .._model.link import Link
from .._model.outcomes import Outcome
from .._pool.attachments import Miss
from .._pool.base import Submittable
from .._pool.config import PoolConfig
from .._pool.engine import Engine
from .._pool.futures import JobFuture
from .._pool.results import to_result
from .._resolve.resolver import ResolvedJob
from .._workers.account import Account
from .._workers.submission import Reply
from . import rebuild
from .contents import Contents, check_cacheable, check_writable, is_pack
from .copies import Copies
from .format import Item
from .jobs import PackedJob
from .lookup import checked_path
from .tasks import Task, checked_archs, in_waves, tasks_for

# How many jobs are submitted at a time. There is a limit since each may have a copy of its headers on disk.
_MIN_SUBMITTED, _SUBMITTED_PER_WORKER = 64, 4

Failure = CompileError | ConfigError | LeftOut


class Built(NamedTuple):
    """What `build` did."""

    items: list[Item]  # the jobs that compiled
    failures: dict[Task, Failure]
    is_written: bool  # False if the old file was kept, since the new pack would lose jobs


def build(
    config: PoolConfig,
    engine: Engine,
    tasks: Sequence[Task],
    path: object,
    *,
    is_input: bool = False,
    on_end: Callable[[Task, Failure | None], None] = lambda task, failure: None,
) -> Built:
    """Compiles the tasks, and writes a pack at `path` with those that succeed. `on_end` is called as each task ends.

    An existing file is kept if every task fails. It is also kept if any task fails and the file `is_input`, that is,
    if some of the tasks came from it. Raises ConfigError if the pack cannot be written.
    """
    config.require_nvrtc("a pack cannot be built")
    file = checked_path(path)
    contents, failures = Contents(file, config.features.keys), {}
    check_writable(contents.path)
    with closing(_Packer(config, engine, contents, tasks).compile()) as ended:
        for task, failure in ended:
            if failure:
                failures[task] = failure
            on_end(task, failure)
    items = list(contents.items.values())
    _check_is_no_header(file, items)
    if failures and (is_input or (not items and os.path.exists(file))):
        return Built(items, failures, is_written=False)
    contents.write()
    if config.arguments["pack_match"] == "exact":
        _warn_of_recorded_paths(contents.path, items)
    return Built(items, failures, is_written=True)


def pack(config: PoolConfig, engine: Engine, jobs: Iterable[Submittable], path: object, archs: object) -> list[Outcome]:
    """`build`, with the arguments and the result of `Pool.pack`: it returns the outcomes of the jobs that failed."""
    if isinstance(jobs, (str, bytes, Work)):
        raise ConfigError("pack takes an iterable of jobs: put a single job in a list")
    tasks = tasks_for((as_job(job, {}) for job in jobs), checked_archs(archs))
    _warn_of_other_parts(tasks)
    failures = build(config, engine, tasks, path).failures
    return [_outcome(task, failures[task]) for task in tasks if task in failures]


def _warn_of_other_parts(tasks: Iterable[Task]) -> None:
    """Warns if `archs` has a link made for an architecture on which its program will have other parts to link."""
    archs = {
        task.arch
        for task in tasks
        if task.arch and isinstance(task.origin, Link)
        for part in task.origin.inputs
        if isinstance(part, Binary) and not part.arch.startswith("compute_") and part.arch != task.arch
    }
    if archs:
        message = "a link for %s is packed with parts for another architecture: make a Link for each, without archs"
        log.warning(message, " and ".join(sorted(archs)))


def _outcome(task: Task, error: Failure) -> Outcome:
    """A failed task as `Pool.pack` reports it."""
    assert task.job
    error = ConfigError(f"{task} cannot be packed: {error}") if isinstance(error, LeftOut) else error
    return Outcome(job=task.job, error=error, seconds=getattr(error, "_seconds", 0.0))


def _check_is_no_header(path: str, items: Iterable[Item]) -> None:
    """Raises ConfigError if the pack would overwrite a header of its own jobs.

    `Contents` refuses any other file that is no pack, but not an empty file, and a header may be empty.
    """
    if not is_pack(path):
        places = Places()
        places.writes("the pack", path)
        for job in (item.job for item in items):
            places.reads("a header", *(os.path.join(job.request.directory, file) for file in job.tree.files))


def _warn_of_recorded_paths(path: str, items: Iterable[Item]) -> None:
    """Warns of the jobs whose binaries may hold a path, and so serve only programs whose files are at that path."""
    if pinned := [item.job.pinned for item in items if item.job.pinned]:
        folders = sorted({folder for of_job in pinned for folder in of_job})
        listed = ", ".join(folders if len(folders) <= 3 else [*folders[:3], "..."])
        message = (
            "%d of the jobs in %s may record a path, as assert and -lineinfo do. Without pack_match='compatible', they "
            "serve only at it: %s"
        )
        log.warning(message, len(pinned), path, listed)


@dataclass
class _Work:
    """A task that is being compiled, with what its earlier attempts have shown."""

    task: Task
    job: ResolvedJob  # as its program would send it
    exact: ExactCompile | None = None  # if it is compiled among copies
    accelerate: bool = False
    has_been_repeated: bool = False


class _ReplyFuture(JobFuture):
    """A future that yields the backend's raw reply, which is what a pack stores, in place of a `Binary`."""

    def answer(self, job: ResolvedJob, reply: Any, account: Account) -> None:
        self.deliver(reply)


class _Packer:
    """Takes tasks through a pool's engine, and adds their results to the contents of a pack."""

    def __init__(self, config: PoolConfig, engine: Engine, contents: Contents, tasks: Sequence[Task]) -> None:
        self._config, self._engine, self._contents, self._tasks = config, engine, contents, tasks
        packed = [task.origin for task in tasks if isinstance(task.origin, PackedJob)]
        self._copies, self._new_inputs = Copies(packed), rebuild.NewInputs(packed)
        self._running: dict[JobFuture, _Work] = {}
        self._finished = new_queue()

    def compile(self) -> Generator[tuple[Task, Failure | None], None, None]:
        """Compiles the tasks, and yields each as it ends, with its failure or None. A broken machine raises."""
        for wave in in_waves(self._tasks):
            yield from self._compile(iter(wave))

    def _compile(self, waiting: Iterator[Task]) -> Iterator[tuple[Task, Failure | None]]:
        try:
            while True:
                yield from self._submit_more(waiting)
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

    def _submit_more(self, waiting: Iterator[Task]) -> Iterator[tuple[Task, Failure]]:
        """Starts waiting tasks, up to the limit. Yields the tasks that fail before they can be submitted."""
        limit = max(_MIN_SUBMITTED, _SUBMITTED_PER_WORKER * self._engine.backend.width)
        while len(self._running) < limit and (task := next(waiting, None)):
            try:
                if isinstance(task.origin, PackedJob):
                    packed = self._new_inputs.renewed(task.origin, task.arch)
                    copy = self._copies.of(packed, job := rebuild.job_for(packed, task.arch, self._config.resolver))
                    self._start(_Work(task, job, ExactCompile(copy, job) if copy else None))
                else:
                    self._start(_Work(task, self._config.resolve(task.origin, task.arch)))
            except (ConfigError, LeftOut) as error:
                yield task, error.with_traceback(None)

    def _start(self, work: _Work) -> None:
        """Submits one attempt at a task, unless a pack or the cache has its result."""
        check_cacheable(work.job)
        job = work.exact.job if work.exact else work.job
        if isinstance(request := job.request, wire.Compile):
            request = request._replace(track=True, accelerate=work.accelerate, pch=False, submitted_ns=time.time_ns())
        job = replace(job, request=request, for_pack=True, recorded=False, submitted=time.time())
        future = _ReplyFuture(work.task.job, self._engine)
        self._running[future] = work
        future.watch(self._finished.put)
        if not isinstance(found := self._engine.look_up(job), Miss):
            future.settle(found)  # type: ignore[arg-type]
        else:
            self._engine.submit(future, job, 0, found)

    def _finish(self, work: _Work, reply: Reply | None) -> bool:
        """Adds an attempt's result to the pack, or raises its failure. False if the task needs another attempt."""
        job, backend = work.job, self._engine.backend
        packed = work.task.origin if isinstance(work.task.origin, PackedJob) else None
        if isinstance(reply, wire.Result) and reply.fallback and isinstance(job.request, wire.Compile):
            if backend.is_server:
                raise LeftOut("a fallback's result holds only under the server's limits: build the pack with a Pool")
            if job.request.accelerate and not work.accelerate:  # with a speed-up, it might have needed no fallback
                work.accelerate = True
                return False
        if isinstance(reply, wire.Result) and work.exact:
            reply = work.exact.after(reply)
        if reply is None:
            return False
        may_fail = packed is not None and packed.fails
        if (
            packed
            and not may_fail
            and isinstance(reply, wire.Result)
            and (missing := messages.missing_header(reply.log))
        ):
            raise reads_another_file(missing)
        if not isinstance(reply, wire.Result) or (reply.status and not (may_fail and is_worth_keeping(reply))):
            error = to_result(work.task.job, job, reply, backend.hellos.get(job.toolkit.library))
            assert isinstance(error, Exception)
            raise error
        if reply.dependencies is None and not work.has_been_repeated:  # a folder that it probed may have changed
            work.has_been_repeated = True
            return False
        if packed and isinstance(job.request, wire.Compile):
            others = list(packed.tree.other_files_in(job.request, reply.dependencies or ()))
            if others:
                raise reads_another_file(others[0])
        reply = reply._replace(seconds=packed.seconds if packed else 0.0, explanation="")
        self._contents.add(job, reply, packed, work.exact.copy.tree.text_of if work.exact else None)
        if packed:
            self._new_inputs.add(packed, job.arch, reply.outputs)
        return True
