"""How a process ended. An exit status is negative for a signal, and None if it was lost."""

from signal import Signals


def signal_of(exit_status: int | None) -> Signals | None:
    return next((each for each in Signals if -each == exit_status), None)


def describe_exit(exit_status: int | None) -> str:
    if exit_status is None:
        return "died (its exit status was lost, because the host ignores SIGCHLD or reaps its own children)"
    if exit_status >= 0:
        return f"exited with code {exit_status}"
    signal = signal_of(exit_status)
    return f"was killed by {signal.name if signal else f'signal {-exit_status}'}"
