"""Which files on disk a job has read, so that no output is written over them."""

from .outcomes import Outcome


def headers_read(outcome: Outcome) -> tuple[str, ...]:
    """Lists the user's headers that a job read, as far as they are known. A failed job may have read only some."""
    if outcome.binary:
        return outcome.binary._headers or ()
    return getattr(getattr(outcome.error, "_reproducer", None), "read", None) or ()
