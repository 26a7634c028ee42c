"""One worker as the operating system sees it: a process, a channel each way, and a file that captures what it prints.

Only the manager's thread may make one: a worker dies with the thread that started it, or that started its checkpoint.
"""

import _socket  # `socket` takes 3 ms to import, and gevent replaces it
import fcntl
import os
import re
import resource
import signal
import struct
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from nvrtcpool_worker.common import linux, printed
from nvrtcpool_worker.common.wire import MAX_PRINTED, PROGRAM_FD, REPLY_FD, REQUEST_FD

from .._base import fork
from .._base.machine import temporary_folder
from .._base.threads import unpatched
from . import syscalls
from .program import LAUNCHER, Program

_CATCHABLE = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}

DESCRIPTORS = 4  # that the pool holds for a process
RESERVED = 2  # that it needs beyond those while the process starts


class Process:
    def __init__(self) -> None:
        self.pid: int | None = None  # a fork says its own
        self.exit_status: int | None = None
        self._gone = self._has_reserve = False
        self._statm: int | None = None
        self._forked_from: Process | None = None

    @classmethod
    def spawn(cls, python: str, program: Program, arguments: Sequence[str]) -> "Process":
        self = cls()
        with self._channels() as (requests, replies), ExitStack() as stack:
            path, image = program.open()
            places = {1: self._capture, 2: self._capture, REQUEST_FD: requests, REPLY_FD: replies}
            if image is not None:
                stack.callback(fork.close, image)
                places[PROGRAM_FD] = image
            pid = unpatched(os, "posix_spawnp")(
                python,
                # -I -S: nothing of the host's (PYTHONPATH, sitecustomize) runs. -u: C's stdout survives a crash too.
                [python, "-I", "-S", "-u", "-X", "utf8", "-c", LAUNCHER, path, *arguments],
                # Under `nvrtcpool run`, the server's address would have the worker send its job on.
                {**os.environ, "CUDA_CACHE_DISABLE": "1", "NVRTCPOOL_SERVER": ""},
                file_actions=[
                    (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                    *((os.POSIX_SPAWN_DUP2, descriptor, place) for place, descriptor in places.items()),
                ],
                setpgroup=0,  # Ctrl-C goes to the terminal's process group, and is for the host to act on
                setsigmask={signal.SIGINT},  # for one that comes before the child has left that group
                setsigdef=_CATCHABLE,  # ignored signals would stay ignored across exec
            )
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
        with suppress(OSError), fork.lock:
            self._statm = fork.own(os.open(f"/proc/{pid}/statm", os.O_RDONLY))
            self._descriptors.callback(fork.close, self._statm)

    def reserve_descriptors(self) -> None:
        """So that the end of this process frees enough descriptors to start another."""
        if not self._has_reserve:
            self._has_reserve = True
            with suppress(OSError), fork.lock:
                for _ in range(RESERVED):
                    self._descriptors.callback(fork.close, fork.own(os.dup(self._capture)))

    def send_signal(self, number: signal.Signals, *, group: bool = False) -> None:
        if self.pid and not self._gone:  # after that, the id may be another's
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
        """Resident bytes, and those among them that no file backs."""
        fields = reader.reread(self._statm).split() if self._statm is not None else []
        if len(fields) < 3:
            return 0, 0
        resident, shared = int(fields[1]), int(fields[2])
        return resident * resource.getpagesize(), (resident - shared) * resource.getpagesize()

    def others_share(self) -> int:
        """The part of the latter that counts for other processes that map the same pages. Takes milliseconds."""
        sizes = dict(re.findall(rb"(Anonymous|Pss_Anon): +(\d+)", self._read("smaps_rollup")))
        return (int(sizes[b"Anonymous"]) - int(sizes[b"Pss_Anon"])) * 1024 if len(sizes) == 2 else 0

    def cpu_seconds(self) -> float:
        ticks = self._read("stat").rpartition(b") ")[2].split()[11:13]  # in user mode, and in the kernel
        return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")

    def state(self) -> bytes:
        """The kernel's letter: T for stopped, Z for dead, and empty if it cannot be told."""
        return (self._forked_from or self)._read("stat").rpartition(b") ")[2][:1]

    def take_printed(self) -> bytes:
        return printed.take(self._capture)

    def close(self) -> None:
        self._descriptors.close()

    def _read(self, name: str) -> bytes:
        try:
            with open(f"/proc/{self.pid}/{name}", "rb", buffering=0) as file:
                return file.read(4096)
        except OSError:
            return b""

    @contextmanager
    def _channels(self) -> Iterator[tuple[int, int]]:
        """Yields the worker's ends, for the block to hand over. Ours stay open only if it succeeds."""
        with fork.lock, ExitStack() as theirs, ExitStack() as ours:
            their_requests, self.requests = fork.pipe(_socket_pair)  # only a socket can carry descriptors
            theirs.callback(fork.close, their_requests)
            ours.callback(fork.close, self.requests)
            self.replies, their_replies = fork.pipe()
            theirs.callback(fork.close, their_replies)
            ours.callback(fork.close, self.replies)
            self._capture = _open_capture()
            ours.callback(fork.close, self._capture)
            os.set_blocking(their_requests, True)  # whatever socket.setdefaulttimeout says
            for descriptor in (self.requests, self.replies):
                os.set_blocking(descriptor, False)
            with suppress(OSError):  # most replies then arrive in one read
                fcntl.fcntl(self.replies, linux.F_SETPIPE_SZ, syscalls.CHUNK)
            yield their_requests, their_replies
            self._descriptors = ours.pop_all()


def _socket_pair() -> tuple[int, int]:
    one, other = _socket.socketpair()
    return one.detach(), other.detach()


def _open_capture() -> int:
    """A file of fixed size, so that a flood of output fails harmlessly. It uses memory only where it is written."""
    try:
        capture = fork.own(linux.memory_file(b"nvrtcpool-output"))
    except OSError:
        path = f"{temporary_folder()}/nvrtcpool-{os.urandom(8).hex()}"
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        os.unlink(path)
        return fork.own(descriptor)
    with suppress(OSError):
        os.ftruncate(capture, MAX_PRINTED)
        fcntl.fcntl(capture, linux.F_ADD_SEALS, linux.F_SEAL_GROW)
    return capture
