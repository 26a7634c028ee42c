"""Parks, forks and drops a pool's checkpoints, as its policy decides. Only the manager's thread calls it."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property

from nvrtcpool_worker.common import wire

from .._system.machine import memory_is_short, usable_cpus
from .._workers.local_jobs import LocalJobs
from .._workers.spawner import Spawner
from .._workers.submission import ENDED, QUEUED, Submission
from .._workers.worker import Fault, Worker, WorkerState
from .._workers.worker_set import WorkerSet
from .checkpoint import DROPPED, PARKED, Checkpoint
from .outline import Outline
from .policy import CheckpointPolicy, Route

POOL_KEEPS_SECONDS = 600.0
# Without use, after which a checkpoint is dropped if memory is short. This outlasts a search's pause for timing.
IDLE_SECONDS = 40
_LOOK_SECONDS = 2  # between looks at the machine's memory


class CheckpointSet:
    def __init__(
        self, policy: CheckpointPolicy, jobs: LocalJobs, workers: WorkerSet, spawner: Spawner, keep_seconds: float
    ) -> None:
        self._policy, self._jobs, self._workers, self._spawner = policy, jobs, workers, spawner
        self.all = policy.all
        self._keep_seconds, self._next_look = keep_seconds, 0.0
        self._wants_spare: Checkpoint | None = None

    @cached_property
    def cores(self) -> int:
        return usable_cpus()

    @property
    def has_dying_processes(self) -> bool:
        """Their descriptors are free only once they have been reaped."""
        return any(each.state is WorkerState.PARKED or each.worker.origin for each in self._workers.dying)

    @property
    def next_expiry(self) -> float:
        return max(min(each.last_used for each in self.all) + IDLE_SECONDS, self._next_look)

    def route(self, job: Submission, outline: Outline, free: int, reserved: Iterable[Submission], load: int) -> Route:
        """`load` compiles will be running, this job's included."""
        return self._follow(self._policy.route(job, outline, free, reserved, has_spare_core=load < self.cores))

    def plan_beside(self, job: Submission, outline: Outline) -> Checkpoint | None:
        return self._follow(self._policy.plan_beside(job, outline, self._idle(), memory_is_short)).make

    def give_core_to(self, job: Submission) -> bool:
        """Drops a checkpoint that is being made for no job, unless it is this job's. True if that has freed a core."""
        for each in self.all:
            fits = isinstance(job.outline, Outline) and each.fits(job.outline)
            if each.wanted_ahead and each.state is not PARKED and not each.held and not fits:
                self.drop(each)
                return True
        return False

    def fork(self, checkpoint: Checkpoint) -> Worker | None:
        """None if it cannot be forked, in which case it has been dropped."""
        try:
            fork, checkpoint.spare = checkpoint.spare or self._workers.fork(checkpoint), None
        except OSError as error:
            self.drop(checkpoint, wire.Declined(f"its checkpoint could not be forked: {error}", transient=True))
            return None
        self._wants_spare, checkpoint.last_used = checkpoint, self._workers.now()
        return fork

    def prepare_spare(self, busy: int) -> None:
        """A spare fork takes the next job's page faults ahead of time, on a core that has nothing else to do."""
        if (checkpoint := self._wants_spare) and checkpoint.served and busy < self.cores:
            self._wants_spare = None
            if checkpoint.state is PARKED and not checkpoint.spare and self._policy.has_room(checkpoint.size // 2):
                with suppress(OSError):
                    checkpoint.spare = self._workers.fork(checkpoint)

    def expire(self) -> None:
        now = self._workers.now()
        for each in list(self.all):
            if each.state is not PARKED and each.beside and each.beside.state is ENDED:  # it may hang as the job did
                self.drop(each)
            elif each.state is not PARKED or any(fork.origin is each and fork.work for fork in self._workers.live):
                each.last_used = now
        if now >= self._next_look and (idle := self._idle()):
            self._next_look, is_short = now + _LOOK_SECONDS, memory_is_short()
            for each in idle:
                if is_short or now >= each.last_used + self._keep_seconds:
                    self.drop(each)

    def give_way(self) -> None:
        for each in list(self.all):
            self.drop(each, wire.Declined("its checkpoint gave way when descriptors, processes or memory ran short"))

    def drop(self, checkpoint: Checkpoint, why: wire.Declined | None = None) -> None:
        """With a reason, the policy backs off from its prefix."""
        if checkpoint.state is not DROPPED:
            checkpoint.move(DROPPED)
            self._policy.remove(checkpoint, why)
            self._release_held(checkpoint)
            for worker in filter(None, (checkpoint.worker, checkpoint.spare)):
                worker.work = None
                self._spawner.kill(worker)

    def on_parked(self, checkpoint: Checkpoint, parked: wire.Parked) -> None:
        checkpoint.move(PARKED)
        checkpoint.parked, checkpoint.last_used = parked, self._workers.now()
        if self._policy.has_room(0):
            self._release_held(checkpoint)
        else:
            self.drop(checkpoint, wire.Declined("its checkpoint needs more memory than the pool may spend on them"))

    def on_result(self, job: Submission, result: wire.Result, origin: Checkpoint | None) -> None:
        if (why := self._policy.on_result(job, result, origin)) and origin:
            self.drop(origin, why)

    def on_declined_job(self, origin: Checkpoint, why: wire.Declined, seconds: float) -> None:
        if not self._policy.on_wasted_fork(origin, why, seconds):
            self.drop(origin, why)

    def on_lost_worker(self, worker: Worker, fault: Fault) -> None:
        if worker.origin and worker.origin.spare is worker:
            worker.origin.spare = None
        if worker.origin and worker.state is WorkerState.STARTING:
            self.drop(worker.origin, wire.Declined("its checkpoint gave no fork", transient=True))
        if isinstance(worker.work, Checkpoint):
            reason = f"its checkpoint was lost: {fault.detail or 'it died'}"
            transient = worker.state is not WorkerState.WORKING or fault.blameless
            self.drop(worker.work, wire.Declined(reason, transient=transient))

    def _idle(self) -> list[Checkpoint]:
        return [each for each in self.all if self._workers.now() >= each.last_used + IDLE_SECONDS]

    def _follow(self, route: Route) -> Route:
        for each in route.drop:
            self.drop(each)
        if route.make:
            self.all.append(route.make)
            route.make.last_used = self._workers.now()
        return route

    def _release_held(self, checkpoint: Checkpoint) -> None:
        for job in list(checkpoint.held):
            self._jobs.move(job, QUEUED)
