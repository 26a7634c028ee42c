"""One worker as the operating system sees it: a process, two pipes and a file that captures what it prints."""

import fcntl
import os
import resource
import signal
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from nvrtcpool_worker import printed
from nvrtcpool_worker.wire import MAX_PRINTED, PROGRAM_FD, REPLY_FD, REQUEST_FD

from .. import _fork
from .._machine import temporary_folder
from . import syscalls
from .program import LAUNCHER, Program

_CATCHABLE = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}


class Process:
    """Only the manager's thread may make one: a worker dies with the thread that started it."""

    def __init__(self, python: str, program: Program, arguments: Sequence[str]) -> None:
        self.exit_status: int | None = None
        self._gone = False
        with _fork.lock, ExitStack() as theirs, ExitStack() as ours:
            their_requests, self.requests = _fork.pipe()
            theirs.callback(_fork.close, their_requests)
            ours.callback(_fork.close, self.requests)
            self.replies, their_replies = _fork.pipe()
            theirs.callback(_fork.close, their_replies)
            ours.callback(_fork.close, self.replies)
            self._capture = _open_capture()
            ours.callback(_fork.close, self._capture)
            path, image = program.open()
            places = {1: self._capture, 2: self._capture, REQUEST_FD: their_requests, REPLY_FD: their_replies}
            if image is not None:
                theirs.callback(_fork.close, image)
                places[PROGRAM_FD] = image
            for descriptor in (self.requests, self.replies):
                os.set_blocking(descriptor, False)
            with suppress(OSError):  # most replies then arrive in one read
                fcntl.fcntl(self.replies, fcntl.F_SETPIPE_SZ, syscalls.CHUNK)

            self.pid = os.posix_spawnp(
                python,
                # -I -S: nothing of the host's (PYTHONPATH, sitecustomize) runs. -u: C's stdout survives a crash too.
                [python, "-I", "-S", "-u", "-X", "utf8", "-c", LAUNCHER, path, *arguments],
                {**os.environ, "CUDA_CACHE_DISABLE": "1"},
                file_actions=[
                    (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                    *((os.POSIX_SPAWN_DUP2, descriptor, place) for place, descriptor in places.items()),
                ],
                setpgroup=0,  # Ctrl-C goes to the terminal's process group, and is for the host to act on
                setsigmask={signal.SIGINT},  # for one that comes before the child has left that group
                setsigdef=_CATCHABLE,  # ignored signals would stay ignored across exec
            )
            self._statm: int | None = None
            with suppress(OSError):
                self._statm = _fork.own(os.open(f"/proc/{self.pid}/statm", os.O_RDONLY))
                ours.callback(_fork.close, self._statm)
            self._descriptors = ours.pop_all()

    def send_signal(self, number: signal.Signals) -> None:
        if not self._gone:  # after that, the id may be another's
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def reap(self, *, block: bool = False) -> bool:
        """Whether the process is gone. If the host ignores SIGCHLD or reaps by itself, its status is lost."""
        if not self._gone:
            try:
                pid, status = os.waitpid(self.pid, 0 if block else os.WNOHANG)
                if not pid:
                    return False
                self.exit_status = os.waitstatus_to_exitcode(status)
            except ChildProcessError:
                pass
            self._gone = True
        return True

    def memory(self, reader: syscalls.Reader) -> tuple[int, int]:
        """Resident bytes, and those among them that are not shared with other workers."""
        fields = reader.reread(self._statm).split() if self._statm is not None else []
        if len(fields) < 3:
            return 0, 0
        resident, shared = int(fields[1]), int(fields[2])
        return resident * resource.getpagesize(), (resident - shared) * resource.getpagesize()

    def state(self) -> bytes:
        """The kernel's letter: T for stopped, Z for dead, and empty if it cannot be told."""
        try:
            with open(f"/proc/{self.pid}/stat", "rb", buffering=0) as file:
                return file.read(1024).rpartition(b") ")[2][:1]
        except OSError:
            return b""

    def take_printed(self) -> bytes:
        return printed.take(self._capture)

    def close(self) -> None:
        self._descriptors.close()


def _open_capture() -> int:
    """A file of fixed size, so that a flood of output fails harmlessly. It uses memory only where it is written."""
    try:
        capture = _fork.own(os.memfd_create("nvrtcpool-output", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING))
    except (AttributeError, OSError):
        path = f"{temporary_folder()}/nvrtcpool-{os.urandom(8).hex()}"
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        os.unlink(path)
        return _fork.own(descriptor)
    with suppress(AttributeError, OSError):
        os.ftruncate(capture, MAX_PRINTED)
        fcntl.fcntl(capture, fcntl.F_ADD_SEALS, fcntl.F_SEAL_GROW)
    return capture
