"""The loop of each of our long-lived threads: manager, delivery, client, server and Ray.

A loop's thread owns its state. Other threads post commands to it, so that the state needs no lock. The thread starts at
the first post. It waits for a command, a timer or a descriptor, runs what is due, and then calls `_step`.

No loop ends in silence. An exception that nobody foresaw stops the loop and becomes its `error`. However the loop
stops, it runs the commands and timers that are left, and then `_finish`, which must answer whoever still waits.
"""

import copy
import heapq
import os
import queue
import select
import signal
import threading
import time
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import TypeVar

from .._system import per_process, syscalls
from .._system.machine import unpin
from .errors import CLOSED, Error, PoolClosed, WorkerStartError
from .room import with_room
from .threads import new_queue, survive, take, threads_are_greenlets, unpatched

T = TypeVar("T")
Command = Callable[[], object]
Respond = Callable[[T | Exception], None]


class Loop:
    name: str
    watches_descriptors = True  # if not, the loop needs no descriptor of its own either

    def __init__(self) -> None:
        self.closed = False  # to further posts
        self.error: Error | None = None  # why it stopped, unless it was simply closed
        self._lock = threading.RLock()  # signal handlers and finalizers may enter it again
        self._thread: threading.Thread | None = None
        self._commands: queue.SimpleQueue[Command] = new_queue()
        self._timers: list[tuple[float, int, Command]] = []
        self._numbers = count(1)
        self._handlers: dict[int, Callable[[int], object]] = {}
        self._bell: tuple[int, int] | None = None  # a pipe that ends the wait for descriptors
        self._stopping = False

    # Called from any thread.

    def start(self) -> None:
        """Raises WorkerStartError if the system refuses, and the loop's error if the loop has been closed."""
        if self._thread is None:
            try:
                with_room(self._start)
            except (OSError, RuntimeError) as error:
                raise WorkerStartError(f"cannot start the pool's thread: {error}") from None
        if self.closed:
            raise self.why_closed()

    def post(self, command: Command) -> bool:
        """Whether the command will run. It will not if the loop has not started, or has been closed."""
        with self._lock:
            if self.closed or self._thread is None:
                return False
            self._commands.put(command)
            if self._bell:
                syscalls.write(self._bell[1], b"!")
        return True

    def request(self, command: Callable[[Respond[T]], object]) -> T:
        """Starts the loop, posts the command, and waits until the command has responded or raised."""
        responses: queue.SimpleQueue[T | Exception] = new_queue()  # a Future has a lock that Ctrl-C can leave held
        self.send(command, responses.put)
        if isinstance(response := take(responses), Exception):
            raise response
        return response

    def call(self, function: Callable[[], T]) -> T:
        """Runs it on the loop's thread, after every earlier command."""

        def command(respond: Respond[T]) -> None:
            respond(function())

        return self.request(command)

    def send(self, command: Callable[[Respond[T]], object], respond: Respond[T]) -> None:
        """As `request`, but it does not wait."""

        def run() -> None:
            try:
                command(respond)
            except Exception as exception:
                respond(exception)

        self.start()
        if not self.post(run):
            raise self.why_closed()

    def stop(self, error: Error | None = None) -> None:
        """It does not block. Commands that were posted earlier still run."""
        with self._lock:
            if not self.closed:
                self.error = error
                if not self.post(partial(setattr, self, "_stopping", True)):
                    self._close_bell()
                self.closed = True

    def join(self) -> None:
        with self._lock:  # which is held until the thread has been started
            thread = self._thread
        if thread and thread is not threading.current_thread():
            thread.join()

    def why_closed(self) -> Error:
        error = copy.copy(self.error) or PoolClosed(CLOSED)  # each raise adds to an error's traceback
        error.__cause__ = self.error and self.error.__cause__
        return error

    # Called on the loop's thread.

    def call_later(self, seconds: float, command: Command) -> None:
        heapq.heappush(self._timers, (time.monotonic() + seconds, next(self._numbers), command))

    def watch(self, descriptor: int, events: int, handler: Callable[[int], object]) -> None:
        self._handlers[descriptor] = handler
        self._poll.register(descriptor, events)

    def unwatch(self, descriptor: int) -> None:
        if self._handlers.pop(descriptor, None):
            self._poll.unregister(descriptor)

    def _step(self) -> float | None:
        """Returns how long the loop may wait if nothing happens."""
        return None

    def _finish(self) -> None:
        raise NotImplementedError

    def _failure(self, exception: BaseException) -> Error:
        return PoolClosed(f"the pool's thread failed with {exception!r}: make a new pool")

    def _run(self) -> None:
        try:
            if not threads_are_greenlets():
                unpin()  # which the workers and helper threads that it starts inherit
            if self._bell:
                # Writing to a dead process must not kill a host that has left SIGPIPE at its default.
                signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGPIPE})
                # Unlike select, poll takes any descriptor. Unlike epoll, it is not shared with a forked child.
                self._poll = unpatched(select, "poll")()  # made here: gevent's poll serves only its own thread
                bell, reader = self._bell[0], syscalls.Reader(4096)
                self.watch(bell, select.POLLIN, lambda _: reader.read(bell))
            seconds: float | None = 0
            while not self._stopping:
                self._wait(seconds)
                for _ in range(self._commands.qsize()):  # no more, or a stream of posts could starve the rest
                    self._commands.get()()
                while self._timers and self._timers[0][0] <= time.monotonic():
                    heapq.heappop(self._timers)[2]()
                seconds = self._step()
        except BaseException as exception:
            self.error = self._failure(exception)
            self.error.__cause__ = exception
        with self._lock:
            self.closed = True
        left = [self._commands.get() for _ in range(self._commands.qsize())]
        for command in (*left, *(command for _, _, command in self._timers), self._close_bell, self._finish):
            survive(command)
        self._timers.clear()
        self._handlers.clear()

    def _wait(self, seconds: float | None) -> None:
        if self._timers and (seconds is None or self._timers[0][0] - time.monotonic() < seconds):
            seconds = max(self._timers[0][0] - time.monotonic(), 0)
        if not self._bell:
            try:
                command = self._commands.get(timeout=seconds)
            except queue.Empty:
                return
            command()
            return
        events = self._poll.poll(None if seconds is None else min(seconds * 1000, 2**31 - 1))
        for descriptor, event, handler in [(fd, event, self._handlers[fd]) for fd, event in events]:
            if self._handlers.get(descriptor) is handler:  # an earlier handler may have closed the descriptor
                handler(event)

    def _start(self) -> None:
        with self._lock:
            if self._thread or self.closed:
                return
            self._open_bell()
            # It is recorded before it starts, since a Ctrl-C within `start` may leave it running.
            self._thread = threading.Thread(target=self._run, name=f"nvrtcpool-{self.name}", daemon=True)
            try:
                self._thread.start()
            except RuntimeError:
                self._thread = None
                raise

    def _open_bell(self) -> None:
        if self.watches_descriptors and not self._bell:
            self._bell = per_process.pipe()
            for descriptor in self._bell:
                os.set_blocking(descriptor, False)

    def _close_bell(self) -> None:
        bell, self._bell = self._bell, None
        for descriptor in bell or ():
            per_process.close(descriptor)
