"""The worker processes of one pool, and the thread that runs them."""

from .manager import Manager
from .program import Program

__all__ = ["Manager", "Program"]
