"""Serves one engine to many processes. One thread does all the socket I/O, and never waits for a client."""

import select
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from nvrtcpool_worker.common import wire

from .._base.errors import Error, PoolClosed
from .._base.loop import Loop
from .._base.room import with_room
from .._base.threads import survive
from .._pool.config import PoolConfig
from .._pool.engine import Engine
from .._resolve.resolver import ResolvedJob
from .._workers.submission import Reply
from . import frames, jobs, messages
from .connection import Connection
from .frames import Message, ProtocolError

_MAX_UNSENT = 64 << 20  # beyond this, a client's requests wait until it has read its replies
_FULL_SECONDS = 0.05  # before accepting again, when there are no descriptors


class _Client(Connection):
    def __init__(self, connected: socket.socket) -> None:
        super().__init__(connected, frames.MAX_GREETING)
        self.greeted = False
        self.requests: dict[bytes, _Request] = {}  # its unanswered jobs, by their ids


@dataclass(eq=False)
class _Request:
    """The engine answers it on the delivery thread, and the manager's thread answers a `warm`."""

    server: "Server"
    client: _Client
    id: bytes
    wanted: bool = True

    def answer(self, job: ResolvedJob, reply: Reply) -> None:
        hello = self.server.engine.backend.hellos.get(job.toolkit.library)
        self.server.post(partial(self.server.reply, self, jobs.as_nvrtc_would(job, reply, hello), hello))

    def fail(self, exception: Exception) -> None:
        self.server.post(partial(self.server.reply, self, _unforeseen(exception)))

    def warmed(self, outcome: object = None) -> None:
        if isinstance(outcome, Exception):
            self.fail(outcome)
        else:
            hello = self.server.engine.backend.hellos[self.server.config.resolver.toolkit.library]
            self.server.post(partial(self.server.reply, self, None, hello))


