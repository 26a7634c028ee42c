"""How features attach to an engine. A *store* may have a job's result, and an *observer* sees the job end."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol, TypeAlias

from nvrtcpool_worker.common.reasons import WhyMissed
from nvrtcpool_worker.common.wire import Reason, Result

from .._base.errors import Error
from .._resolve.resolver import ResolvedJob
from .._workers.account import Account
from .._workers.submission import Reply

Ending: TypeAlias = Reply | Exception | None  # None for a cancelled job


class Claim(Protocol):
    """A place in a store for the result of a job that has missed. Only jobs with a claim can share a compile."""

    @property
    def key(self) -> str: ...

    def look_again(self, job: ResolvedJob) -> Result | Reason:
        """Reads the result that another process has stored since the miss, or says why that does not serve the job."""

    def keep(self, job: ResolvedJob, result: Result) -> None:
        """Stores the result, if it may be stored."""

    def still_holds(self, job: ResolvedJob, reply: Reply) -> bool:
        """Whether the reply is true for an equal job that came after the compile had begun."""


class Miss(NamedTuple):
    reasons: tuple[Reason, ...] = ()
    claim: Claim | None = None
    of_packs: str = ""  # why no pack served the job, in words that go with its result or its error


# A hit, or why the job cannot even be submitted, or a miss.
Found: TypeAlias = Result | Error | Miss


class Store:
    """Keeps results. This plain store stands in for a cache that is off."""

    _MISS = Miss((WhyMissed.CACHE_OFF(),))

    def look_up(self, job: ResolvedJob, *, quietly: bool) -> Found:
        """Looks for the job's result. It must not log if `quietly`, since the delivery thread runs no handlers."""
        return self._MISS

    def close(self) -> None:
        """Waits for the store's work in the background."""


WhileNone: TypeAlias = Callable[[Callable[[ResolvedJob], bool], bool], AbstractContextManager[bool]]


class Observer:
    while_none: WhileNone  # `InFlight.while_none`, which the engine sets

    def on_end(self, job: ResolvedJob, ending: Ending, account: Account) -> None:
        """Takes note of a job's end. It is called once for each job, on any thread, before the caller is answered."""

    def close(self) -> None:
        """Waits for the observer's work in the background."""
