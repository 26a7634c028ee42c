"""The worker processes of one pool, and the thread that runs them."""

from .manager import Manager
from .memory import MemoryLimit
from .program import PROGRAM_DIGEST, Program

__all__ = ["PROGRAM_DIGEST", "Manager", "MemoryLimit", "Program"]
