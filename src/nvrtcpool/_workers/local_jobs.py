"""A local pool's jobs: which worker or checkpoint has each, and which wait for another process."""

import time

from .._cache import Claim, Claims, Verdict
from .._checkpoints.checkpoint import Checkpoint
from .._checkpoints.policy import CheckpointPolicy
from .submission import DEFERRED, HELD, QUEUED, RESERVED, Jobs, JobState, Submission
from .worker import Worker


class LocalJobs(Jobs):
    def __init__(self, policy: CheckpointPolicy, claims: Claims | None) -> None:
        super().__init__()
        self._policy, self._claims = policy, claims
        self.deferred: dict[Submission, None] = {}
        # Claims whose new entry is being read. Each keeps an opening, in case the entry does not suit its job.
        self.being_read: set[Claim | None] = set()
        self._requeued: list[Submission] = []

    @property
    def next_check(self) -> float:
        return min(job.claim.next_check for job in self.deferred if job.claim)

    def move(self, job: Submission, state: JobState, at: object = None) -> None:
        self.deferred.pop(job, None)
        if isinstance(job.at, Checkpoint):
            del job.at.held[job]
        elif isinstance(job.at, Worker):
            job.at.work = None
        super().move(job, state, at)
        if state is QUEUED and self._claims and job.claim in self._claims.held:
            self.being_read.discard(job.claim)
            self._requeued.append(job)
        elif state is DEFERRED:
            self.deferred[job] = None
        elif isinstance(at, Checkpoint):
            at.held[job] = None
            self.release_claim(job)  # other processes may be able to start it sooner
        elif isinstance(at, Worker):
            at.work = job
        (self._policy.enter if state in (QUEUED, HELD, RESERVED) else self._policy.leave)(job)

    def make_plain(self, job: Submission, reason: str) -> None:
        self._policy.leave(job)
        job.outline = reason

    def take_claim(self, job: Submission) -> bool:
        """Whether the job may compile now. If not, it has been deferred or ended."""
        verdict = self._claims.take(job.claim, time.monotonic()) if self._claims and job.claim else Verdict.GO
        if verdict is Verdict.WAIT:
            self.move(job, DEFERRED)
        elif verdict is Verdict.STORED:
            self.being_read.add(job.claim)
            self.end(job, verdict)
        return verdict is Verdict.GO

    def release_claim(self, job: Submission) -> None:
        if self._claims and job.claim:
            self._claims.release(job.claim)
            self.being_read.discard(job.claim)

    def tend_claims(self) -> None:
        """Shows that our claims are alive, and releases each claim whose job came back and has not started again."""
        while self._requeued:
            if (job := self._requeued.pop()).state is QUEUED:
                self.release_claim(job)
        if self._claims:
            self._claims.beat(time.monotonic())

    def check_deferred(self) -> None:
        now = time.monotonic()
        for job in list(self.deferred):
            if self._claims and job.claim and now >= job.claim.next_check:
                if (verdict := self._claims.check(job.claim, now)) is Verdict.GO:
                    self.move(job, QUEUED)
                elif verdict is Verdict.STORED:
                    self.end(job, verdict)
