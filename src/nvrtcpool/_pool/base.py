"""The ways to hand in a job, which every kind of pool shares.

On the caller's thread a job is resolved, is looked up in the cache, and joins an equal compile or is queued.
"""

from __future__ import annotations

import dataclasses
import logging
import time
import weakref
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from functools import partial
from numbers import Integral
from types import TracebackType
from typing import Any, Generic, TypeVar

from .._base import fork
from .._base.errors import ConfigError, Error, PoolClosed
from .._base.numbers import whole_number
from .._model.binary import Binary
from .._model.job import Job, as_job
from .._model.outcomes import Outcome, Stats
from .._resolve.backend import Backend, Deliver
from .._resolve.resolver import ResolvedJob, Resolver
from .config import PoolConfig
from .delivery import Delivery
from .futures import JobFuture
from .in_flight import InFlight, SharedCompile
from .map import outcomes
from .results import Build, to_result, write_log

B = TypeVar("B", bound=Backend)
P = TypeVar("P", bound="BasePool[Any]")

_log = logging.getLogger("nvrtcpool")

# Jobs that `map` keeps ahead for each worker: enough to show when a checkpoint pays and, where the order is
# kept, to give the other workers something to do while a slow job holds up the line.
_LOOK_AHEAD, _LOOK_AHEAD_IN_ORDER = 8, 32
_COUNTERS = ("compiled", "cache_hits", "crashes", "timeouts")
_LOCK_SECONDS = 1.0


