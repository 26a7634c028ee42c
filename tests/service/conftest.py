import functools
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

import nvrtcpool
from support import environment, wait_until


@pytest.fixture
def folder():
    """pytest's own can be too long for a socket."""
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


@contextmanager
def serving(folder):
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


@pytest.fixture
def serve(folder):
    """Starts a server, whose `path` is its socket."""
    with serving(folder) as start:
        yield start


@pytest.fixture(scope="module")
def shared_server():
    """For tests that do a server no harm. Gives the one with that many workers, idle and with an empty cache."""
    with tempfile.TemporaryDirectory() as name, serving(Path(name)) as start:
        start_once = functools.cache(lambda workers: start("-j", workers, NVRTCPOOL_CACHE_DIR=f"{name}/{workers}"))

        def get(workers):
            server = start_once(workers)
            with nvrtcpool.connect(server.path) as pool:
                wait_until(lambda: not any(worker.busy for worker in pool.stats().workers))
            shutil.rmtree(f"{name}/{workers}", ignore_errors=True)
            return server

        yield get
