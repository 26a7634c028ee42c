"""What runs a pool's jobs: local workers, a server or Ray."""

from functools import partial

from nvrtcpool_worker.common.wire import Hello

from .._base.errors import Error
from .._base.loop import Loop, Respond
from .._model.outcomes import Stats
from .jobs import Jobs
from .submission import ENDED, QUEUED, Submission


class Backend(Loop):
    """Takes submissions from any thread, and gives each its reply from a thread of its own."""

    is_server = False  # a server counts its jobs and makes further attempts, such as fallbacks. Then the pool must not

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width  # the most compiles at once
        self.hellos: dict[str, Hello] = {}  # what each library said of itself, once a worker had loaded it
        self.jobs = Jobs()
        self._pauses: set[object] | None = set()  # None once pausing is over for good

    def submit(self, submission: Submission) -> None:
        try:
            self.start()
            if not self.post(partial(self._receive, submission)):
                raise self.why_closed()
        except Error as error:
            submission.deliver(error)

    def withdraw(self, submission: Submission) -> None:
        """Stops the submission if it has not ended, and releases its claim."""
        self.post(partial(self._withdraw, submission))

    def promote(self, submission: Submission, priority: int) -> None:
        self.post(partial(self.jobs.queue.promote, submission, priority))

    def pause(self, token: object) -> None:
        """Stops the workers, and waits until they have. They stay stopped until every token has been resumed."""
        self.request(partial(self._pause, token))

    def resume(self, token: object | None) -> None:
        """Ends the pause that has this token. With None, it ends all pauses, and later pauses have no effect."""
        self.post(partial(self._resume, token))

    def stats(self) -> Stats:
        """Describes the workers. The engine fills in the counts of jobs."""
        raise NotImplementedError

    def is_warm(self, count: int) -> bool:
        """Whether that many workers are known to be ready."""
        raise NotImplementedError

    # On the backend's thread.

    def warm(self, count: int, respond: Respond[object]) -> None:
        """Responds when that many workers are ready."""
        raise NotImplementedError

    def _set_paused(self, paused: bool, respond: Respond[object]) -> None:
        raise NotImplementedError

    def _receive(self, submission: Submission) -> None:
        self.jobs.unfinished.add(submission)  # first, so that it hears of any exception that ends this thread
        self._accept(submission)

    def _accept(self, submission: Submission) -> None:
        """Takes in a new submission. By default it is queued."""
        self.jobs.move(submission, QUEUED)

    def _withdraw(self, submission: Submission) -> None:
        if submission in self.jobs.unfinished:
            self.jobs.move(submission, ENDED)

    def _pause(self, token: object, respond: Respond[object]) -> None:
        if self._pauses is not None:
            self._pauses.add(token)
        self._set_paused(bool(self._pauses), respond)

    def _resume(self, token: object | None) -> None:
        was_paused = bool(self._pauses)
        self._pauses = None if token is None or self._pauses is None else self._pauses - {token}
        if was_paused and not self._pauses:
            self._set_paused(False, lambda _: None)

    def _finish(self) -> None:
        """Fails the jobs that are left. Without an error, the pool is closing, and cancels them itself."""
        self.jobs.deliver(self.error)
