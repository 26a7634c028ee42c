"""The ways to hand in a job, which every kind of pool shares. Each job is resolved, run and concluded here."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from types import TracebackType
from typing import Any, Generic, TypeVar

from . import _fork
from ._binary import Binary
from ._cache import CachedRunner, Table
from ._conclude import conclude
from ._errors import ConfigError, Error, PoolClosed
from ._futures import JobFuture, Pending
from ._job import Job, as_job
from ._map import Outcome, outcomes
from ._resolve import Plan, Resolver
from ._task import Backend, Ending, Runner, Stats, Task

B = TypeVar("B", bound=Backend)
P = TypeVar("P", bound="Frontend[Any]")

# Jobs that `map` keeps ahead for each worker: enough to show when a checkpoint pays and, where the order is
# kept, to give the other workers something to do while a slow job holds up the line.
_LOOK_AHEAD, _LOOK_AHEAD_IN_ORDER = 8, 32


@dataclass(frozen=True)
class Engine(Generic[B]):
    """All that a pool has running in one process."""

    pending: Pending
    backend: B
    cache: CachedRunner | None

    @property
    def runner(self) -> Runner:
        return self.cache or self.backend

    def look_up(self, job: Job | None, plan: Plan) -> Binary | Error | None:
        hit = self.cache.look_up(plan) if self.cache else None
        return conclude(job, plan, hit, None) if hit else None

    def launch(self, future: JobFuture, plan: Plan, priority: int) -> None:
        task = Task(plan, priority, partial(_deliver, future, plan, self.backend))
        try:
            future.start(partial(self.runner.cancel, task))
            self.runner.submit(task)
        except BaseException:
            future.cancel()
            raise


class Frontend(Generic[B]):
    def __init__(self, resolver: Resolver, table: Table | None, make_backend: Callable[[], B]) -> None:
        self._resolver = resolver
        self._closed = False  # unlike the engine, this is inherited by a forked child
        self._engines = _fork.PerProcess(partial(_make_engine, make_backend, table))
        # There is nothing to do at exit: workers die with the process, and the pool's threads are daemons.
        weakref.finalize(self, _abandon, self._engines).atexit = False

    def compile(self, source_or_job: str | bytes | Job, **fields: Any) -> Binary:
        """Compiles one job, or raises. An exception that interrupts the wait stops the compile."""
        job = as_job(source_or_job, fields)
        return self._wait_for(job, self._resolver.resolve(job))

    def submit(self, source_or_job: str | bytes | Job, *, priority: int = 0, **fields: Any) -> JobFuture:
        """Queues one job; higher priorities start first. The future has `.job`, and `cancel()` stops a running one."""
        future = JobFuture(as_job(source_or_job, fields), self._engine().pending)
        self._launch_job(future, _checked_priority(priority))
        return future

    async def acompile(self, source_or_job: str | bytes | Job, *, priority: int = 0, **fields: Any) -> Binary:
        """As `compile`. Cancelling the task cancels the job."""
        import asyncio

        loop, done = asyncio.get_running_loop(), asyncio.Event()

        def wake(_: object) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(done.set)

        future = self.submit(source_or_job, priority=priority, **fields)
        try:
            if not future.done():
                future.watch(wake)
                await done.wait()
        finally:
            future.cancel()
        if future.cancelled():
            raise PoolClosed("the pool was closed before this job finished")
        return future.result()

    def map(
        self, jobs: Iterable[str | bytes | Job], *, ordered: bool = True, prefetch: int | None = None, priority: int = 0
    ) -> Generator[Outcome, None, None]:
        """Yields an `Outcome` for each job, reading at most `prefetch` jobs ahead, on the consuming thread.

        A job's own `CompileError` or `ConfigError` is a value; any other error raises. Raising, or closing the
        iterator, cancels the rest.
        """
        if isinstance(jobs, (str, bytes, Job)):
            raise ConfigError("map takes an iterable of jobs: use compile for one")
        if prefetch is not None:
            prefetch = checked_count(prefetch, "prefetch")
        engine = self._engine()
        return outcomes(
            iter(jobs),
            partial(self._launch_job, priority=_checked_priority(priority)),
            engine.pending,
            ordered=ordered,
            look_ahead=lambda: prefetch or (_LOOK_AHEAD_IN_ORDER if ordered else _LOOK_AHEAD) * engine.backend.width,
            epoch=_fork.epoch,
        )

    def stats(self) -> Stats:
        """The live workers, and the counts since the pool was made."""
        return self._engines.get().runner.stats()

    def close(self, cancel: bool = False) -> None:
        """Waits for the submitted jobs, or cancels them, and ends the workers."""
        self._closed = True
        engine = self._engines.get()
        futures = engine.pending.close()
        try:
            if not cancel:
                engine.backend.resume_all()
                wait(futures)
        finally:
            engine.backend.stop()  # first, so that no waiting job starts in the place of a cancelled one
            for future in futures:
                future.cancel()
            if engine.cache:
                engine.cache.stop()
            engine.runner.join()
        engine.pending.join_callbacks()

    def __enter__(self: P) -> P:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close(cancel=error is not None)

    def __reduce__(self) -> Any:
        raise TypeError("a pool cannot be pickled or copied: make one in each process, from its `arguments`")

    def _engine(self) -> Engine[B]:
        if self._closed:
            raise PoolClosed("the pool is closed: make a new one")
        return self._engines.get()

    def _wait_for(self, job: Job | None, plan: Plan) -> Binary:
        engine = self._engine()
        if outcome := engine.look_up(job, plan):
            if isinstance(outcome, Error):
                raise outcome
            return outcome
        future = JobFuture(job, engine.pending)
        try:
            engine.launch(future, plan, 0)
            return future.result()
        except BaseException:
            future.cancel()
            raise
        finally:
            del future  # the error's traceback would otherwise hold it in a cycle

    def _launch_job(self, future: JobFuture, priority: int) -> None:
        assert future.job is not None
        engine, plan = self._engine(), self._resolver.resolve(future.job)
        if outcome := engine.look_up(future.job, plan):
            future.settle(outcome)
        else:
            engine.launch(future, plan, priority)


def checked_count(count: Any, what: str) -> int:
    if isinstance(count, bool) or not isinstance(count, Integral) or int(count) < 1:
        raise ConfigError(f"{what} must be a whole number from 1, not {count!r}")
    return int(count)


def _checked_priority(priority: int) -> int:
    if not isinstance(priority, (int, float, Integral)) or priority != priority:
        raise ConfigError(f"priority must be a number, not {priority!r}")
    return priority


def _make_engine(make_backend: Callable[[], B], table: Table | None) -> Engine[B]:
    backend = make_backend()
    return Engine(Pending(), backend, CachedRunner(table, backend) if table else None)


def _deliver(future: JobFuture, plan: Plan, backend: Backend, ending: Ending) -> None:
    try:
        outcome = conclude(future.job, plan, ending, backend.hello)
    except Exception as bug:  # its caller must hear of it, not wait for ever
        future.settle(bug)
    else:
        future.settle(outcome)


def _abandon(engines: _fork.PerProcess[Engine[Any]]) -> None:
    """The garbage collector calls this on any thread, holding any lock, so it only asks the threads to stop."""
    if engine := engines.peek():
        engine.backend.stop(PoolClosed("the pool was dropped before this job finished: keep it, or close it"))
        if engine.cache:
            engine.cache.stop()
