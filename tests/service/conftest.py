import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from support import environment


@pytest.fixture
def folder():
    """pytest's own can be too long for a socket."""
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


@pytest.fixture
def serve(folder):
    """Starts a server, whose `path` is its socket."""
    started = []
    with ExitStack() as stack:

        def start(*arguments, path=None, **variables):
            path = path or folder / f"socket-{len(started)}"
            command = [sys.executable, "-m", "nvrtcpool", "serve", "--socket", *map(str, (path, *arguments))]
            server = subprocess.Popen(command, env=environment(**variables), stderr=subprocess.PIPE, text=True, cwd="/")
            started.append(stack.enter_context(server))
            stack.callback(server.kill)
            assert server.stderr.readline() == f"Listening on {path}\n"
            server.path = path
            return server

        yield start
    assert all(server.returncode in (0, 130, -9) for server in started)
