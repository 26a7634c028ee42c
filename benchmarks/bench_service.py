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
from nvrtcpool._service import dial

RUN = [sys.executable, "-m", "nvrtcpool", "run"]


def service(figures, _):
    with tempfile.TemporaryDirectory() as cache:
        output = subprocess.check_output(["env", f"NVRTCPOOL_CACHE_DIR={cache}", *RUN, sys.executable, Path(__file__)])
        command = ["env", f"NVRTCPOOL_CACHE_DIR={cache}"]
        pairs = [[timed(subprocess.check_call, [*command, *each, "true"])[0] for each in (RUN, [])] for _ in range(20)]
    added, hit = json.loads(output)
    figures.add("the time that `run` adds to a short program", median(under - alone for under, alone in pairs), "s")
    figures.add("under `run`, the time of a tiny compile beyond that in NVRTC", added * 1e3, "ms")
    figures.add("under `run`, a hit", hit * 1e3, "ms")


def _under_run():
    """The server tells a compile's own time with its hit."""
    nvrtc, sources = Direct(*locate()), [workloads.tiny(n) for n in range(100)]
    misses, hits = ([timed(nvrtc.compile, source)[0] for source in sources] for _ in range(2))
    added = []
    with dial.greeted(os.environ["NVRTCPOOL_SERVER"]) as (connection, _):
        for source, seconds in zip(sources, misses, strict=True):
            fields = {"verbatim": 1, "library": locate()[0], "source": source, "directory": os.getcwd()}
            flags = (("flag", flag) for flag in ("--gpu-architecture=sm_90", *nvrtc.last_flags))
            reply = dial.ask(connection, "compile", [*fields.items(), *flags])
            assert reply.number("cached", int)
            added.append(seconds - reply.number("seconds", float))
    print(json.dumps([median(added), median(hits)]))


if __name__ == "__main__":
    _under_run()
