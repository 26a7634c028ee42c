"""Acts on what becomes of work that has started: a reply, a passed limit or a death.

This is where a crash costs one job. A worker that dies, or passes a limit, is killed and later reaped. If it had said
`Started`, its job ends with a `Death`. If not, the job had no part in it, and goes back to the queue. The next job that
needs a worker gets a new one. Only the manager's thread calls the monitor.
"""

from nvrtcpool_worker.common import wire
from nvrtcpool_worker.common.printed import readable, reports_no_memory

from .._resolve.memory import MemoryLimit
from .router import Parts, Router
from .submission import QUEUED, Cause, Death, Submission
from .worker import Fault, Lost, Worker, WorkerState
from .worker_set import DyingWorker

_MAX_FALSE_STARTS = 3


class Monitor:
    def __init__(self, parts: Parts, router: Router, limit: MemoryLimit) -> None:
        self._jobs, self._scheduler = parts.jobs, parts.scheduler
        self._workers, self._spawner = parts.workers, parts.spawner
        self._router, self._limit = router, limit

    def hear(self, worker: Worker) -> wire.Message | None:
        """Reads what a worker has sent, acts on its last message, and returns that."""
        work = worker.work
        try:
            message = worker.receive(self._workers.reader, self._workers.now())
        except Lost as lost:
            self._lose(worker, lost.fault)
            return None
        if isinstance(message, wire.Hello):
            self._spawner.on_hello(worker)
            if isinstance(work, Submission):  # it is routed again, since more urgent jobs may have come
                self._jobs.move(work, QUEUED)
                self._scheduler.release(worker)
        elif isinstance(message, wire.Result) and isinstance(work, Submission):
            self._on_result(worker, work, message)
        if message is not None:
            self._router.on_message(worker, work, message)
        return message

    def check_limits(self) -> None:
        """Kills the workers that are over their time or their memory, or that have fallen silent."""
        for worker, fault in self._workers.late():
            self._lose(worker, fault)
        if self._limit.allocation_cap:
            started = (worker for worker in self._workers.live if worker.state is not WorkerState.STARTING)
            usage = {worker: worker.process.memory(self._workers.reader) for worker in started}
            expendable = [worker for worker in usage if worker.is_lent and not isinstance(worker.work, Submission)]
            for worker, detail in self._limit.offenders(usage, expendable, self._router.bytes_counted_twice):
                self._lose(worker, Fault(Cause.MEMORY, detail))

    def reap(self) -> None:
        """Ends or queues again the job of each killed worker whose exit status is known by now."""
        for dying in self._workers.deaths():
            submission = dying.worker.work
            if isinstance(submission, Submission):
                if dying.state is WorkerState.STARTING or _deserves_another_try(submission, dying):
                    self._jobs.move(submission, QUEUED)
                else:
                    self._jobs.end(submission, _death(dying))
            self._spawner.on_death(dying.worker, dying.fault)

    def _on_result(self, worker: Worker, submission: Submission, result: wire.Result) -> None:
        """Ends a job with its result, adds why it had no checkpoint, and frees the worker."""
        assert worker.hello is not None
        if worker.hello.identity != submission.lane.library.identity:  # without its dependencies, nothing stores it
            result = result._replace(dependencies=None, is_of_new_library=True)
        if (
            (why := submission.why_plain)
            and result.method == "plain"
            and isinstance(submission.job.request, wire.Compile)
        ):
            result = result._replace(explanation=why.text, plain_code=why.code)
        self._jobs.end(submission, result)
        self._scheduler.release(worker)
        if result.status == wire.OUT_OF_MEMORY:  # there is no telling what NVRTC left half done
            self._spawner.kill(worker)

    def _lose(self, worker: Worker, fault: Fault) -> None:
        """Kills a worker. Its job stays with it until `reap`."""
        if worker in self._workers.live:
            self._spawner.kill(worker, fault)
            self._router.on_lost_worker(worker, fault)


def _deserves_another_try(submission: Submission, dying: DyingWorker) -> bool:
    """Decides whether to queue a job again after its worker died, and counts the loss against the job's tries."""
    if dying.state is WorkerState.WORKING and not dying.fault.blameless:
        return False
    # A worker that has served jobs may exit just as we send another. That is not counted: the replacement is fresh, so
    # it cannot happen again.
    if dying.fault.blameless or not dying.worker.served:
        submission.false_starts += 1
    return submission.false_starts < _MAX_FALSE_STARTS


def _death(dying: DyingWorker) -> Death:
    process, fault = dying.worker.process, dying.fault
    printed = process.take_printed()
    out_of_memory = fault.cause is Cause.CRASH and reports_no_memory(readable(printed[-4096:]))
    cause, status = Cause.MEMORY if out_of_memory else fault.cause, None if fault.detail else process.exit_status
    return Death(cause, fault.detail, status, printed, dying.seconds, cpu_seconds=fault.cpu_seconds)
