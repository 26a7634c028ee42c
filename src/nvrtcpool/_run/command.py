"""A command as our child, which its surroundings cannot tell from a command that they started themselves.

It stays in our process group, so a terminal and a shell's job control reach it as they reach us. A signal that only we
got is passed on. To tell such a signal from one that was sent to the whole group, we keep a *witness* in the group: a
process that nobody would signal by itself. We stop when the command stops. If only the command is continued, the
witness continues us.
"""

import ctypes
import os
import resource
import select
import signal
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from nvrtcpool_worker.common.linux import WNOTHREAD

_SIGNALS = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
_IGNORED_BY_PYTHON = signal.SIGPIPE, signal.SIGXFSZ
_PR_SET_PDEATHSIG, _PR_SET_NAME = 1, 15
_SWEEP_SECONDS = 0.05  # systemd and Slurm signal a job's processes one after another
_WITNESS_SECONDS = 2.0
_WATCH_MILLISECONDS = 50
_WATCH = b"\0"  # any other byte asks the witness about that signal
_STATE, _ARGUMENTS = slice(0, 1), slice(45, 47)  # within `_stat`

_libc = ctypes.CDLL(None, use_errno=True)


class CannotRun(OSError):
    pass


class Command:
    """Make it before any thread starts. All signals stay blocked from then on."""

    def __init__(self, words: Sequence[str], variables: Mapping[str, str]) -> None:
        """Starts it, with our own environment and these variables. Raises CannotRun."""
        on_child_exit = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        mask, parent = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS), os.getpid()
        changed = {os.fsencode(name): os.fsencode(value) for name, value in variables.items()}
        environment = [each for each in _initial_environment() if each.partition(b"=")[0] not in changed]
        arguments, environment = [*map(os.fsencode, words)], [*environment, *map(b"=".join, changed.items())]
        reader, writer = os.pipe()
        self._pid = os.fork()
        if not self._pid:
            try:
                _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))  # the one that we cannot pass on
                for number in _SIGNALS:
                    if number in _IGNORED_BY_PYTHON or callable(signal.getsignal(number)):
                        signal.signal(number, signal.SIG_DFL)
                signal.signal(signal.SIGCHLD, on_child_exit)
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
                if os.getppid() == parent:  # unlike Python's, libc's function gives a script without #! to the shell
                    _libc.execvpe(arguments[0], _array(arguments), _array(environment))
                os.write(writer, b"%d" % ctypes.get_errno())
            finally:
                os._exit(1)
        os.close(writer)
        with open(reader, "rb") as failure:
            if code := int(failure.read() or 0):
                os.waitpid(self._pid, 0)
                raise CannotRun(code, os.strerror(code), words[0])
        _close_inherited()
        self._witness = _Witness(self._pid)

    def wait(self) -> int:
        """The exit status, negative for a signal."""
        while True:
            received = signal.sigwaitinfo(_SIGNALS)
            number, sender = received.si_signo, received.si_pid
            if number != signal.SIGCHLD and sender != self._witness.pid and not self._has_reached_it(number):
                with suppress(PermissionError):  # it has become another user
                    os.kill(self._pid, number)
            if (status := self._reap()) is None:
                continue
            if not os.WIFSTOPPED(status):
                self._witness.close()
                return os.waitstatus_to_exitcode(status)
            if signal.SIGCONT not in signal.sigpending():  # a shell waits to see us stop
                self._witness.continue_us_with_the_command()
                _yield_to(os.WSTOPSIG(status))

    def _reap(self) -> int | None:
        """Reaps this thread's children, and returns the command's wait status if it has ended or stopped.

        As a container's first process we adopt every orphan, and the kernel gives orphans to the main thread. Workers
        are children of the manager's thread, so their statuses are left to the manager.
        """
        of_command = None
        with suppress(ChildProcessError):
            while (change := os.waitpid(-1, os.WNOHANG | os.WUNTRACED | WNOTHREAD))[0]:
                pid, status = change
                if pid == self._pid:
                    of_command = status
                elif pid == self._witness.pid and not os.WIFSTOPPED(status):
                    self._witness.pid = None
        return of_command

    def _has_reached_it(self, number: int) -> bool:
        return self._witness.got(number) and os.getpgid(self._pid) == os.getpgrp()


