"""Work that must be done when this process exits."""

import atexit
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache


@cache
def at_exit(call: Callable[[], None]) -> None:
    """Arranges, once for each function, that it is called at exit. It may then be called twice."""
    atexit.register(call)
    with suppress(RuntimeError):  # the exit has begun
        threading._register_atexit(call)  # type: ignore[attr-defined]  # multiprocessing's children skip atexit
