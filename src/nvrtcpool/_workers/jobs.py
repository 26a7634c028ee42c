"""A backend's unfinished submissions. Every change of a submission's state comes through `Jobs.move`."""

from collections import deque
from collections.abc import Callable

from .._base.errors import Error
from .queue import JobQueue
from .submission import ENDED, QUEUED, RESERVED, RUNNING, TRANSITIONS, JobState, Reply, Stored, Submission


class Jobs:
    def __init__(self) -> None:
        self.queue = JobQueue()
        self.unfinished: set[Submission] = set()
        self.watchers: list[Callable[[Submission, object], None]] = []  # told of each move, and of the place it left
        self._replies: deque[tuple[Submission, Reply | Stored]] = deque()

    def move(self, submission: Submission, state: JobState, at: object = None) -> None:
        """Changes a submission's state, updates the queue, and tells the watchers. `at` is what now has the job."""
        before, left = submission.state, submission.at
        assert state in TRANSITIONS[before], f"a job cannot go from {before.name} to {state.name}"
        submission.state, submission.at = state, at
        submission.has_run |= state is RUNNING
        if state is QUEUED:
            self.queue.add(submission, keeps_turn=before is RESERVED)
        elif before is QUEUED:
            self.queue.withdraw(submission)
        if state is ENDED:
            self.unfinished.remove(submission)
        for watcher in self.watchers:
            watcher(submission, left)

    def end(self, submission: Submission, reply: Reply | Stored) -> None:
        """Ends a submission. Its reply waits for `deliver`, so that the backend can first hand out more work."""
        self.move(submission, ENDED)
        self._replies.append((submission, reply))

    def deliver(self, error: Error | None = None) -> None:
        """Passes on the replies so far. With an error, every unfinished submission gets that error."""
        while self._replies:
            submission, reply = self._replies.popleft()
            submission.deliver(reply)
        while error and self.unfinished:
            self.unfinished.pop().deliver(error)
