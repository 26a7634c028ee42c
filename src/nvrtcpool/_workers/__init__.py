"""The worker processes of one pool, and the thread that runs them."""

from .manager import Manager, with_room
from .program import Program

__all__ = ["Manager", "Program", "with_room"]
