"""Compiles jobs with NVRTC itself, each in a new fork of a process that has loaded NVRTC and never compiles."""

import atexit
import os
import pickle
import subprocess
import sys
import threading
from contextlib import ExitStack

from direct import locate

_PROGRAM = """
import os, pickle, resource, sys
from direct import Direct
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
library = Direct(sys.argv[1], sys.argv[2:])
while sys.stdin.buffer.peek():
    directory, job = pickle.load(sys.stdin.buffer)
    if os.fork() == 0:
        os.chdir(directory)
        os.write(1, pickle.dumps(library.compile(**job)))
        os._exit(0)
    if os.wait()[1]:
        os.write(1, pickle.dumps(None))
"""
_lock, _stack, _running = threading.Lock(), ExitStack(), {}


def compile_each(jobs, variables):
    """Each job's result in the current directory, or None where NVRTC crashes."""
    with _lock:
        process, results = _process_for(variables), []
        try:
            for job in jobs:
                pickle.dump((os.getcwd(), job), process.stdin)
                process.stdin.flush()
                results.append(pickle.load(process.stdout))
        except BaseException:  # a late result must not reach the next test
            _stop()
            raise
        return results


def _process_for(variables):
    """The process of the last call serves again, unless the toolkit or a variable that NVRTC could read has changed."""
    library, include_dirs = locate()
    read = {name: value for name, value in variables.items() if not name.startswith(("NVRTCPOOL_", "PYTEST_"))}
    if (key := repr((library, include_dirs, read))) not in _running:
        _stop()
        command, pipes = [sys.executable, "-c", _PROGRAM, library, *include_dirs], subprocess.PIPE
        _running[key] = _stack.enter_context(subprocess.Popen(command, env=variables, stdin=pipes, stdout=pipes))
        _stack.callback(_running[key].kill)
    return _running[key]


@atexit.register
def _stop():
    _running.clear()
    _stack.close()
