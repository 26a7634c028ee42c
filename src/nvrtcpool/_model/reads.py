"""Which files on disk a job has read, so that no output is written over them."""

from .outcomes import Outcome


def headers_read(outcome: Outcome) -> tuple[str, ...]:
    """The user's headers, as far as they are known. For a failure, all that was read before it."""
    if outcome.binary:
        return outcome.binary._headers or ()
    return getattr(getattr(outcome.error, "_reproducer", None), "read", None) or ()