class BasePool(Generic[B]):
    def __init__(self, config: PoolConfig, make_backend: Callable[[Deliver], B], build: Build = to_result) -> None:
        self._config, self._build = config, build
        self._resolver = Resolver(
            config.defaults,
            config.toolkit,
            config.limit,
            accelerate=config.accelerate,
            track=config.table is not None,
            fallbacks=config.fallbacks,
        )
        self._closed = False  # unlike the delivery, this is inherited by a forked child
        self._deliveries = fork.PerProcess(partial(Delivery, make_backend, config.table, build))
        # There is nothing to do at exit: workers die with the process, and the pool's threads are daemons.
        weakref.finalize(self, _abandon, self._deliveries).atexit = False

    def compile(self, source_or_job: str | bytes | Job, **fields: Any) -> Binary:
        """Compiles one job, or raises. An exception that interrupts the wait stops the compile."""
        job = as_job(source_or_job, fields)
        return self._wait_for(job, self._resolver.resolve(job))

    def submit(self, source_or_job: str | bytes | Job, *, priority: int = 0, **fields: Any) -> JobFuture:
        """Queues one job; higher priorities start first. The future has `.job`, and `cancel()` stops a running one."""
        future = JobFuture(as_job(source_or_job, fields), self._delivery().in_flight)
        self._launch(future, _checked_priority(priority))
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
            prefetch = whole_number(prefetch, "prefetch", 1)
        delivery = self._delivery()
        return outcomes(
            iter(jobs),
            partial(self._launch, priority=_checked_priority(priority)),
            delivery.in_flight,
            ordered=ordered,
            look_ahead=lambda: prefetch or (_LOOK_AHEAD_IN_ORDER if ordered else _LOOK_AHEAD) * delivery.backend.width,
            epoch=fork.epoch,
        )

    @property
    def arguments(self) -> dict[str, Any]:
        """The keyword arguments, all but `workers`, for a pool like this one in another process."""
        return dict(self._config.arguments)

    def stats(self) -> Stats:
        """The live workers, and the counts since the pool was made."""
        delivery = self._deliveries.get()
        counts: dict[str, Any] = {name: delivery.counts[name] for name in _COUNTERS}
        return dataclasses.replace(delivery.backend.stats(), **counts)

    def close(self, cancel: bool = False) -> None:
        """Waits for the submitted jobs, or cancels them, and ends the workers."""
        self._closed = True
        delivery = self._deliveries.get()
        delivery.in_flight.close()
        try:
            if not cancel:
                delivery.backend.resume_all()
                delivery.in_flight.wait_for_all()
        finally:
            delivery.backend.stop()  # first, so that no waiting job starts in the place of a cancelled one
            _cancel_all(delivery.in_flight)
            delivery.stop()
            delivery.join()

    def __enter__(self: P) -> P:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close(cancel=error is not None)

    def __reduce__(self) -> Any:
        raise TypeError("a pool cannot be pickled or copied: make one in each process, from its `arguments`")

    def _delivery(self) -> Delivery[B]:
        if self._closed:
            raise PoolClosed("the pool is closed: make a new one")
        return self._deliveries.get()

    def _wait_for(self, job: Job | None, resolved: ResolvedJob) -> Binary:
        delivery = self._delivery()
        key, hit = self._look_up(delivery, job, resolved)
        if isinstance(hit, Error):
            raise hit
        if hit:
            return hit
        future = JobFuture(job, delivery.in_flight)
        try:
            _join(delivery, future, resolved, key, 0)
            return future.result()
        except BaseException:
            future.cancel()
            raise
        finally:
            del future  # the error's traceback would otherwise hold it in a cycle

    def _launch(self, future: JobFuture, priority: int) -> None:
        assert future.job is not None
        self._delivery()  # a closed pool says so before it finds fault with the job
        self._launch_resolved(future, self._resolver.resolve(future.job), priority)

    def _launch_resolved(self, future: JobFuture, resolved: ResolvedJob, priority: int) -> None:
        delivery = self._delivery()
        key, hit = self._look_up(delivery, future.job, resolved)
        if hit:
            future.settle(hit)
        else:
            _join(delivery, future, resolved, key, priority)

    def _look_up(
        self, delivery: Delivery[B], job: Job | None, resolved: ResolvedJob
    ) -> tuple[str | None, Binary | Error | None]:
        """The job's key, if the cache may keep its result, and the result if it has."""
        table = self._config.table
        if table is None:
            return None, None
        if not resolved.settings.cacheable:
            _log.debug("%s misses the cache: its flags write files, or read some that cannot be known", resolved.name)
            return None, None
        key = table.key(resolved)
        was_in_flight = delivery.in_flight.has(resolved, key)
        result = table.get(key, resolved)
        if (
            isinstance(result, str) and was_in_flight and not delivery.in_flight.has(resolved, key)
        ):  # so it is stored by now
            result = table.get(key, resolved)
        if isinstance(result, str):
            _log.debug("%s misses the cache: %s", resolved.name, result)
            table.store.report_trouble()
            return key, None
        with delivery.in_flight.lock:
            delivery.counts["cache_hits"] += 1
        hit = self._build(job, resolved, result, None)
        if resolved.settings.log_level:
            write_log(resolved, hit)
        return key, hit


def _checked_priority(priority: int) -> int:
    if not isinstance(priority, (int, float, Integral)) or priority != priority:
        raise ConfigError(f"priority must be a number, not {priority!r}")
    return priority


def _join(delivery: Delivery[B], future: JobFuture, resolved: ResolvedJob, key: str | None, priority: int) -> None:
    try:
        compile = SharedCompile(resolved, priority, key)
        with delivery.in_flight.lock:
            delivery.in_flight.check_open()
            delivery.start()
            delivery.in_flight.join(future, compile)
    except BaseException:
        future.cancel()
        raise


def _cancel_all(in_flight: InFlight) -> None:
    """A future whose lock stays held is left as it is."""
    deadline = time.monotonic() + _LOCK_SECONDS
    for future in in_flight.futures():
        while (locked := future.is_locked()) and time.monotonic() < deadline:
            time.sleep(0.001)
        if not locked:
            future.cancel()
        in_flight.withdraw(future)


def _abandon(deliveries: fork.PerProcess[Delivery[Any]]) -> None:
    """The garbage collector calls this on any thread, holding any lock, so it only asks the threads to stop."""
    if delivery := deliveries.peek():
        delivery.backend.stop(PoolClosed("the pool was dropped before this job finished: keep it, or close it"))
        delivery.stop()
