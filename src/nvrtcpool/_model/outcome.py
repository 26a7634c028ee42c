"""What `map` yields."""

from dataclasses import dataclass

from .._base.errors import ConfigError
from .._base.public import public
from .binary import Binary
from .errors import CompileError
from .job import Job


@public
@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What came of one job: a `binary`, or an `error` that is the job's own."""

    job: Job
    binary: Binary | None = None
    error: CompileError | ConfigError | None = None
    seconds: float = 0.0

    @property
    def ok(self) -> bool:
        return self.error is None
