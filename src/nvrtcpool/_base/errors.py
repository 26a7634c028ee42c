"""The errors of the machine and of its settings, and the words for how a process ended."""

from signal import Signals

from .records import public


@public
class Error(Exception):
    """The base of every error that nvrtcpool raises."""


@public
class NvrtcUnavailable(Error):
    """The library was not found, cannot be loaded, or has no version."""


@public
class ToolUnavailable(Error):
    """ptxas, nvdisasm or nvJitLink is missing or does not work."""


@public
class WorkerStartError(Error):
    """No worker process could be started."""


@public
class ConfigError(Error, ValueError):
    """A bad job, option or environment variable."""


@public
class PoolClosed(Error):
    """The pool is closed, or the work belongs to the process that this process was forked from."""


CLOSED = "the pool is closed: make a new one"


def signal_of(exit_status: int | None) -> Signals | None:
    return next((each for each in Signals if -each == exit_status), None)


def describe_exit(exit_status: int | None) -> str:
    """An exit status is negative for a signal, and None if it was lost."""
    if exit_status is None:
        return "died (its exit status was lost, because the host ignores SIGCHLD or reaps its own children)"
    if exit_status >= 0:
        return f"exited with code {exit_status}"
    signal = signal_of(exit_status)
    return f"was killed by {signal.name if signal else f'signal {-exit_status}'}"
