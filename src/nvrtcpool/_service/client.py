"""A pool whose backend is a server. Jobs are resolved here, and results are built here; the rest is the server's."""

import _socket  # gevent replaces `socket`
import dataclasses
import os
import queue
import select
import signal
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

from nvrtcpool_worker.common import wire

from .._base import fork
from .._base.errors import ConfigError, Error, PoolClosed, WorkerStartError
from .._base.threads import as_failure, new_queue, survive, unpatched
from .._model.job import StrPath
from .._model.outcomes import Stats
from .._pool.config import PoolConfig
from .._pool.with_workers import PoolWithWorkers
from .._resolve.backend import Deliver, Submission
from .._workers import starting_thread, with_room
from .._workers.mailbox import Mailbox
from . import frames, messages
from .connection import Connection
from .frames import Message, ProtocolError

_HELLO_SECONDS = 30
_DEFAULTS = ("arch", "options", "include_dirs", "headers", "timeout", "accelerate", "std_headers", "fallbacks")

_OnReply = Callable[[Message | Error], None]


def connect(address: StrPath | None = None, **defaults: Any) -> "ConnectedPool":
    """A pool whose jobs run in a server (`nvrtcpool serve`). Closing it leaves the server running.

    Args:
        address: The path of the server's socket. By default NVRTCPOOL_SERVER.
        defaults: Those of `Pool`'s arguments that describe jobs: arch, options, include_dirs, headers, accelerate,
            and timeout, std_headers and fallbacks, which are by default the server's.
    """
    if unknown := defaults.keys() - _DEFAULTS:
        raise ConfigError(
            f"connect takes {', '.join(_DEFAULTS)}, and not {min(unknown)}: that is for the server to set"
        )
    if not (path := address or os.environ.get("NVRTCPOOL_SERVER")):
        raise ConfigError("connect needs the path of the server's socket, as its argument or in NVRTCPOOL_SERVER")
    return ConnectedPool(os.path.abspath(path), defaults)


class ConnectedPool(PoolWithWorkers["Remote"]):
    def __init__(self, path: str, defaults: dict[str, Any]) -> None:
        connection, hello = greet(path)
        _close(connection)
        if not (library := hello.text("library")):
            raise ConfigError(f"the server on {path} has no NVRTC of its own: start it with NVRTC_PATH")
        timeout = hello.number("timeout", float) if "timeout" in hello else None
        fallbacks = [rung.split("\0") for rung in hello.texts("fallback")]
        theirs: dict[str, Any] = {"timeout": timeout, "fallbacks": fallbacks}
        theirs["std_headers"] = bool(hello.number("std_headers", int))
        config = PoolConfig.checked(cache=False, nvrtc=library, **theirs | defaults)
        config = dataclasses.replace(config, toolkit=config.toolkit._replace(include_dirs=hello.texts("include_dir")))
        super().__init__(config, partial(Remote, path, hello.number("workers", int)))


