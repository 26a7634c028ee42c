"""Streams jobs through a pool with bounded look-ahead."""

import queue
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError, Future
from itertools import islice

from .._base import per_process
from .._base.errors import ConfigError, PoolClosed
from .._base.threads import new_queue
from .._model.binary import Binary
from .._model.errors import CompileError
from .._model.job import Job, as_job
from .._model.outcomes import Outcome
from .futures import JobFuture
from .settler import Settler


def outcomes(
    jobs: Iterator[str | bytes | Job],
    launch: Callable[[JobFuture], None],
    settler: Settler,
    ordered: bool,
    look_ahead: Callable[[], int],
    epoch: int,
) -> Generator[Outcome, None, None]:
    window: dict[Future[Binary], Job] = {}  # in the order of submission
    finished: queue.SimpleQueue[Future[Binary]] = new_queue()

    def fill(batch: Iterable[str | bytes | Job]) -> None:
        for item in batch:
            job = as_job(item, {})
            future = JobFuture(job, settler)
            window[future] = job
            if not ordered:
                future.watch(finished.put)
            try:
                launch(future)
            except ConfigError as error:
                future.settle(error)

    try:
        while True:
            if epoch != per_process.epoch:
                raise PoolClosed("this map belongs to the process that this one was forked from")
            fill(islice(jobs, max(look_ahead() - len(window), 0)))
            if not window:
                return
            if not ordered and finished.empty():
                settler.check_can_wait()
            future = next(iter(window)) if ordered else finished.get()
            outcome = _outcome(window[future], future)
            del window[future]
            yield outcome
    finally:
        for future in reversed(window):  # the waiting jobs first, or each would be started only to be killed
            future.cancel()


def _outcome(job: Job, future: Future[Binary]) -> Outcome:
    try:
        binary = future.result()
    except (CompileError, ConfigError) as error:
        return Outcome(job=job, error=error.with_traceback(None), seconds=getattr(error, "_seconds", 0.0))
    except CancelledError:
        raise PoolClosed("the pool was closed while this map had jobs in it") from None
    return Outcome(job=job, binary=binary, seconds=binary.seconds)
