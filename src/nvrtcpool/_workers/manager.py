"""The thread that runs a pool's workers.

It alone touches the queue and the workers, so nothing here needs a lock: the public methods post commands to it. It
never blocks, and runs no code of the user's. Each turn reads replies, checks the limits, hands out work, and only then
delivers results, so that a worker does not wait for them.

A task ends in one of four ways: `_on_result`, `_on_death`, `_on_failed_start`, or by being cancelled.
"""

import signal
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from nvrtcpool_worker import wire
from nvrtcpool_worker.printed import readable, reports_no_memory

from .._errors import Error, PoolClosed, WorkerStartError
from .._task import Cause, Death, Ending, Stats, Task, WorkerStats, describe_exit
from . import syscalls
from .mailbox import Command, Mailbox
from .memory import MemoryLimit
from .precompiling import Precompiling
from .program import Program
from .roster import Grave, Roster
from .scheduler import Scheduler
from .worker import Assignment, Fault, Lost, Worker

T = TypeVar("T")

_CHECK_SECONDS = 0.02
_REAP_SECONDS = 0.002
_SPAWN_BACKOFF_SECONDS = 5.0
_MAX_FALSE_STARTS = 3
_RETIRED = Fault(detail="it was no longer wanted")


class Manager:
    def __init__(self, width: int, library: str, limit: MemoryLimit, program: Program) -> None:
        self.width = width
        self.hello: wire.Hello | None = None
        self._limit = limit
        self._mailbox = Mailbox(self._serve)
        self._roster = Roster(library, limit, program)
        self._scheduler: Scheduler[Assignment, Worker] = Scheduler(width)
        self._precompiling = Precompiling(width, limit)
        self._reader = syscalls.Reader()
        self._assignments: dict[Task, Assignment] = {}
        self._endings: list[tuple[Task, Ending]] = []
        self._warming: dict[Future[wire.Hello], int] = {}
        self._pauses: set[object] | None = set()  # None once pausing is over for good
        self._counts: Counter[str] = Counter()
        self._next_check = self._next_spawn = 0.0
        self._killed_starts = 0  # in a row
        self._stopping = False
        self._last_error: Error | None = None  # for every task that is unfinished when the thread ends

    # Called from any thread.

    def submit(self, task: Task) -> None:
        try:
            self._post(partial(self._enqueue, task, Assignment.of(task)))
        except (PoolClosed, WorkerStartError) as error:
            task.deliver(self._last_error or error)

    def cancel(self, task: Task) -> None:
        self._mailbox.post(partial(self._cancel, task), start=False)

    def promote(self, task: Task, priority: int) -> None:
        self._mailbox.post(partial(self._promote, task, priority), start=False)

    def ready(self, count: int) -> wire.Hello | None:
        enough = self._ask(lambda: sum(worker.hello is not None for worker in self._roster.live) >= count)
        return self.hello if enough else None

    def warm(self, count: int) -> wire.Hello:
        ready: Future[wire.Hello] = Future()
        self._post(partial(self._warming.__setitem__, ready, count))
        return ready.result()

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
        if self._mailbox.thread:
            self._mailbox.thread.join()

    def _post(self, command: Command) -> None:
        try:
            posted = self._mailbox.post(command)
        except (OSError, RuntimeError) as error:
            raise WorkerStartError(f"cannot start the pool's thread: {error}") from None
        if not posted:
            raise PoolClosed("the pool is closed: make a new one")

    def _ask(self, question: Callable[[], T]) -> T:
        """The answer comes after every earlier command has been carried out."""
        answer: Future[T] = Future()
        if self._mailbox.post(lambda: answer.set_result(question()), start=False):
            return answer.result()
        if self._mailbox.closed:
            self.join()
        return question()

    # Commands.

    def _enqueue(self, task: Task, assignment: Assignment) -> None:
        self._assignments[task] = assignment
        self._scheduler.add(assignment)

    def _cancel(self, task: Task) -> None:
        if assignment := self._assignments.pop(task, None):
            self._scheduler.withdraw(assignment)
            if worker := assignment.worker:
                worker.unassign()
                self._kill(worker, _RETIRED)

    def _promote(self, task: Task, priority: int) -> None:
        if assignment := self._assignments.get(task):
            assignment.priority = priority
            if self._scheduler.withdraw(assignment):
                self._scheduler.add(assignment)

    def _pause(self, token: object) -> None:
        if self._pauses is not None:
            self._pauses.add(token)
            self._roster.pause()

    def _resume(self, token: object | None) -> None:
        self._pauses = None if token is None or self._pauses is None else self._pauses - {token}
        if not self._pauses:
            self._roster.resume()

    def _stats(self) -> Stats:
        workers = tuple(
            WorkerStats(pid=each.process.pid, busy=bool(each.assignment), rss=each.process.memory(self._reader)[0])
            for each in self._roster.live
        )
        return Stats(workers=workers, **self._counts)

    def _stop(self, error: Error | None) -> None:
        self._stopping, self._last_error = True, error

    # The loop.

    def _serve(self, bell: int) -> None:
        # Writing to a dead worker must not kill a host that has left SIGPIPE at its default.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGPIPE})
        self._roster.listen(bell)
        try:
            while not self._stopping:
                self._turn(bell)
        except Exception as failure:  # the host is out of memory, or we have a bug; nobody may be left waiting
            self._last_error = PoolClosed(f"the pool's thread failed: {failure!r}")
            self._last_error.__cause__ = failure
        finally:
            self._mailbox.close()
            for command in self._mailbox.take():
                command()
            self._roster.kill_all()
            if self._last_error:
                self._endings += [(task, self._last_error) for task in self._assignments]
            self._assignments.clear()
            self._scheduler = Scheduler(self.width)
            self._end_warming(self._last_error or PoolClosed("the pool was closed while it was warming"))
            self._deliver()

    def _turn(self, bell: int) -> None:
        for worker, descriptor in self._roster.poll(self._sleep()):
            if worker is None:
                self._reader.read(bell)
            elif worker in self._roster.live:
                self._exchange(worker, descriptor)
        for command in self._mailbox.take():
            command()
        if not self._roster.paused and self._roster.now() >= self._next_check:
            self._check_limits()
        for grave in self._roster.deaths():
            self._on_death(grave)
        if not self._roster.paused and not self._stopping:
            self._dispatch()
        self._deliver()

    def _sleep(self) -> float | None:
        if self._roster.burying:
            return _REAP_SECONDS
        watching = not self._scheduler.can_spawn or any(worker.needs_watching for worker in self._roster.live)
        return max(self._next_check - self._roster.now(), 0) if watching and not self._roster.paused else None

    def _exchange(self, worker: Worker, descriptor: int) -> None:
        if descriptor == worker.process.requests:
            worker.send(self._roster.now())
            self._roster.watch_output(worker)
            return
        was_ready = worker.hello is not None
        try:
            result = worker.receive(self._reader, self._roster.now())
        except Lost as lost:
            self._kill(worker, lost.fault)
            return
        if worker.hello and not was_ready:
            self.hello, self._killed_starts = worker.hello, 0
        if result is not None:
            self._on_result(worker, result)

    def _check_limits(self) -> None:
        now = self._roster.now()
        self._next_check = now + _CHECK_SECONDS
        self._scheduler.can_spawn = now >= self._next_spawn
        for worker in list(self._roster.live):
            if worker.needs_watching and (fault := worker.fault(now)):
                self._kill(worker, fault)
        if self._limit.allocation_cap:
            usage = {worker: worker.process.memory(self._reader) for worker in self._roster.live if worker.lane}
            for worker, detail in self._limit.offenders(usage):
                if worker.hello:
                    self._kill(worker, Fault(Cause.MEMORY, detail))

    def _dispatch(self) -> None:
        while True:
            if not self._roster.live and not self._roster.burying:
                self._scheduler.can_spawn, self._next_spawn = True, 0.0
            if (step := self._scheduler.next_step()) is None:
                break
            if step.retire:
                self._kill(step.retire, _RETIRED)
            try:
                self._assign(step.worker or self._spawn(), step.job)
            except WorkerStartError as error:
                self._scheduler.add(step.job)
                self._on_failed_start(error)
        if self._warming:
            self._warm_up()

    def _warm_up(self) -> None:
        try:
            while len(self._roster.live) < max(self._warming.values()):
                self._scheduler.release(self._spawn())
        except WorkerStartError as error:
            self._on_failed_start(error)
        ready = sum(worker.hello is not None for worker in self._roster.live)
        for future, count in list(self._warming.items()):
            if self.hello and ready >= count:
                del self._warming[future]
                future.set_result(self.hello)

    def _spawn(self) -> Worker:
        worker = self._roster.spawn()
        self._counts["spawned"] += 1
        return worker

    def _assign(self, worker: Worker, assignment: Assignment) -> None:
        if assignment.family and isinstance(assignment.request, wire.Compile):
            more = assignment.family in self._scheduler.waiting_by_family
            assignment.request = assignment.request._replace(more_waiting=more)
        self._scheduler.occupy(worker, assignment.lane)
        worker.assign(assignment, self._roster.now())
        self._roster.watch_output(worker)

    def _kill(self, worker: Worker, fault: Fault) -> None:
        if worker in self._roster.live:
            self._scheduler.remove(worker)
            self._roster.kill(worker, fault)

    def _deliver(self) -> None:
        endings, self._endings = self._endings, []
        for task, ending in endings:
            task.deliver(ending)

    # Endings.

    def _on_result(self, worker: Worker, result: wire.Result) -> None:
        assignment = worker.unassign()
        assert assignment is not None and worker.hello is not None
        self._scheduler.release(worker)
        if result.status == wire.OUT_OF_MEMORY:  # there is no telling what NVRTC left half done
            self._kill(worker, _RETIRED)
        if assignment.task is None:
            return
        if worker.hello.identity != assignment.task.plan.toolkit.identity:
            result = result._replace(dependencies=None)  # the library was replaced under us: keep this out of the cache
        self._counts["compiled"] += 1
        self._end(assignment, result)
        waiting = self._scheduler.waiting_by_family[assignment.family]
        if not self._roster.paused and (
            own := self._precompiling.after(assignment, result, waiting, self._roster.live)
        ):
            self._assign(worker, own)

    def _on_death(self, grave: Grave) -> None:
        worker, fault = grave.worker, grave.fault
        began, status = worker.started is not None, worker.process.exit_status
        assignment = worker.unassign()
        if worker.hello is None and fault is not _RETIRED:
            if assignment:
                self._scheduler.add(assignment)
            # One that was killed from outside says nothing about the next, unless it keeps happening.
            self._killed_starts += 1
            by_chance = fault.blameless or (not fault.detail and status in (-signal.SIGKILL, -signal.SIGTERM))
            if not by_chance or self._killed_starts > self.width + _MAX_FALSE_STARTS:
                how = f"was killed because {fault.detail}" if fault.detail else describe_exit(status)
                self._on_failed_start(self._roster.start_error(worker, how))
        elif assignment and assignment.task:
            if self._deserves_another_try(assignment, worker, fault, began):
                self._scheduler.add(assignment)
                return
            printed = worker.process.take_printed()
            status = None if fault.detail else status
            cause = Cause.MEMORY if fault.cause is Cause.CRASH and _ran_out_of_memory(printed) else fault.cause
            if cause is not Cause.MEMORY:
                self._counts["crashes" if cause is Cause.CRASH else "timeouts"] += 1
            death = Death(cause=cause, detail=fault.detail, exit_status=status, printed=printed, seconds=grave.seconds)
            self._end(assignment, death)

    def _deserves_another_try(self, assignment: Assignment, worker: Worker, fault: Fault, began: bool) -> bool:
        if fault.blameless or not began:
            # A worker may exit between jobs, and each such retry uses one up, so those need no counting.
            assignment.false_starts += fault.blameless or not worker.served
            return assignment.false_starts < _MAX_FALSE_STARTS
        request = assignment.request
        on_header = isinstance(request, wire.Compile) and request.accelerate and assignment.family in worker.holds
        if on_header and fault.cause is not Cause.TIMEOUT and worker.process.exit_status != -signal.SIGKILL:
            assert isinstance(request, wire.Compile)
            assignment.request = request._replace(accelerate=False)  # the precompiled header may be to blame
            return True
        return False

    def _on_failed_start(self, error: Error) -> None:
        """The workers that there are carry on. If there are none, every waiting job fails, and nothing is retried."""
        self._end_warming(error)
        self._scheduler.can_spawn, self._next_spawn = False, self._roster.now() + _SPAWN_BACKOFF_SECONDS
        if not self._roster.live:
            for assignment in self._scheduler.withdraw_all():
                self._end(assignment, error)

    def _end(self, assignment: Assignment, ending: Ending) -> None:
        assert assignment.task is not None
        del self._assignments[assignment.task]
        self._endings.append((assignment.task, ending))

    def _end_warming(self, error: Error) -> None:
        while self._warming:
            self._warming.popitem()[0].set_exception(error)


def _ran_out_of_memory(output: bytes) -> bool:
    return reports_no_memory(readable(output[-4096:]))
