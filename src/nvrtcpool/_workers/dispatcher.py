"""Puts jobs on workers, and acts on what becomes of them. Only the manager's thread calls it.

A job is in the scheduler's queue, asking whether to start, held by a checkpoint that is being made, or a worker's
`work`. A worker that is still starting only reserves its job a place: the job is routed afresh when it is ready, by
which time more may be waiting.

A job ends in `_on_result`, `_on_lost_job` or `_on_failed_start`, or by being cancelled.
"""

from collections.abc import Callable, Iterator
from functools import cached_property

from nvrtcpool_worker.common import wire
from nvrtcpool_worker.common.printed import readable, reports_no_memory

from .._base.errors import Error, WorkerStartError
from .._base.machine import usable_cpus
from .._resolve.backend import Cause, Death, Deliver, Submission
from . import checkpoints
from .checkpoints import Checkpoint, Checkpoints
from .scheduler import Place, Scheduler
from .spawner import Spawner
from .worker import Fault, Lost, State, Worker
from .worker_set import DyingWorker, WorkerSet

_MAX_FALSE_STARTS = 3
_MAX_HELD = 64  # jobs for each worker that are taken from the queue only to wait for a checkpoint
_RETIRED = Fault(detail="it was no longer wanted")
_UNPROFITABLE = wire.Declined("its forks cost more time than its checkpoint saved")
_IN_THE_WAY = wire.Declined("its checkpoint gave way when descriptors, processes or memory ran short")


