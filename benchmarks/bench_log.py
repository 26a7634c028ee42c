"""What the job log costs to write and to read."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from unittest import mock

import workloads
from harness import new_pool, timed

_SAMPLE = workloads.CASES.parent / "formats/log-v1.jsonl"
_ONLY_PARSE = "import json, sys\nfor line in open(sys.argv[1]): json.loads(line)"


def log(figures, _):
    with tempfile.TemporaryDirectory() as folder:
        _writing(figures, folder)
        _reading(figures, Path(folder, "million.log"))


def _writing(figures, folder):
    def hits(pool):
        return timed(lambda: [pool.compile(workloads.tiny(0)) for _ in range(1000)])[0] * 1e3

    with mock.patch.dict(os.environ, NVRTCPOOL_LOG=f"{folder}/jobs.log"):
        logged = new_pool(cache=folder)
    with logged, new_pool(cache=folder) as unlogged:
        with_log, without = map(median, zip(*((hits(logged), hits(unlogged)) for _ in range(11)), strict=True))
    figures.add("the time that a log adds to a hit", with_log - without, "us", f"{without:.0f} us without")


def _reading(figures, path):
    """Every line is of another kernel, and nine in ten are misses, which take longer to sum up than hits."""
    sample = [json.loads(line) for line in _SAMPLE.read_text().splitlines()]
    with path.open("w") as file:
        for number in range(1_000_000):
            line = sample[number % len(sample)]
            changes = {"name": f"k{number}.cu", "key": line["key"] | {"source": f"{number:010x}"}}
            print(json.dumps(line | changes, separators=(",", ":")), file=file)
    command = subprocess.Popen([sys.executable, "-m", "nvrtcpool", "log", path], stdout=subprocess.DEVNULL)
    seconds, (_, status, usage) = timed(os.wait4, command.pid, 0)
    assert status == 0
    peer, _ = timed(subprocess.check_call, [sys.executable, "-c", _ONLY_PARSE, path])
    detail = f"{seconds:.1f} s against {peer:.1f} s, in {usage.ru_maxrss >> 10} MiB"
    figures.add("`log` on a million lines, over a loop that only parses them", seconds / peer, "times", detail)
