"""Why a job was compiled, and which workers spent time on it. Times are seconds since the epoch."""

import os
from dataclasses import dataclass, field
from itertools import count

_pools = count(1)


@dataclass(slots=True)
class Span:
    """One request's time on a worker."""

    what: str  # "compile" or "checkpoint"
    pool: str
    worker: int  # its number in the pool, which no other busy worker has
    began: float
    ended: float | None = None


@dataclass(slots=True)
class Account:
    """All the attempts at a job add to one account."""

    miss: str = ""
    spans: list[Span] = field(default_factory=list)
    shared: bool = False  # the job only waited for the compile of an equal job


def new_pool_name() -> str:
    return f"{os.uname().nodename}:{os.getpid()}:{next(_pools)}"
