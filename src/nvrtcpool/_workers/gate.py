"""The last check before a job takes a worker. The cache's gate keeps back a job that another process is compiling."""

from collections.abc import Sized

from .jobs import Jobs
from .submission import Submission


class Gate:
    """The plain gate, which lets every job pass. Only the manager's thread calls a gate."""

    kept_free: Sized = ()  # a worker is kept free for each item

    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs

    def admits(self, submission: Submission) -> bool:
        """Whether the job may compile now. If not, the gate has deferred it or ended it."""
        return True

    def release(self, submission: Submission) -> None:
        """Frees what the gate holds for a submission, once its result is stored or is no longer wanted."""

    def tend(self) -> None:
        """Does the gate's periodic work. It is called at each check of the limits, for as long as any job runs."""

    def check_deferred(self) -> None:
        """Queues or ends the deferred jobs that need wait no longer."""

    def next_check(self) -> float | None:
        """The `time.monotonic` at which `check_deferred` is due, if any job is deferred."""
        return None

    def close(self) -> None:
        pass
