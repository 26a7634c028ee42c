"""One worker as the operating system sees it: a process, a channel each way, and a file that captures what it prints.

Only the manager's thread may start a worker: it dies with the thread that started it, or that started its checkpoint.
"""

import _socket  # `socket` takes 3 ms to import, and gevent renumbers it
import fcntl
import os
import re
import resource
import signal
import struct
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from nvrtcpool_worker.common import linux, printed
from nvrtcpool_worker.common.files import temporary_folder
from nvrtcpool_worker.common.wire import MAX_PRINTED, PROGRAM_FD, REPLY_FD, REQUEST_FD

from .._base.threads import threads_are_greenlets, unpatched
from .._workers.image import LAUNCHER, open_image
from . import per_process, syscalls
from .machine import unpin

_CATCHABLE = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}

DESCRIPTORS = 4  # that the pool holds for a process
START_DESCRIPTORS = 2  # more, while the process starts


class Process:
    def __init__(self) -> None:
        self.pid: int | None = None  # None until a fork has said its id
        self.exit_status: int | None = None
        self._gone = self._has_reserve = False
        self._statm: int | None = None
        self._forked_from: Process | None = None

    @classmethod
    def spawn(cls, python: str, cache: Path | None, arguments: Sequence[str]) -> "Process":
        self = cls()
        with self._channels() as (requests, replies), ExitStack() as stack:
            path, image = open_image(cache)
            numbers = {1: self._capture, 2: self._capture, REQUEST_FD: requests, REPLY_FD: replies}
            if image is not None:
                stack.callback(per_process.close, image)
                numbers[PROGRAM_FD] = image
            pid = unpatched(os, "posix_spawnp")(
                python,
                # -I -S: nothing of the host's (PYTHONPATH, sitecustomize) runs. -u: C's stdout survives a crash too.
                [python, "-I", "-S", "-u", "-X", "utf8", "-c", LAUNCHER, path, *arguments],
                # Under `nvrtcpool run`, the server's address would have the worker send its job on.
                {**os.environ, "CUDA_CACHE_DISABLE": "1", "NVRTCPOOL_SERVER": ""},
                file_actions=[
                    (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                    *((os.POSIX_SPAWN_DUP2, descriptor, number) for number, descriptor in numbers.items()),
                ],
                setpgroup=0,  # Ctrl-C goes to the terminal's process group, and is for the host to act on
                setsigmask={signal.SIGINT},  # for one that comes before the child has left that group
                setsigdef=_CATCHABLE,  # ignored signals would stay ignored across exec
            )
        if threads_are_greenlets():  # then the manager has no thread of its own to unpin
            unpin(pid)
        self.identify(pid)
        return self

    def fork(self) -> "Process":
        """Asks this checkpoint for a fork. If none comes, the replies end."""
        child = Process()
        child._forked_from = self
        with child._channels() as theirs:
            rights = _socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack("3i", *theirs, child._capture)
            socket = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM | _socket.SOCK_NONBLOCK, 0, self.requests)
            try:
                socket.sendmsg([b"!"], [rights])
            finally:
                socket.detach()
        return child

    def identify(self, pid: int) -> None:
        self.pid, self._forked_from = pid, None
        with suppress(OSError), per_process.lock:
            self._statm = per_process.own(os.open(f"/proc/{pid}/statm", os.O_RDONLY))
            self._resources.callback(per_process.close, self._statm)

    def reserve_descriptors(self) -> None:
        """So that the end of this process frees enough descriptors to start another."""
        if not self._has_reserve:
            self._has_reserve = True
            with suppress(OSError), per_process.lock:
                for _ in range(START_DESCRIPTORS):
                    self._resources.callback(per_process.close, per_process.own(os.dup(self._capture)))

    def send_signal(self, number: signal.Signals, *, group: bool = False) -> None:
        if self.pid and not self._gone:  # once it is reaped, the id may be another process's
            with suppress(ProcessLookupError):
                os.kill(-self.pid if group else self.pid, number)

    def reap(self, *, block: bool = False) -> bool:
        """Whether the process is gone. If the host ignores SIGCHLD or reaps by itself, its status is lost."""
        if self.pid and not self._gone:
            with suppress(ChildProcessError):
                pid, status = unpatched(os, "waitpid")(self.pid, 0 if block else os.WNOHANG)
                if not pid:
                    return False
                self.exit_status = os.waitstatus_to_exitcode(status)
        self._gone = True
        return True

    def memory(self, reader: syscalls.Reader) -> tuple[int, int]:
        """The resident bytes, and the resident bytes that no file backs."""
        fields = reader.reread(self._statm).split() if self._statm is not None else []
        if len(fields) < 3:
            return 0, 0
        resident, shared = int(fields[1]), int(fields[2])
        return resident * resource.getpagesize(), (resident - shared) * resource.getpagesize()

    def others_share(self) -> int:
        """The unbacked bytes that count for other processes too, since they map the same pages. Takes milliseconds."""
        sizes = dict(re.findall(rb"(Anonymous|Pss_Anon): +(\d+)", self._read("smaps_rollup")))
        return (int(sizes[b"Anonymous"]) - int(sizes[b"Pss_Anon"])) * 1024 if len(sizes) == 2 else 0

    def cpu_seconds(self) -> float:
        return sum(map(int, self._stat()[11:13])) / os.sysconf("SC_CLK_TCK")  # in user mode, and in the kernel

    def state(self) -> bytes:
        """The kernel's letter: T for stopped, Z for dead, and empty if it cannot be told."""
        return b"".join((self._forked_from or self)._stat()[:1])

    def is_parsing(self) -> bool:
        return printed.is_parsing(self._capture)

    def take_printed(self) -> bytes:
        return printed.take(self._capture)

    def close(self) -> None:
        self._resources.close()

    def _stat(self) -> list[bytes]:
        """The fields after the process's name, which may hold anything."""
        return self._read("stat").rpartition(b") ")[2].split()

    def _read(self, name: str) -> bytes:
        try:
            with open(f"/proc/{self.pid}/{name}", "rb", buffering=0) as file:
                return file.read(4096)
        except OSError:
            return b""

    @contextmanager
    def _channels(self) -> Iterator[tuple[int, int]]:
        """Yields the worker's ends, for the block to hand over. Ours stay open only if it succeeds."""
        with per_process.lock, ExitStack() as theirs, ExitStack() as ours:
            their_requests, self.requests = per_process.pipe(_socket_pair)  # only a socket can carry descriptors
            theirs.callback(per_process.close, their_requests)
            ours.callback(per_process.close, self.requests)
            self.replies, their_replies = per_process.pipe()
            theirs.callback(per_process.close, their_replies)
            ours.callback(per_process.close, self.replies)
            self._capture = _open_capture()
            ours.callback(per_process.close, self._capture)
            os.set_blocking(their_requests, True)  # whatever socket.setdefaulttimeout says
            for descriptor in (self.requests, self.replies):
                os.set_blocking(descriptor, False)
            with suppress(OSError):  # most replies then arrive in one read
                fcntl.fcntl(self.replies, linux.F_SETPIPE_SZ, syscalls.CHUNK)
            yield their_requests, their_replies
            self._resources = ours.pop_all()


def _socket_pair() -> tuple[int, int]:
    one, other = _socket.socketpair()
    return one.detach(), other.detach()


def _open_capture() -> int:
    """A file of fixed size, so that a flood of output fails harmlessly. It uses memory only where it is written."""
    try:
        capture = per_process.own(linux.memory_file(b"nvrtcpool-output"))
    except OSError:
        path = f"{temporary_folder()}/nvrtcpool-{os.urandom(8).hex()}"
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        os.unlink(path)
        return per_process.own(descriptor)
    with suppress(OSError):
        os.ftruncate(capture, MAX_PRINTED)
        fcntl.fcntl(capture, linux.F_ADD_SEALS, linux.F_SEAL_GROW)
    return capture
