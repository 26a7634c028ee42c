"""Compile one kernel across a parameter space and several architectures, and see what is worth timing."""

from ._row import Row
from ._run import sweep
from ._space import Space
from ._summary import Summary

__all__ = ["Row", "Space", "Summary", "sweep"]

Row.__module__ = Space.__module__ = __name__  # for pickles, which must not name a private module
