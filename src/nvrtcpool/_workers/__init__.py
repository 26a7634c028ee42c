"""The worker processes of one pool, and the thread that runs them."""

from .manager import Manager
from .program import Program
from .room import with_room

__all__ = ["Manager", "Program", "with_room"]
