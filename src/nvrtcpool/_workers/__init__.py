"""The worker processes of one pool, and the thread that runs them."""

from .manager import Manager
from .program import Program
from .room import starting_thread, with_room

__all__ = ["Manager", "Program", "starting_thread", "with_room"]