def exit_as(status: int) -> NoReturn:
    """Our own parent should see what the command's would have."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        _yield_to(-status)
    os._exit(status if status >= 0 else 128 - status)  # the first process of a container cannot kill itself


def _yield_to(number: int) -> None:
    """Lets the signal have its default effect on this process."""
    if number in _SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.pthread_sigmask(signal.SIG_UNBLOCK, {number}))


class _Witness:
    def __init__(self, command: int) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(_WITNESS_SECONDS)
        self.pid: int | None = None
        with theirs, suppress(BlockingIOError):  # without a witness, every signal is passed on
            self.pid = os.fork()
            if not self.pid:
                try:
                    _testify(theirs, command)
                finally:
                    os._exit(0)

    def continue_us_with_the_command(self) -> None:
        with suppress(OSError):
            self._socket.send(_WATCH, socket.MSG_NOSIGNAL)

    def got(self, number: int) -> bool:
        """Whether it got the signal too. Any repeats that reach us meanwhile are merged, as the kernel merges them."""
        answer = self._ask(number)
        while answer and signal.sigtimedwait({number}, 0):
            self._ask(number)
        return answer

    def close(self) -> None:
        self._socket.close()
        if self.pid:
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)

    def _ask(self, number: int) -> bool:
        try:
            self._socket.send(bytes([number]), socket.MSG_NOSIGNAL)
            return self._socket.recv(1) == b"1"
        except OSError:
            self._socket.close()  # a late answer would be taken for the next
            return False


def _testify(questions: socket.socket, command: int) -> None:
    """The whole life of the witness."""
    os.closerange(0, questions.fileno())
    os.closerange(questions.fileno() + 1, _last_descriptor() + 1)
    # It takes another name and command line, or `pkill nvrtcpool` would look like a signal to the group.
    _libc.prctl(_PR_SET_NAME, title := b"signal witness")
    with suppress(ValueError):
        start, end = map(int, _stat(os.getpid())[_ARGUMENTS])
        ctypes.memmove(start, title.ljust(end - start, b"\0"), end - start - 1)
    (waiter := select.poll()).register(questions, select.POLLIN)
    while question := questions.recv(1):
        if question != _WATCH:
            questions.send(b"1" if signal.sigtimedwait(set(question), _SWEEP_SECONDS) else b"0")
        while question == _WATCH and not waiter.poll(_WATCH_MILLISECONDS):
            if _stat(parent := os.getppid())[_STATE] == [b"T"] != _stat(command)[_STATE]:
                os.kill(parent, signal.SIGCONT)
                break


def _stat(pid: int) -> list[bytes]:
    """The kernel's fields after the process's name, or none."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].split()
    return []


def _initial_environment() -> list[bytes]:
    """Python adds LC_CTYPE to its own."""
    try:
        return Path("/proc/self/environ").read_bytes().split(b"\0")[:-1]
    except OSError:
        return [*map(b"=".join, os.environb.items())]


def _close_inherited() -> None:
    """The other end of a pipe must see it close when the command closes it. We keep only standard error."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in range(_last_descriptor() + 1):
        with suppress(OSError):
            if descriptor != 2 and os.get_inheritable(descriptor):
                os.dup2(nothing, descriptor, inheritable=False)
    os.close(nothing)


def _last_descriptor() -> int:
    with suppress(OSError):
        return max(map(int, os.listdir("/proc/self/fd")))
    return 1023


def _array(strings: Sequence[bytes]) -> "ctypes.Array[ctypes.c_char_p]":
    return (ctypes.c_char_p * (len(strings) + 1))(*strings, None)
