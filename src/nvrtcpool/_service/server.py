"""Serves one pool to many processes. One thread does all the socket I/O, and never waits for a client."""

import select
import signal
import socket
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from .._base.errors import Error, PoolClosed
from .._base.threads import survive
from .._pool.futures import JobFuture
from .._pool.helpers import Helpers
from .._workers import with_room
from . import frames, messages
from .connection import Connection
from .engine import Answer, Engine
from .frames import Message, ProtocolError

_MAX_UNSENT = 64 << 20  # beyond this, a client's requests wait until it has read its replies
_FULL_SECONDS = 0.05  # before accepting again, when there are no descriptors


class _Client(Connection):
    def __init__(self, connected: socket.socket) -> None:
        super().__init__(connected, frames.MAX_GREETING)
        self.greeted = False
        self.jobs: dict[bytes, JobFuture] = {}
        self.pause = ExitStack()


class Server:
    def __init__(self, engine: Engine, listener: socket.socket, idle_exit: float | None = None) -> None:
        self._engine, self._listener, self._idle_exit = engine, listener, idle_exit
        self._clients: dict[int, _Client] = {}
        self._poll = select.poll()
        self._cleanup = ExitStack()
        self._bell, self._ringer = map(self._cleanup.enter_context, socket.socketpair())
        self._ringer.setblocking(False)
        self._posted: deque[Callable[[], None]] = deque()
        self._warming = Helpers("warm", 4)
        self._stopping = False
        self._failure: PoolClosed | None = None

    def stop(self) -> None:
        """Safe from any thread, and from a signal handler."""
        self._stopping = True
        self._post(lambda: None)

    def stop_on(self, number: signal.Signals) -> None:
        """For a server on the main thread.

        Python runs a handler only between bytecodes, so a signal that comes just before `poll`, or to another thread,
        has to ring the bell.
        """
        signal.signal(number, lambda *_: self.stop())
        self._cleanup.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(self._ringer.fileno()))

    def serve(self) -> None:
        """Raises PoolClosed if the pool fails, since the socket is then better left to a new server."""
        for each in (self._listener, self._bell):
            self._poll.register(each, select.POLLIN)
        try:
            while not self._stopping and (events := self._poll.poll(self._patience())):
                for descriptor, event in events:
                    if client := self._clients.get(descriptor):
                        self._attend(client, partial(self._read, client, event))
                    elif descriptor == self._bell.fileno():
                        self._bell.recv(4096)
                    elif descriptor == self._listener.fileno():
                        self._accept()
                while self._posted:
                    self._posted.popleft()()
            if self._failure:
                raise self._failure
        finally:
            self._listener.close()  # or newcomers would wait for a greeting for ever
            for client in list(self._clients.values()):
                survive(partial(self._drop, client))
            self._engine.close(cancel=True)
            self._cleanup.close()

    def _patience(self) -> float | None:
        return None if self._clients or self._idle_exit is None else min(self._idle_exit * 1000, 2**31 - 1)

    def _post(self, call: Callable[[], None]) -> None:
        self._posted.append(call)
        with suppress(OSError):  # it has been rung enough, or we have stopped
            self._ringer.send(b"!")

    def _accept(self) -> None:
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
        self._clients[client.socket.fileno()] = client
        self._attend(client, partial(self._read, client, select.POLLIN))

    def _attend(self, client: _Client, action: Callable[[], None]) -> None:
        """Whatever goes wrong with a client ends its connection, and nothing else."""
        if self._clients.get(client.socket.fileno()) is not client:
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
            self._poll.register(client.socket, wanted)

    def _drop(self, client: _Client) -> None:
        del self._clients[client.socket.fileno()]
        with suppress(KeyError):
            self._poll.unregister(client.socket)
        client.socket.close()
        for future in reversed(client.jobs.values()):  # the waiting ones first, or each would start only to be killed
            future.cancel()
        client.pause.close()

    def _read(self, client: _Client, event: int) -> None:
        for message in client.receive() if event & ~select.POLLOUT else ():
            if not client.greeted:
                self._greet(client, message)
                continue
            number = message.one("id")
            try:
                self._act(client, number, message)
            except Error as error:
                self._note(error)
                _reply(client, number, *messages.reply_fields(error))

    def _greet(self, client: _Client, message: Message) -> None:
        if message.kind != "hello" or message.number("version", int) != frames.VERSION:
            raise ProtocolError(f"the first message must be a hello of version {frames.VERSION}")
        client.greeted, client.decoder.limit = True, frames.MAX_FRAME
        toolkit = self._engine.toolkit
        fields = {"version": frames.VERSION, "workers": self._engine.width, "library": toolkit.library}
        arguments = self._engine.arguments
        fields |= {"timeout": arguments["timeout"], "std_headers": arguments["std_headers"]}
        rungs = [("fallback", "\0".join(rung)) for rung in arguments["fallbacks"]]
        client.queue(
            frames.encode("hello", [*fields.items(), *rungs, *(("include_dir", each) for each in toolkit.include_dirs)])
        )

    def _act(self, client: _Client, number: bytes, message: Message) -> None:
        match message.kind:
            case "compile" | "link":
                self._start(client, number, message)
            case "cancel":
                if future := client.jobs.pop(number, None):
                    future.cancel()
            case "pause":
                client.pause.enter_context(self._engine.paused())
                _reply(client, number)
            case "resume":
                client.pause.close()
                _reply(client, number)
            case "stats":
                _reply(client, number, *messages.stats_fields(self._engine.stats()))
            case "warm":
                count = min(max(message.number("workers", int), 1), self._engine.width)
                self._warming.run(partial(self._warm, client, number, count))
            case kind:
                raise ProtocolError(f"there is no message {kind!r:.40}")

    def _start(self, client: _Client, number: bytes, message: Message) -> None:
        timeout = message.number("timeout", float) if "timeout" in message else None
        if number in client.jobs or (timeout is not None and timeout <= 0):
            raise ProtocolError("the id is in use, or the timeout is not positive")
        request = messages.read_request(
            message, self._engine.toolkit.include_dirs, self._engine.arguments["std_headers"]
        )
        rungs = (tuple(rung.split("\0")) for rung in message.texts("fallback") if rung)
        fallbacks = tuple(rungs) if "fallback" in message else None
        library, priority = message.text("library", ""), message.number("priority", float, 0.0)
        future = client.jobs[number] = self._engine.start(
            request, library, timeout, fallbacks, priority, client.peer_pid
        )
        if future.done():
            self._finish(client, number, future)
        else:
            future.watch(
                lambda _: self._post(partial(self._attend, client, partial(self._finish, client, number, future)))
            )

    def _finish(self, client: _Client, number: bytes, future: Future[Any]) -> None:
        if client.jobs.get(number) is future:
            del client.jobs[number]
            failure = future.exception()
            answer: Any = Answer(_unforeseen(failure), None) if failure else future.result()
            self._note(answer.reply)
            _reply(client, number, *messages.reply_fields(answer.reply), *messages.hello_fields(answer.hello))

    def _note(self, reply: object) -> None:
        if isinstance(reply, PoolClosed):  # we have not closed it, so one of its threads has failed
            self._failure, self._stopping = reply, True

    def _warm(self, client: _Client, number: bytes, count: int) -> None:
        try:
            fields = list(messages.hello_fields(self._engine.warm_some(count)))
        except Exception as error:
            fields = list(messages.reply_fields(_unforeseen(error)))
        self._post(partial(self._attend, client, partial(_reply, client, number, *fields)))


def _unforeseen(exception: BaseException) -> Error:
    return exception if isinstance(exception, Error) else Error(f"the server failed: {exception!r}")


def _reply(client: _Client, number: bytes, *fields: tuple[str, object]) -> None:
    client.queue(frames.encode("reply", [("id", number), *fields]))
