"""Puts queued jobs on workers: it claims each job's cache entry, routes it, and sends its request.

A job goes to a fork of a parked checkpoint, or is held by a checkpoint that is being made, or goes to a plain worker.
Only the manager's thread calls it.
"""

import time
from collections import Counter
from dataclasses import dataclass, field

from nvrtcpool_worker.common import wire

from .._base.errors import Error
from .._checkpoints.checkpoint import PARKED, PARSING, Checkpoint
from .._checkpoints.checkpoint_set import CheckpointSet
from .._checkpoints.outline import Outline
from .account import Span, new_pool_name
from .local_jobs import LocalJobs
from .scheduler import Opening, Scheduler
from .spawner import Spawner
from .submission import ENDED, HELD, QUEUED, RESERVED, RUNNING, Submission
from .worker import Worker, WorkerState
from .worker_set import WorkerSet

_MAX_HELD = 64  # a client's jobs, for each worker, that are taken from the queue only to wait for a checkpoint
_BESIDE_SECONDS = 0.01  # by when the jobs that were submitted together with a job have arrived


@dataclass
class Dispatcher:
    _jobs: LocalJobs
    _scheduler: Scheduler
    _workers: WorkerSet
    _spawner: Spawner
    _checkpoints: CheckpointSet
    _newcomers: list[Worker] = field(default_factory=list)
    _pool_name: str = field(default_factory=new_pool_name)

    def dispatch(self) -> None:
        while self._newcomers:
            if (worker := self._newcomers.pop()) in self._workers.live and worker.work:
                self._assign(worker, worker.work)
            elif worker in self._workers.live and worker.origin:
                self._workers.request(worker, wire.Prefault())
        while self._jobs.queue:
            self._spawner.resume_if_no_workers()
            if step := self._scheduler.next_step(self._clients_at_their_limit()):
                if self._jobs.take_claim(step[0]):
                    self._route(*step)
            elif not self._frees_a_core():
                break
        self._checkpoints.prepare_spare(len(self._scheduler.busy))

    def make_checkpoint_beside(self) -> None:
        """Gives a core that has nothing to do to a job that has run for a while: a fork, for as long as it saved."""
        now, busy = self._workers.now(), self._scheduler.busy
        for worker in list(busy):
            if self._jobs.queue or not self._scheduler.free or len(busy) >= self._checkpoints.cores:
                return
            job, origin = worker.work, worker.origin
            if not (isinstance(job, Submission) and isinstance(job.outline, Outline)) or job.was_weighed:
                continue
            patience = origin.parked.seconds if origin and origin.parked else _BESIDE_SECONDS
            is_under_way = worker.state is WorkerState.WORKING or (worker.state is WorkerState.STARTING and not origin)
            if is_under_way and worker.seconds(now) >= patience:
                job.was_weighed = True
                if origin:
                    origin.outgrown = worker.process.is_parsing()
                self._make(self._checkpoints.plan_beside(job, job.outline))

    def on_ready(self, worker: Worker) -> None:
        """A new worker's job is routed again, since more jobs may be waiting by now. Others wait for `dispatch`."""
        if isinstance(worker.work, Submission) and not worker.origin:
            self._jobs.move(worker.work, QUEUED)
            self._scheduler.release(worker)
        elif worker.work or worker.origin:
            self._newcomers.append(worker)

    def cancel(self, job: Submission) -> None:
        at = job.at
        self._jobs.move(job, ENDED)
        if isinstance(at, Worker):
            self._spawner.kill(at)
        elif isinstance(at, Checkpoint) and not at.held and not at.wanted_ahead:
            self._checkpoints.drop(at)

    def _frees_a_core(self) -> bool:
        has_guesses = not self._scheduler.free and any(each.wanted_ahead for each in self._checkpoints.all)
        return has_guesses and self._checkpoints.give_core_to(self._jobs.queue.heads()[0])

    def _clients_at_their_limit(self) -> list[int]:
        most = _MAX_HELD * self._scheduler.width
        if not self._scheduler.free or sum(len(each.held) for each in self._checkpoints.all) < most:
            return []
        held = Counter(job.job.client for each in self._checkpoints.all for job in each.held)
        return [client for client, count in held.items() if count >= most]

    def _route(self, job: Submission, opening: Opening) -> None:
        if isinstance(job.outline, str):
            self._start(job, opening, job.outline)
            return
        works = (worker.work for worker in self._scheduler.busy)
        reserved = (work for work in works if isinstance(work, Submission) and work.state is RESERVED)
        free = self._scheduler.free
        load = len(self._scheduler.busy) + (free if self._jobs.queue else 1)
        checkpoint, why_plain, make, _ = self._checkpoints.route(job, job.outline, free, reserved, load)
        if checkpoint is None:
            self._start(job, opening, why_plain)
        elif checkpoint.state is not PARKED:
            self._jobs.move(job, HELD, checkpoint)
            checkpoint.timeout = min(checkpoint.timeout, job.timeout)
        elif fork := self._checkpoints.fork(checkpoint):
            self._assign(fork, job)
        else:
            self._jobs.move(job, QUEUED)
        self._make(make)

    def _make(self, checkpoint: Checkpoint | None) -> None:
        if checkpoint and (opening := self._scheduler.opening(checkpoint.lane)):
            self._start(checkpoint, opening)
        elif checkpoint:
            self._checkpoints.drop(checkpoint)

    def _start(self, work: Submission | Checkpoint, opening: Opening, why_plain: str = "") -> None:
        if opening.retire:
            self._spawner.kill(opening.retire)
        if not isinstance(worker := opening.worker or self._spawner.spawn(work.lane.library), Error):
            self._assign(worker, work, why_plain)
            return
        if isinstance(work, Submission):
            self._jobs.move(work, QUEUED)
        else:
            self._checkpoints.drop(work)
        self._spawner.on_failed_spawn(worker, work.lane.library)

    def _assign(self, worker: Worker, work: Submission | Checkpoint, why_plain: str = "") -> None:
        self._scheduler.occupy(worker, work.lane)
        is_ready = worker.state is not WorkerState.STARTING
        if isinstance(work, Checkpoint):
            worker.work, work.worker = work, worker
            if is_ready:
                work.move(PARSING)
                worker.process.reserve_descriptors()
                self._request(worker, work.request, work.beside or next(iter(work.held), None))
            return
        self._jobs.move(work, RUNNING if is_ready else RESERVED, worker)
        if is_ready:
            request = work.job.request
            if isinstance(request, wire.Compile):
                request = request._replace(why_plain=why_plain)
            self._request(worker, request, work)

    def _request(self, worker: Worker, request: wire.Request, job: Submission | None) -> None:
        """The worker's time goes on the job's account."""
        number, is_checkpoint = self._scheduler.busy[worker], isinstance(request, wire.Park)
        worker.span = Span("checkpoint" if is_checkpoint else "compile", self._pool_name, number, time.time())
        if job:
            job.account.spans.append(worker.span)
        self._workers.request(worker, request)
