"""The `nvrtcpool` command. `commands.py` lists its subcommands, and `parser.py` reads their arguments.

It exits with 0 for success, 1 when a job failed, 2 for bad usage or a broken machine, and 130 on Ctrl-C.
"""

import io
import sys
from typing import NoReturn

from .commands import dispatch
from .terminal import without_tracebacks


def main() -> NoReturn:
    """Runs the subcommand that the command line names, and exits with its status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a value or a path may not fit the locale
        sys.stdout.reconfigure(errors="backslashreplace")
    with without_tracebacks():
        sys.exit(dispatch(sys.argv[1:]))
