"""How other threads reach the manager's thread, which alone touches the queue and the workers."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator

from .._base import fork
from . import syscalls

Command = Callable[[], None]


class Mailbox:
    def __init__(self, serve: Callable[[int], None]) -> None:
        """`serve` becomes a thread at the first post, and gets a descriptor that is readable when there is mail."""
        self._serve = serve
        # Keeps a post from ringing a bell that is being closed. Signal handlers and finalizers may enter it again.
        self._lock = threading.RLock()
        self._commands: deque[Command] = deque()
        self._bell: tuple[int, int] | None = None
        self.closed = False
        self._thread: threading.Thread | None = None

    def post(self, command: Command, *, start: bool = True) -> bool:
        """Whether the command will run. Raises OSError or RuntimeError if the thread cannot be started."""
        with self._lock:
            if self.closed or (self._thread is None and not start):
                return False
            if self._bell is None:
                self._bell = fork.pipe()
                for descriptor in self._bell:
                    os.set_blocking(descriptor, False)
            if self._thread is None:
                self._start(self._bell[0])
            self._commands.append(command)
            syscalls.write(self._bell[1], b"!")
        return True

    def post_last(self, command: Command) -> None:
        with self._lock:
            if not self.post(command, start=False):
                self.close()
            self.closed = True

    def take(self) -> Iterator[Command]:
        """Only the commands that are there now, so that a stream of posts cannot keep the manager from its workers."""
        return (self._commands.popleft() for _ in range(len(self._commands)))

    def close(self) -> None:
        with self._lock:
            self.closed = True
            if self._bell and self._thread in (None, threading.current_thread()):
                bell, self._bell = self._bell, None
                for descriptor in bell:
                    fork.close(descriptor)

    def join(self) -> None:
        with self._lock:  # which is held until the thread has been started
            thread = self._thread
        if thread:
            thread.join()

    def _start(self, bell: int) -> None:
        self._thread = threading.Thread(target=self._serve, args=(bell,), name="nvrtcpool-manager", daemon=True)
        try:
            self._thread.start()
        except RuntimeError:
            self._thread = None
            raise
