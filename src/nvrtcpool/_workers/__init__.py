"""The worker processes of one pool, and the thread that runs them."""

from .manager import Manager
from .memory import MemoryLimit
from .program import Program

__all__ = ["Manager", "MemoryLimit", "Program"]
