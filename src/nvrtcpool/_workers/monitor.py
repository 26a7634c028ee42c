"""Acts on what becomes of work that has started: a reply, a passed limit or a death.

A death is the job's own only once the worker has said `Started`. Before that, the job goes back to the queue. Only the
manager's thread calls it.
"""

from dataclasses import dataclass

from nvrtcpool_worker.common import wire
from nvrtcpool_worker.common.printed import readable, reports_no_memory

from .._checkpoints.checkpoint import Checkpoint
from .._checkpoints.checkpoint_set import CheckpointSet
from .local_jobs import LocalJobs
from .scheduler import Scheduler
from .spawner import Spawner
from .submission import QUEUED, Cause, Death, Submission
from .worker import RETIRED, Fault, Lost, Worker, WorkerState
from .worker_set import DyingWorker, WorkerSet

_MAX_FALSE_STARTS = 3


@dataclass
class Monitor:
    _jobs: LocalJobs
    _scheduler: Scheduler
    _workers: WorkerSet
    _spawner: Spawner
    _checkpoints: CheckpointSet

    def hear(self, worker: Worker) -> wire.Message | None:
        """Acts on the worker's last message, and returns it."""
        try:
            message = worker.receive(self._workers.reader, self._workers.now())
        except Lost as lost:
            self._lose(worker, lost.fault)
            return None
        match message, worker.work:
            case wire.Result() as result, Submission() as job:
                self._on_result(worker, job, result)
            case wire.Declined() as why, Submission() as job if worker.origin:
                self._jobs.make_plain(job, why.reason)
                self._jobs.move(job, QUEUED)
                self._spawner.kill(worker)
                self._checkpoints.on_declined_job(worker.origin, why, worker.seconds(self._workers.now()))
            case wire.Declined() as why, Checkpoint() as checkpoint:
                worker.work = checkpoint.worker = None
                self._scheduler.release(worker)
                self._checkpoints.drop(checkpoint, why)
            case wire.Parked() as parked, Checkpoint() as checkpoint:
                self._scheduler.remove(worker)
                self._checkpoints.on_parked(checkpoint, parked)
            case wire.Result() | wire.Declined() | wire.Parked(), _:
                worker.state = WorkerState.WORKING
                self._lose(worker, Fault(detail="its reply was garbled: it answers another kind of request"))
        return message

    def check_limits(self) -> None:
        for worker, fault in self._workers.faults():
            self._lose(worker, fault)

    def reap(self) -> None:
        for dying in self._workers.deaths():
            worker, fault, job = dying.worker, dying.fault, dying.worker.work
            if dying.state is WorkerState.STARTING:
                if isinstance(job, Submission):
                    self._jobs.move(job, QUEUED)
                if not worker.origin and fault is not RETIRED:
                    self._spawner.on_early_death(worker, fault)
            elif isinstance(job, Submission) and not self._retry(job, dying):
                self._jobs.end(job, _death(dying))

    def _on_result(self, worker: Worker, job: Submission, result: wire.Result) -> None:
        assert worker.hello is not None
        if worker.hello.identity != job.lane.library.identity:
            result = result._replace(dependencies=None)  # the library was replaced under us: keep this out of the cache
            if isinstance(job.job.request, wire.Compile) and job.job.request.verbatim:  # its program has the old one
                result = wire.Result(wire.LIBRARY_REPLACED, "", {}, {}, result.seconds)
        self._jobs.end(job, result)
        self._scheduler.release(worker)
        if worker.origin or result.status == wire.OUT_OF_MEMORY:  # there is no telling what NVRTC left half done
            self._spawner.kill(worker)
        self._checkpoints.on_result(job, result, worker.origin)

    def _lose(self, worker: Worker, fault: Fault) -> None:
        """Its job stays with it until its death is reported."""
        if worker in self._workers.live:
            self._spawner.kill(worker, fault)
            self._checkpoints.on_lost_worker(worker, fault)

    def _retry(self, job: Submission, dying: DyingWorker) -> bool:
        if dying.state is WorkerState.WORKING and not dying.fault.blameless:
            return False
        # A worker that has served jobs may exit just as we send another. That retry is not counted: the replacement
        # is fresh, so it cannot loop.
        job.false_starts += dying.fault.blameless or not dying.worker.served
        if job.false_starts >= _MAX_FALSE_STARTS:
            return False
        if dying.worker.origin:
            self._jobs.make_plain(job, "its fork was lost through no fault of the job's")
        self._jobs.move(job, QUEUED)
        return True


def _death(dying: DyingWorker) -> Death:
    process, fault = dying.worker.process, dying.fault
    printed = process.take_printed()
    out_of_memory = fault.cause is Cause.CRASH and reports_no_memory(readable(printed[-4096:]))
    cause, status = Cause.MEMORY if out_of_memory else fault.cause, None if fault.detail else process.exit_status
    return Death(cause, fault.detail, status, printed, dying.seconds, cpu_seconds=fault.cpu_seconds)
