"""The thread that runs a pool's workers.

It alone touches the queue and the workers, so nothing here needs a lock: the public methods post commands to it. It
schedules and does pipe I/O, and nothing else. Each turn reads replies, checks the limits, hands out work, and only then
passes the replies on, so that a worker does not wait for them.
"""

import copy
import queue
import signal
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from nvrtcpool_worker.common import wire

from .._base.errors import Error, PoolClosed, WorkerStartError
from .._base.threads import as_failure, new_queue, survive
from .._model.outcomes import Stats, WorkerStats
from .._resolve.backend import Deliver, Reply, Submission
from .._resolve.memory import MemoryLimit
from . import room
from .dispatcher import Dispatcher
from .mailbox import Command, Mailbox
from .program import Program
from .worker import State
from .worker_set import WorkerSet

T = TypeVar("T")

_CHECK_SECONDS = 0.02
_REAP_SECONDS = 0.002


class Manager:
    def __init__(self, width: int, library: str, limit: MemoryLimit, program: Program, deliver: Deliver) -> None:
        self.width, self._library = width, library
        self._pass_on = deliver
        self._mailbox = Mailbox(self._serve)
        self._workers = WorkerSet(limit, program)
        self._dispatcher = Dispatcher(width, self._workers, self._end, self._end_warming)
        self._unfinished: set[Submission] = set()
        self._replies: list[tuple[Submission, Reply]] = []
        self._warming: dict[queue.SimpleQueue[wire.Hello | Error], int] = {}
        self._pauses: set[object] | None = set()  # None once pausing is over for good
        self._next_check = 0.0
        self._stopping = False
        self._last_error: Error | None = None  # for every job that is unfinished when the thread ends

    @property
    def hello(self) -> wire.Hello | None:
        return self.hello_of(self._library)

    def hello_of(self, library: str) -> wire.Hello | None:
        return self._dispatcher.spawner.hellos.get(library)

    # Called from any thread.

    def submit(self, submission: Submission) -> None:
        try:
            self._post(partial(self._enqueue, submission))
        except (PoolClosed, WorkerStartError) as error:
            self._pass_on(submission, self._last_error or error)

    def cancel(self, submission: Submission) -> None:
        self._mailbox.post(partial(self._cancel, submission), start=False)

    def proceed(self, submission: Submission) -> None:
        self._mailbox.post(partial(self._dispatcher.proceed, submission), start=False)

    def promote(self, submission: Submission, priority: int) -> None:
        self._mailbox.post(partial(self._dispatcher.promote, submission, priority), start=False)

    def ready(self, count: int) -> wire.Hello | None:
        enough = self._ask(lambda: self._count_ready() >= count)
        return self.hello if enough and not self._mailbox.closed else None

    def warm(self, count: int) -> wire.Hello:
        ready: queue.SimpleQueue[wire.Hello | Error] = new_queue()
        self._post(partial(self._warming.__setitem__, ready, count))
        if isinstance(answer := ready.get(), Error):
            raise answer
        return answer

    def pause(self, token: object) -> None:
        self._post(partial(self._pause, token))
        self._ask(lambda: None)

    def resume(self, token: object) -> None:
        self._mailbox.post(partial(self._resume, token), start=False)

    def resume_all(self) -> None:
        self._mailbox.post(partial(self._resume, None), start=False)

    def stats(self) -> Stats:
        return self._ask(self._stats)

    def stop(self, error: Error | None = None) -> None:
        self._mailbox.post_last(partial(self._stop, error))

    def join(self) -> None:
        self._mailbox.join()

    def _drop_checkpoints(self) -> None:
        self._mailbox.post(self._dispatcher.drop_checkpoints, start=False)

    def _post(self, command: Command) -> None:
        if not room.starting_thread(partial(self._mailbox.post, command)):
            raise copy.copy(self._last_error) or PoolClosed("the pool is closed: make a new one")

    def _ask(self, question: Callable[[], T]) -> T:
        """The answer comes after every earlier command has been carried out."""
        answers: queue.SimpleQueue[T | Exception] = new_queue()  # a Future has a lock that Ctrl-C can leave held

        def ask() -> None:
            try:
                answers.put(question())
            except Exception as exception:
                answers.put(exception)

        if self._mailbox.post(ask, start=False):
            if isinstance(answer := answers.get(), Exception):
                raise answer
            return answer
        if self._mailbox.closed:
            self.join()
        return question()

    # Commands.

    def _enqueue(self, submission: Submission) -> None:
        self._unfinished.add(submission)
        self._dispatcher.add(submission)

    def _cancel(self, submission: Submission) -> None:
        if submission in self._unfinished:
            self._unfinished.remove(submission)
            self._dispatcher.cancel(submission)

    def _pause(self, token: object) -> None:
        if self._pauses is not None:
            self._pauses.add(token)
            self._workers.pause()

    def _resume(self, token: object | None) -> None:
        self._pauses = None if token is None or self._pauses is None else self._pauses - {token}
        if not self._pauses:
            self._workers.resume()

    def _stats(self) -> Stats:
        workers = tuple(
            WorkerStats(
                pid=each.process.pid,
                busy=each.work is not None and each.state is not State.PARKED,
                rss=each.process.memory(self._workers.reader)[0],
            )
            for each in self._workers.live
            if each.process.pid
        )
        return Stats(workers=workers, spawned=self._dispatcher.spawner.spawned)

    def _count_ready(self) -> int:
        return sum(worker.state is not State.STARTING for worker in self._dispatcher.plain_workers(self._library))

    def _stop(self, error: Error | None) -> None:
        self._stopping, self._last_error = True, error

    # The loop.

    def _serve(self, bell: int) -> None:
        try:
            # Writing to a dead worker must not kill a host that has left SIGPIPE at its default.
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGPIPE})
            self._workers.open(bell)
            while not self._stopping:
                self._turn(bell)
        except BaseException as exception:
            self._last_error = as_failure(exception)
        survive(self._mailbox.close)
        for command in (*self._mailbox.take(), self._workers.kill_all):
            survive(command)
        room.holders.get().discard(self._drop_checkpoints)
        if self._last_error:
            self._replies += [(submission, self._last_error) for submission in self._unfinished]
        self._unfinished.clear()
        self._end_warming(self._last_error or PoolClosed("the pool was closed while it was warming"))
        self._deliver()

    def _turn(self, bell: int) -> None:
        for worker in self._workers.poll(self._sleep()):
            if worker is None:
                self._workers.reader.read(bell)
            else:
                self._dispatcher.hear(worker)
        for command in self._mailbox.take():
            command()
        if not self._workers.paused and self._workers.now() >= self._next_check:
            self._next_check = self._workers.now() + _CHECK_SECONDS
            self._dispatcher.check_limits()
        self._dispatcher.reap()
        if not self._workers.paused and not self._stopping:
            self._dispatcher.dispatch()
            if self._warming:
                self._warm_up()
        if self._dispatcher.holds_checkpoints:
            room.holders.get().add(self._drop_checkpoints)
        else:
            room.holders.get().discard(self._drop_checkpoints)
        self._deliver()

    def _sleep(self) -> float | None:
        if self._workers.dying:
            return _REAP_SECONDS
        due = self._next_check if self._dispatcher.needs_watching else self._dispatcher.next_expiry
        return None if due is None or self._workers.paused else max(max(due, self._next_check) - self._workers.now(), 0)

    def _warm_up(self) -> None:
        self._dispatcher.warm(max(self._warming.values()), self._library)
        for ready, count in list(self._warming.items()):
            if self.hello and self._count_ready() >= count:
                del self._warming[ready]
                ready.put(self.hello)

    def _end(self, submission: Submission, reply: Reply) -> None:
        self._unfinished.remove(submission)
        self._replies.append((submission, reply))

    def _deliver(self) -> None:
        replies, self._replies = self._replies, []
        for submission, reply in replies:
            self._pass_on(submission, reply)

    def _end_warming(self, error: Error) -> None:
        while self._warming:
            self._warming.popitem()[0].put(error)
