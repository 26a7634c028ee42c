"""The names under which values are pickled."""

from typing import TypeVar

T = TypeVar("T")


def public(definition: T) -> T:
    """Tracebacks and pickles then name the package, and not a private module that a later release may move."""
    definition.__module__ = "nvrtcpool"
    return definition
