"""Runs the user's command as our child, so that a shell or a job scheduler cannot tell that we stand between them.

The command stays in our process group, so a terminal and a shell's job control reach it as they reach us. A signal that
was sent to us alone must be passed on, but a signal that was sent to the whole group has reached the command already.
To tell the two apart, we keep a *witness* in the group: an idle process that nobody would signal by itself. If the
witness got a signal too, the signal went to the group.

We stop when the command stops. If only the command is then continued, the witness continues us.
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
_SIGNAL_WAIT_SECONDS = (
    0.05  # how long the witness waits, since systemd and Slurm signal a job's processes one after another
)
_ANSWER_SECONDS = 2.0
_WATCH_MILLISECONDS = 50
_WATCH = b"\0"  # any other byte asks the witness about that signal
_STATE, _ARGUMENTS = slice(0, 1), slice(45, 47)  # within `_stat`

_libc = ctypes.CDLL(None, use_errno=True)


class CannotRun(OSError):
    """The command could not be started: it was not found, say, or is not executable."""


class Command:
    """The user's command, running as our child.

    Make it before any thread starts, since it forks. From then on all signals stay blocked, and `wait` receives them.
    """

    def __init__(self, words: Sequence[str], variables: Mapping[str, str]) -> None:
        """Starts the command, with our own environment and these variables. Raises CannotRun."""
        on_child_exit = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        mask, parent = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS), os.getpid()
        changed = {os.fsencode(name): os.fsencode(value) for name, value in variables.items()}
        environment = [entry for entry in _initial_environment() if entry.partition(b"=")[0] not in changed]
        arguments, environment = [*map(os.fsencode, words)], [*environment, *map(b"=".join, changed.items())]
        reader, writer = os.pipe()
        self._pid = os.fork()
        if not self._pid:
            try:
                _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))  # we cannot pass SIGKILL on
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
        """Passes signals on until the command ends. Returns its exit status, which is negative for a signal."""
        while True:
            received = signal.sigwaitinfo(_SIGNALS)
            number, sender = received.si_signo, received.si_pid
            if number != signal.SIGCHLD and sender != self._witness.pid and not self._command_got(number):
                with suppress(PermissionError):  # it has become another user
                    os.kill(self._pid, number)
            if (status := self._reap()) is None:
                continue
            if not os.WIFSTOPPED(status):
                self._witness.close()
                return os.waitstatus_to_exitcode(status)
            if signal.SIGCONT not in signal.sigpending():  # a shell waits to see us stop
                self._witness.continue_us_with_the_command()
                _raise_with_default_action(os.WSTOPSIG(status))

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

    def _command_got(self, number: int) -> bool:
        """Whether a signal that we got has reached the command too, because it was sent to the process group."""
        return self._witness.got(number) and os.getpgid(self._pid) == os.getpgrp()


def exit_as(status: int) -> NoReturn:
    """Ends this process as the command ended: with the same exit status, or by the same signal."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        _raise_with_default_action(-status)
    os._exit(status if status >= 0 else 128 - status)  # the first process of a container cannot kill itself


def _raise_with_default_action(number: int) -> None:
    """Sends this process a signal and lets it have its default effect, such as stopping or ending the process."""
    if number in _SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.pthread_sigmask(signal.SIG_UNBLOCK, {number}))


class _Witness:
    """Our handle on the witness, the child process that tells us which signals went to the whole group."""

    def __init__(self, command: int) -> None:
        self._socket, other_end = socket.socketpair()
        self._socket.settimeout(_ANSWER_SECONDS)
        self.pid: int | None = None
        with other_end, suppress(BlockingIOError):  # without a witness, every signal is passed on
            self.pid = os.fork()
            if not self.pid:
                try:
                    _run_witness(other_end, command)
                finally:
                    os._exit(0)

    def continue_us_with_the_command(self) -> None:
        """Asks the witness to continue this process, which is about to stop, once the command runs again."""
        with suppress(OSError):
            self._socket.send(_WATCH, socket.MSG_NOSIGNAL)

    def got(self, number: int) -> bool:
        """Whether the witness got this signal too.

        Repeats of the signal that reach us meanwhile are merged with it, as the kernel merges pending signals.
        """
        answer = self._ask(number)
        while answer and signal.sigtimedwait({number}, 0):
            self._ask(number)
        return answer

    def close(self) -> None:
        """Ends the witness, and reaps it."""
        self._socket.close()
        if self.pid:
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)

    def _ask(self, number: int) -> bool:
        """Asks the witness once about a signal. The answer is False if the witness is gone or does not reply."""
        try:
            self._socket.send(bytes([number]), socket.MSG_NOSIGNAL)
            return self._socket.recv(1) == b"1"
        except OSError:
            self._socket.close()  # a late answer would be taken for the next
            return False


def _run_witness(questions: socket.socket, command: int) -> None:
    """The witness's main loop: answers questions about signals, and on request watches the stopped command."""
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
            questions.send(b"1" if signal.sigtimedwait(set(question), _SIGNAL_WAIT_SECONDS) else b"0")
        while question == _WATCH and not waiter.poll(_WATCH_MILLISECONDS):
            if _stat(parent := os.getppid())[_STATE] == [b"T"] != _stat(command)[_STATE]:
                os.kill(parent, signal.SIGCONT)
                break


def _stat(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat that follow the process's name. Empty if the file cannot be read."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].split()
    return []


def _initial_environment() -> list[bytes]:
    """The environment with which this process was started. `os.environ` may differ, since Python adds LC_CTYPE."""
    try:
        return Path("/proc/self/environ").read_bytes().split(b"\0")[:-1]
    except OSError:
        return [*map(b"=".join, os.environb.items())]


def _close_inherited() -> None:
    """Lets go of every inherited descriptor but standard error, by pointing it at /dev/null.

    Otherwise the other end of a pipe would not see the pipe close when the command closes it.
    """
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in range(_last_descriptor() + 1):
        with suppress(OSError):
            if descriptor != 2 and os.get_inheritable(descriptor):
                os.dup2(nothing, descriptor, inheritable=False)
    os.close(nothing)


def _last_descriptor() -> int:
    """The highest open descriptor, or a usual limit if /proc is missing."""
    with suppress(OSError):
        return max(map(int, os.listdir("/proc/self/fd")))
    return 1023


def _array(strings: Sequence[bytes]) -> "ctypes.Array[ctypes.c_char_p]":
    """The strings as a C array that ends with a null pointer, as `execvpe` takes them."""
    return (ctypes.c_char_p * (len(strings) + 1))(*strings, None)
