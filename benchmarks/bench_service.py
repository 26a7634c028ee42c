"""What `nvrtcpool run` adds to a program's calls of NVRTC."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import workloads
from direct import Direct, locate
from harness import timed
from nvrtcpool._service import client, frames

RUN = [sys.executable, "-m", "nvrtcpool", "run"]


def service(figures, _):
    with tempfile.TemporaryDirectory() as cache:
        output = subprocess.check_output(["env", f"NVRTCPOOL_CACHE_DIR={cache}", *RUN, sys.executable, Path(__file__)])
    added, hit = json.loads(output)
    figures.add("under `run`, the time of a tiny compile beyond that in NVRTC", added * 1e3, "ms")
    figures.add("under `run`, a hit", hit * 1e3, "ms")


def _under_run():
    """The server tells a compile's own time with its hit."""
    nvrtc, sources = Direct(*locate()), [workloads.tiny(n) for n in range(100)]
    misses, hits = ([timed(nvrtc.compile, source)[0] for source in sources] for _ in range(2))
    connection, _ = client.greet(os.environ["NVRTCPOOL_SERVER"])
    connection.socket.setblocking(True)
    added = []
    for source, seconds in zip(sources, misses, strict=True):
        fields = {"id": 1, "verbatim": 1, "library": locate()[0], "source": source, "directory": os.getcwd()}
        flags = (("flag", flag) for flag in ("--gpu-architecture=sm_90", *nvrtc.last_flags))
        connection.socket.sendall(frames.encode("compile", [*fields.items(), *flags]))
        while (reply := next(connection.receive(), None)) is None:
            pass
        assert reply.number("cached", int)
        added.append(seconds - reply.number("seconds", float))
    print(json.dumps([median(added), median(hits)]))


if __name__ == "__main__":
    _under_run()
