"""The `nvrtcpool` command.

It exits with 0 for success, 1 when a job failed, 2 for bad usage or a broken machine, and 130 on Ctrl-C.
"""

import io
import signal
import sys

from .terminal import without_tracebacks


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a value or a path may not fit the locale
        sys.stdout.reconfigure(errors="backslashreplace")
    words = sys.argv[2:] if sys.argv[1:2] == ["--"] else sys.argv[1:]
    if words[:1] == ["run"]:  # before we change any signal, since its command inherits them
        from .run import run

        with without_tracebacks():
            run(words[1:])
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a job scheduler, too, leaves a valid report
    if words[:1] == ["compile"]:  # a Makefile runs it for each file, and Typer takes longer to import than a hit
        from .compile import compile

        with without_tracebacks():
            sys.exit(compile(words[1:]))
    from .app import app

    app(prog_name="nvrtcpool")