class Server(Loop):
    name = "server"

    def __init__(self, config: PoolConfig, listener: socket.socket, idle_exit: float | None = None) -> None:
        super().__init__()
        self.engine = Engine(config.local_backend(), config.table)
        self.config, self._listener, self._idle_exit = config, listener, idle_exit
        self._clients: set[_Client] = set()
        self._last_used = time.monotonic()
        self._hears_signals = False

    def stop_on(self, number: signal.Signals) -> None:
        """For a server on the main thread.

        Python runs a handler only between bytecodes, so a signal that comes just before `poll`, or to another thread,
        has to ring the bell.
        """
        self._open_bell()
        assert self._bell
        self._hears_signals = True
        signal.set_wakeup_fd(self._bell[1])
        signal.signal(number, lambda *_: self.stop())

    def serve(self) -> None:
        """Runs on the calling thread. Raises PoolClosed if the engine fails, so that a new server can start."""
        with self._lock:
            self._open_bell()
            self._thread, self._stopping = threading.current_thread(), self.closed
            self.post(partial(self.watch, self._listener.fileno(), select.POLLIN, self._accept))
        self._run()
        if self.error:
            raise cause if isinstance(cause := self.error.__cause__, KeyboardInterrupt) else self.error

    def reply(self, request: _Request, reply: Reply | None, hello: wire.Hello | None = None) -> None:
        if request.wanted:
            self._withdraw(request)
            fields = messages.reply_fields(reply) if reply else ()
            self._attend(request.client, partial(_reply, request, (*fields, *messages.hello_fields(hello))))
        if isinstance(reply, PoolClosed):  # we have not closed the engine, so one of its threads has failed
            self.stop(reply)

    def _step(self) -> float | None:
        if self._clients or self._idle_exit is None:
            return None
        if (left := self._last_used + self._idle_exit - time.monotonic()) <= 0:
            self.stop()
        return max(left, 0)

    def _close_bell(self) -> None:
        if self._hears_signals:
            signal.set_wakeup_fd(-1)
        super()._close_bell()

    def _finish(self) -> None:
        self._listener.close()  # or newcomers would wait for a greeting for ever
        self.engine.stop()
        for client in list(self._clients):
            survive(partial(self._drop, client))
        self.engine.join()

    def _accept(self, _: int) -> None:
        try:
            client = _Client(with_room(self._listener.accept)[0])
        except BlockingIOError:
            return
        except OSError:
            time.sleep(_FULL_SECONDS)
            return
        if not client.is_own_user:  # a job can read any file that we can
            client.socket.close()
            return
        self._clients.add(client)
        self._on_event(client, select.POLLIN)

    def _on_event(self, client: _Client, event: int) -> None:
        self._attend(client, partial(self._read, client) if event & ~select.POLLOUT else client.flush)

    def _attend(self, client: _Client, action: Callable[[], None]) -> None:
        """Whatever goes wrong with a client ends its connection, and nothing else."""
        if client not in self._clients:
            return
        try:
            action()
            client.flush()
        except Exception as error:
            why = error if isinstance(error, (ProtocolError, OSError)) else _unforeseen(error)
            with suppress(OSError):
                client.queue(frames.encode("goodbye", [("error", str(why))]))
                client.flush()
            self._drop(client)
        else:
            wanted = select.POLLOUT * bool(client.unsent) | select.POLLIN * (client.unsent < _MAX_UNSENT)
            self.watch(client.socket.fileno(), wanted, partial(self._on_event, client))

    def _drop(self, client: _Client) -> None:
        self._clients.remove(client)
        self._last_used = time.monotonic()
        self.unwatch(client.socket.fileno())
        client.socket.close()
        for request in reversed(list(client.requests.values())):  # or each waiting job would start only to be killed
            self._withdraw(request)
        self.engine.backend.resume(client)

    def _withdraw(self, request: _Request) -> None:
        request.wanted = False
        if request.client.requests.get(request.id) is request:
            del request.client.requests[request.id]
            self.engine.in_flight.withdraw(request)

    def _read(self, client: _Client) -> None:
        for message in client.receive():
            if not client.greeted:
                self._greet(client, message)
                continue
            request = _Request(self, client, message.one("id"))
            try:
                self._act(request, message)
            except Error as error:
                request.fail(error)

    def _greet(self, client: _Client, message: Message) -> None:
        if message.kind != "hello" or message.number("version", int) != frames.VERSION:
            raise ProtocolError(f"the first message must be a hello of version {frames.VERSION}")
        client.greeted, client.decoder.limit = True, frames.MAX_FRAME
        toolkit, arguments = self.config.resolver.toolkit, self.config.arguments
        fields = {"version": frames.VERSION, "workers": self.engine.backend.width, "library": toolkit.library}
        fields |= {"timeout": arguments["timeout"], "std_headers": arguments["std_headers"]}
        folders = (("include_dir", each) for each in toolkit.include_dirs)
        fallbacks = messages.fallback_fields(arguments["fallbacks"])
        client.queue(frames.encode("hello", [*fields.items(), *fallbacks, *folders]))

    def _act(self, request: _Request, message: Message) -> None:
        client, backend = request.client, self.engine.backend
        match message.kind:
            case "compile" | "link":
                self._submit(request, message)
            case "cancel":
                if cancelled := client.requests.get(request.id):
                    self._withdraw(cancelled)
            case "pause" | "resume":
                (backend.pause if message.kind == "pause" else backend.resume)(client)
                _reply(request, ())
            case "stats":
                _reply(request, messages.stats_fields(self.engine.stats()))
            case "warm":
                count = min(max(message.number("workers", int), 1), backend.width)
                if backend.is_warm(count):
                    request.warmed()
                else:
                    backend.send(partial(backend.warm, count), request.warmed)
            case kind:
                raise ProtocolError(f"there is no message {kind!r:.40}")

    def _submit(self, request: _Request, message: Message) -> None:
        if request.id in request.client.requests:
            raise ProtocolError("the id is in use")
        job = jobs.resolve(message, self.config, request.client.peer_pid)
        priority: Any = message.number("priority", float, 0.0)
        if isinstance(found := self.engine.look_up(job), wire.Result):
            _reply(request, messages.reply_fields(found))
        else:
            request.client.requests[request.id] = request
            self.engine.submit(request, job, priority, found)


def _unforeseen(exception: BaseException) -> Error:
    return exception if isinstance(exception, Error) else Error(f"the server failed: {exception!r}")


def _reply(request: _Request, fields: Iterable[tuple[str, object]]) -> None:
    request.client.queue(frames.encode("reply", [("id", request.id), *fields]))
