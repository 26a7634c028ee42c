"""Opens a client's end of a connection. Its descriptor belongs to `per_process`."""

import _socket  # gevent replaces `socket`
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from .. import __version__
from .._base.errors import WorkerStartError
from .._base.room import with_room
from .._system import per_process
from . import frames
from .connection import Connection
from .frames import Message, ProtocolError

_ANSWER_SECONDS = 30


def dial(path: str) -> Connection:
    """Connects to a server of the same user, and queues the client's hello. It does not wait for the server's.

    Raises WorkerStartError if no such server answers.
    """
    ours = with_room(_open_socket)
    try:
        with _talking_to(path):
            ours.settimeout(None)
            ours.connect(path)
            if not (connection := Connection(ours)).is_own_user:
                raise PermissionError("it belongs to another user")
    except BaseException:
        per_process.close(ours.detach())
        raise
    connection.queue(frames.encode("hello", [("version", frames.VERSION)]))
    return connection


@contextmanager
def greeted(path: str) -> Iterator[tuple[Connection, Message]]:
    """Connects, and yields the connection with the server's hello. Calls on this connection block, with a time-out."""
    connection = dial(path)
    try:
        connection.socket.settimeout(_ANSWER_SECONDS)
        with _talking_to(path):
            hello = _receive(connection, "hello")
        check_release(hello, path)
        yield connection, hello
    finally:
        per_process.close(connection.socket.detach())


def check_release(hello: Message, path: str) -> None:
    """Raises WorkerStartError if the server runs another release, as one does that was started before an upgrade."""
    if hello.text("release", "") != __version__:
        raise WorkerStartError(
            f"the server on {path} runs another release of nvrtcpool than this one, {__version__}: restart it"
        )


def ask(connection: Connection, kind: str, fields: Iterable[tuple[str, object]] = ()) -> Message:
    """Sends a request on a connection from `greeted`, and waits for the reply. Raises OSError or ProtocolError."""
    connection.queue(frames.encode(kind, [("id", 1), *fields]))
    return _receive(connection, "reply")


def _receive(connection: Connection, kind: str) -> Message:
    """Sends what is queued, and waits for the next message, which must be of this kind."""
    connection.flush()
    while (message := next(connection.receive(), None)) is None:
        pass
    if message.kind != kind:
        raise ProtocolError(message.text("error", f"it sent no {kind}"))
    return message


@contextmanager
def _talking_to(path: str) -> Iterator[None]:
    """Turns any failure to reach the server within the block into a WorkerStartError."""
    try:
        yield
    except TimeoutError:
        raise WorkerStartError(f"no server answers on {path} (timed out): it may be suspended") from None
    except (OSError, ProtocolError) as error:
        raise WorkerStartError(f"no server answers on {path} ({error}): start one with `nvrtcpool serve`") from None


def _open_socket() -> "_OwnSocket":
    with per_process.lock:  # a forked child that kept it open would hide our death from the server
        return _OwnSocket(fileno=per_process.own(_socket.socket(_socket.AF_UNIX).detach()))


class _OwnSocket(_socket.socket):
    """A socket whose descriptor `per_process` closes, and the garbage collector does not."""

    def __del__(self) -> None:
        """Leaves the descriptor alone.

        Only a forked child drops an open socket, and there `per_process` has closed its descriptor already.
        """
        self.detach()