class Remote:
    """One thread owns the connection, which is made when there is something to send."""

    def __init__(self, path: str, width: int, deliver: Deliver) -> None:
        self.width = width
        self.hello: wire.Hello | None = None
        self._path, self._deliver = path, deliver
        self._mailbox = Mailbox(self._serve)
        self._connection: Connection | None = None
        self._numbers = count(1)
        self._awaited: dict[int, _OnReply] = {}
        self._submitted: dict[Submission, int] = {}
        self._pauses: set[object] | None = set()  # None once pausing is over for good
        self._last_stats = Stats()
        self._last_error: Error | None = None
        self._stopping = False

    def hello_of(self, library: str) -> wire.Hello | None:
        return self.hello

    def submit(self, submission: Submission) -> None:
        if not self._post(partial(self._submit, submission)):
            self._deliver(submission, self._last_error or PoolClosed("the pool is closed: make a new one"))

    def cancel(self, submission: Submission) -> None:
        self._mailbox.post(partial(self._cancel, submission), start=False)

    def proceed(self, submission: Submission) -> None:
        """A client never asks: the server has the cache."""

    def promote(self, submission: Submission, priority: int) -> None:
        """Only equal jobs are promoted, and it is the server that knows them."""

    def stats(self) -> Stats:
        if not self._mailbox.closed:
            with suppress(Error):  # a server that has gone has no workers
                self._last_stats = messages.read_stats(self._call(partial(self._request, "stats", ())))
                return self._last_stats
        return dataclasses.replace(self._last_stats, workers=())

    def check(self) -> None:
        """Raises if no server answers."""
        self._call(partial(self._request, "stats", ()))

    def ready(self, count: int) -> wire.Hello | None:
        return self.hello if count == 1 else None

    def warm(self, count: int) -> wire.Hello:
        self._call(partial(self._request, "warm", [("workers", count)]))
        assert self.hello is not None
        return self.hello

    def pause(self, token: object) -> None:
        self._call(partial(self._pause, token))

    def resume(self, token: object) -> None:
        self._mailbox.post(partial(self._resume, token), start=False)

    def resume_all(self) -> None:
        self._mailbox.post(partial(self._resume, None), start=False)

    def stop(self, error: Error | None = None) -> None:
        self._mailbox.post_last(partial(self._stop, error))

    def join(self) -> None:
        self._mailbox.join()

    def _post(self, command: Callable[[], None]) -> bool:
        return starting_thread(partial(self._mailbox.post, command))

    def _call(self, command: Callable[[_OnReply], object]) -> Message:
        answer: queue.SimpleQueue[Message | Error] = new_queue()
        if not self._post(partial(command, answer.put)):  # type: ignore[arg-type]
            answer.put(self._last_error or PoolClosed("the pool is closed: make a new one"))
        if isinstance(reply := answer.get(), Error):
            raise type(reply)(*reply.args)
        if "error" in reply:
            raise messages.read_error(reply)
        return reply

    # On our own thread.

    def _submit(self, submission: Submission) -> None:
        def on_reply(reply: Message | Error) -> None:
            self._submitted.pop(submission, None)
            self._deliver(submission, reply if isinstance(reply, Error) else messages.read_reply(reply))

        kind = "link" if isinstance(submission.job.request, wire.Link) else "compile"
        if number := self._request(kind, messages.submission_fields(submission), on_reply):
            self._submitted[submission] = number

    def _cancel(self, submission: Submission) -> None:
        if (number := self._submitted.pop(submission, None)) and self._connection:
            del self._awaited[number]
            self._connection.queue(frames.encode("cancel", [("id", number)]))

    def _pause(self, token: object, on_reply: _OnReply) -> None:
        if self._pauses is not None:
            self._pauses.add(token)
        self._request("pause" if self._pauses else "resume", (), on_reply)

    def _resume(self, token: object | None) -> None:
        was_paused = bool(self._pauses)
        self._pauses = None if token is None or self._pauses is None else self._pauses - {token}
        if was_paused and not self._pauses and self._connection:
            self._request("resume", (), lambda _: None)

    def _stop(self, error: Error | None) -> None:
        self._stopping, self._last_error = True, error

    def _request(self, kind: str, fields: Iterable[tuple[str, object]], on_reply: _OnReply) -> int | None:
        """A request is awaited from first to last, so that it hears of any exception that ends this thread."""
        self._awaited[number := next(self._numbers)] = on_reply
        try:
            self._connection = self._connection or greet(self._path)[0]
        except Error as error:
            self._awaited.pop(number)(error)
            return None
        self._connection.queue(frames.encode(kind, [("id", number), *fields]))
        return number

    def _serve(self, bell: int) -> None:
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGPIPE})
            while not self._stopping:
                self._turn(bell)
        except BaseException as exception:
            self._last_error = as_failure(exception)
        survive(self._mailbox.close)
        for command in self._mailbox.take():
            survive(command)
        if self._last_error is None:  # the caller cancels the jobs
            for submission in list(self._submitted):
                survive(partial(self._cancel, submission))
        self._disconnect(self._last_error or PoolClosed("the pool was closed"))

    def _turn(self, bell: int) -> None:
        poll = unpatched(select, "poll")()
        poll.register(bell, select.POLLIN)
        if self._connection:
            poll.register(self._connection.socket, select.POLLIN | select.POLLOUT * bool(self._connection.unsent))
        if bell in dict(poll.poll()):
            os.read(bell, 4096)
        self._exchange()  # first, so that a new job does not go to a server that has died meanwhile
        for command in self._mailbox.take():
            command()
        self._exchange()

    def _exchange(self) -> None:
        if self._connection is None:
            return
        try:
            self._connection.flush()
            for message in self._connection.receive():
                if message.kind != "reply":
                    raise ProtocolError(message.text("error", "it sent no reply"))
                self.hello = messages.read_hello(message) or self.hello
                if on_reply := self._awaited.get(number := message.number("id", int)):
                    on_reply(message)
                    del self._awaited[number]
        except (OSError, ProtocolError) as error:
            self._disconnect(WorkerStartError(f"the server on {self._path} was lost ({error}): start it again"))

    def _disconnect(self, error: Error) -> None:
        if self._connection:
            _close(self._connection)
        awaited, self._awaited, self._connection = self._awaited, {}, None
        for on_reply in awaited.values():
            on_reply(error)


def greet(path: str) -> tuple[Connection, Message]:
    ours = with_room(_open_socket)
    try:
        ours.settimeout(None)
        ours.connect(path)
        connection = Connection(ours)
        if not connection.is_own_user:
            raise PermissionError("it belongs to another user")
        connection.queue(frames.encode("hello", [("version", frames.VERSION)]))
        connection.flush()
        ours.settimeout(_HELLO_SECONDS)
        while (hello := next(connection.receive(), None)) is None:
            pass
        if hello.kind != "hello":
            raise ProtocolError(hello.text("error", "it sent no hello"))
        ours.setblocking(False)
    except (OSError, ProtocolError) as error:
        fork.close(ours.detach())
        raise WorkerStartError(f"no server answers on {path} ({error}): start one with `nvrtcpool serve`") from None
    return connection, hello


def _open_socket() -> "_OwnSocket":
    with fork.lock:  # a forked child that kept it open would hide our death from the server
        return _OwnSocket(fileno=fork.own(_socket.socket(_socket.AF_UNIX).detach()))


class _OwnSocket(_socket.socket):
    def __del__(self) -> None:
        """Only a forked child drops an open one, and there `fork` has closed its descriptor already."""
        self.detach()


def _close(connection: Connection) -> None:
    fork.close(connection.socket.detach())