class Dispatcher:
    def __init__(self, width: int, workers: WorkerSet, end: Deliver, start_failed: Callable[[Error], None]) -> None:
        self._workers, self._end, self._start_failed = workers, end, start_failed
        self._scheduler: Scheduler[Submission, Worker] = Scheduler(width)
        self.spawner = Spawner(self._scheduler, workers, self._on_failed_start)
        self._checkpoints = Checkpoints()
        self._wants_spare: Checkpoint | None = None
        self._newcomers: list[Worker] = []

    @cached_property
    def _cores(self) -> int:
        return usable_cpus()

    def plain_workers(self, library: str) -> list[Worker]:
        own = (each for each in self._scheduler.workers if each.library == library)
        return [each for each in own if not each.origin and not isinstance(each.work, Checkpoint)]

    @property
    def needs_watching(self) -> bool:
        return not self._scheduler.can_spawn or any(worker.needs_watching for worker in self._workers.live)

    @property
    def holds_checkpoints(self) -> bool:
        """Until their processes are reaped, and their descriptors closed."""
        dying = self._workers.dying
        return bool(self._checkpoints.all) or any(each.state is State.PARKED or each.worker.origin for each in dying)

    @property
    def next_expiry(self) -> float | None:
        return min((each.last_used + checkpoints.IDLE_SECONDS for each in self._checkpoints.all), default=None)

    def add(self, job: Submission) -> None:
        self._scheduler.queue.add(job)
        self._checkpoints.enter(job)

    def proceed(self, job: Submission) -> None:
        if job in self._scheduler.asking:
            self._scheduler.asking.remove(job)
            self._scheduler.queue.put_back(job)
            job.ask = None

    def promote(self, job: Submission, priority: int) -> None:
        self._scheduler.queue.promote(job, priority)

    def cancel(self, job: Submission) -> None:
        self._checkpoints.leave(job)
        self._scheduler.asking.discard(job)
        if self._scheduler.queue.withdraw(job):
            return
        for each in list(self._checkpoints.all):
            if each.held.pop(job, True) is None and not each.held and not each.wanted_ahead:
                self._drop(each, None)
        for worker in (*self._workers.live, *(each.worker for each in self._workers.dying)):
            if worker.work is job:
                worker.work = None
                self._kill(worker, _RETIRED)

    def hear(self, worker: Worker) -> None:
        try:
            message = worker.receive(self._workers.reader, self._workers.now())
        except Lost as lost:
            self._kill(worker, lost.fault)
            return
        match message, worker.work:
            case wire.Hello() | wire.Forked(), _:
                self._on_ready(worker)
            case wire.Result() as result, Submission() as job:
                self._on_result(worker, job, result)
            case wire.Declined() as why, Submission() as job if worker.origin:
                self._on_handed_back(worker, worker.origin, job, why)
            case wire.Declined() as why, Checkpoint() as checkpoint:
                worker.work = checkpoint.worker = None
                self._scheduler.release(worker)
                self._drop(checkpoint, why)
            case wire.Parked() as parked, Checkpoint() as checkpoint:
                self._on_parked(worker, checkpoint, parked)
            case wire.Result() | wire.Declined() | wire.Parked(), _:
                worker.state = State.WORKING
                self._kill(worker, Fault(detail="its reply was garbled: it answers another kind of request"))

    def check_limits(self) -> None:
        now = self._workers.now()
        self.spawner.resume_if_due(now)
        for worker, fault in self._workers.faults(self.hear):
            self._kill(worker, fault)
        for each in list(self._checkpoints.all):
            if not each.parked or any(worker.origin is each and worker.work for worker in self._workers.live):
                each.last_used = now
            elif now >= each.last_used + checkpoints.IDLE_SECONDS:
                self._drop(each, None)

    def reap(self) -> None:
        for dying in self._workers.deaths():
            self._on_death(dying)

    def dispatch(self) -> None:
        self._instruct_newcomers()
        while sum(len(each.held) for each in self._checkpoints.all) < _MAX_HELD * self._scheduler.width:
            self.spawner.resume_if_no_workers()
            if (step := self._scheduler.next_step()) is None:
                break
            job, place = step
            if job.ask:
                self._scheduler.asking.add(job)
                job.ask(job)
            else:
                self._route(job, place)
        self._prepare_spare()

    def warm(self, count: int, library: str) -> None:
        try:
            while len(self.plain_workers(library)) < count:
                self._scheduler.release(self.spawner.spawn(library))
        except WorkerStartError as error:
            self.spawner.on_failed_spawn(error, library)

    def drop_checkpoints(self) -> None:
        for each in list(self._checkpoints.all):
            self._drop(each, _IN_THE_WAY)

    # Starting.

    def _route(self, job: Submission, place: Place[Worker]) -> None:
        route = self._checkpoints.route(job, self._scheduler.free, self._reserving())
        for each in route.drop:
            self._drop(each, None)
        if route.make:
            self._checkpoints.all.append(route.make)
            route.make.last_used = self._workers.now()
        if route.checkpoint is None:
            if route.make:  # it must not come back to wait for that one
                self._make_plain(job, route.why_plain)
            self._start(job, place, route.why_plain)
        elif route.checkpoint.parked:
            self._fork(job, route.checkpoint)
        else:
            route.checkpoint.held[job] = None
            route.checkpoint.timeout = min(route.checkpoint.timeout, job.timeout)
        if route.make:
            own_place = place if route.make is route.checkpoint else self._scheduler.place(job.lane)
            if own_place is None:
                self._drop(route.make, None)
            else:
                self._start(route.make, own_place)

    def _reserving(self) -> Iterator[Submission]:
        yield from self._scheduler.asking
        for worker in self._scheduler.busy:
            if worker.state is State.STARTING and isinstance(worker.work, Submission):
                yield worker.work

    def _start(self, work: Submission | Checkpoint, place: Place[Worker], why_plain: str = "") -> None:
        if place.retire:
            self._kill(place.retire, _RETIRED)
        try:
            worker = place.worker or self.spawner.spawn(work.library)
        except WorkerStartError as error:
            self._take_back(work)
            self.spawner.on_failed_spawn(error, work.library)
        else:
            self._assign(worker, work, why_plain)

    def _fork(self, job: Submission, checkpoint: Checkpoint) -> None:
        try:
            fork, checkpoint.spare = checkpoint.spare or self._workers.fork(checkpoint), None
        except OSError as error:
            self._drop(checkpoint, wire.Declined(f"its checkpoint could not be forked: {error}", passing=True))
            self.add(job)
        else:
            self._assign(fork, job)
            self._wants_spare = checkpoint

    def _prepare_spare(self) -> None:
        """Only a core that has nothing else to do takes a later job's page faults."""
        checkpoint = self._wants_spare
        if checkpoint and checkpoint.served and len(self._scheduler.busy) < self._cores:
            self._wants_spare = None
            if not checkpoint.spare and self._checkpoints.has_room(checkpoint.size // 2):
                try:
                    checkpoint.spare = self._workers.fork(checkpoint)
                except OSError:
                    return

    def _assign(self, worker: Worker, work: Submission | Checkpoint, why_plain: str = "") -> None:
        self._scheduler.occupy(worker, work.lane)
        worker.work = work
        if isinstance(work, Checkpoint):
            work.worker = worker
        if worker.state is State.STARTING:
            return
        request = work.request if isinstance(work, Checkpoint) else work.job.request
        if isinstance(work, Submission):
            self._checkpoints.leave(work)
            work.dispatched = True
        else:
            worker.process.reserve_descriptors()
        self._workers.ask(
            worker, request._replace(why_plain=why_plain) if isinstance(request, wire.Compile) else request
        )

    def _on_ready(self, worker: Worker) -> None:
        if worker.hello and not worker.origin:
            self.spawner.on_hello(worker.library, worker.hello)
        if isinstance(job := worker.work, Submission) and not worker.origin:
            worker.work = None
            self._scheduler.release(worker)
            self._scheduler.queue.put_back(job)
        elif worker.work or worker.origin:
            self._newcomers.append(worker)

    def _instruct_newcomers(self) -> None:
        """Not in `_on_ready`, which a pause does not hold back."""
        while self._newcomers:
            if (worker := self._newcomers.pop()) not in self._workers.live:
                continue
            if worker.work:
                self._assign(worker, worker.work)
            else:
                self._workers.ask(worker, wire.Prefault())

    # Checkpoints.

    def _on_parked(self, worker: Worker, checkpoint: Checkpoint, parked: wire.Parked) -> None:
        self._scheduler.remove(worker)
        checkpoint.parked, checkpoint.last_used = parked, self._workers.now()
        if self._checkpoints.has_room(0):
            self._release_held(checkpoint)
        else:
            self._drop(checkpoint, wire.Declined("its checkpoint needs more memory than the pool may spend on them"))

    def _on_handed_back(self, fork: Worker, origin: Checkpoint, job: Submission, why: wire.Declined) -> None:
        fork.work = None
        self._kill(fork, _RETIRED)
        if why.used or why.passing or not self._checkpoints.on_wasted_fork(origin, fork.seconds(self._workers.now())):
            self._drop(origin, why)
        self._make_plain(job, why.reason)
        self.add(job)

    def _make_plain(self, job: Submission, why: str) -> None:
        self._checkpoints.leave(job)
        job.outline = why

    def _drop(self, checkpoint: Checkpoint, why: wire.Declined | None) -> None:
        """Its forks that have jobs carry on."""
        if checkpoint not in self._checkpoints.all:
            return
        self._checkpoints.remove(checkpoint, why)
        self._release_held(checkpoint)
        if self._wants_spare is checkpoint:
            self._wants_spare = None
        for worker in filter(None, (checkpoint.worker, checkpoint.spare)):
            worker.work = None
            self._kill(worker, _RETIRED)

    def _release_held(self, checkpoint: Checkpoint) -> None:
        held, checkpoint.held = checkpoint.held, {}
        for job in held:
            self._scheduler.queue.add(job)

    # Endings.

    def _on_result(self, worker: Worker, job: Submission, result: wire.Result) -> None:
        assert worker.hello is not None
        worker.work = None
        self._scheduler.release(worker)
        if worker.origin or result.status == wire.OUT_OF_MEMORY:  # there is no telling what NVRTC left half done
            self._kill(worker, _RETIRED)
        if worker.hello.identity != job.job.toolkit.identity:
            result = result._replace(dependencies=None)  # the library was replaced under us: keep this out of the cache
        self._end(job, result)
        if not self._checkpoints.on_result(job, result, worker.origin) and worker.origin:
            self._drop(worker.origin, _UNPROFITABLE)

    def _kill(self, worker: Worker, fault: Fault) -> None:
        if worker not in self._workers.live:
            return
        self._scheduler.remove(worker)
        self._workers.kill(worker, fault)
        if worker.origin and worker.origin.spare is worker:
            worker.origin.spare = None
        if worker.origin and worker.state is State.STARTING and fault is not _RETIRED:
            self._drop(worker.origin, wire.Declined("its checkpoint gave no fork", passing=True))
        if isinstance(work := worker.work, Checkpoint):
            passing = worker.state is not State.WORKING or fault.blameless
            self._drop(work, wire.Declined(f"its checkpoint was lost: {fault.detail or 'it died'}", passing=passing))

    def _on_death(self, dying: DyingWorker) -> None:
        worker, fault, job = dying.worker, dying.fault, dying.worker.work
        worker.work = None
        if dying.state is State.STARTING:
            if job:
                self._take_back(job)
            if not worker.origin and fault is not _RETIRED:
                self.spawner.on_early_death(worker, fault)
        elif isinstance(job, Submission):
            if fault.blameless or dying.state is not State.WORKING:
                # A worker may exit between jobs, and each such retry uses one up, so those need no counting.
                job.false_starts += fault.blameless or not worker.served
                if job.false_starts < _MAX_FALSE_STARTS:
                    if worker.origin:
                        self._make_plain(job, "its fork was lost through no fault of the job's")
                    self.add(job)
                    return
            self._on_lost_job(job, dying)

    def _on_lost_job(self, job: Submission, dying: DyingWorker) -> None:
        process, fault = dying.worker.process, dying.fault
        printed = process.take_printed()
        cause = Cause.MEMORY if fault.cause is Cause.CRASH and _ran_out_of_memory(printed) else fault.cause
        status = None if fault.detail else process.exit_status
        self._end(job, Death(cause, fault.detail, status, printed, dying.seconds, cpu_seconds=fault.cpu_seconds))

    def _on_failed_start(self, error: Error, library: str) -> None:
        """The library's workers carry on. If there are none, every job that waits for one fails, and is not retried."""
        self._start_failed(error)
        if not any(worker.library == library for worker in self._scheduler.workers):
            for job in self._scheduler.queue.withdraw_all(lambda job: job.library == library):
                self._checkpoints.leave(job)
                self._end(job, error)

    def _take_back(self, work: Submission | Checkpoint) -> None:
        if isinstance(work, Submission):
            self.add(work)
        else:
            self._drop(work, None)


def _ran_out_of_memory(output: bytes) -> bool:
    return reports_no_memory(readable(output[-4096:]))
