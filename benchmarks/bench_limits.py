"""How closely the limits hold."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

import workloads
from harness import new_pool, timed

_ORPHANING = """
import os, sys, time, nvrtcpool
pool = nvrtcpool.Pool(1, arch=90, cache=False)
pool.warm()
pool.submit(sys.argv[1])
time.sleep(0.3)
print(pool.stats().workers[0].pid, flush=True)
time.sleep(60)
"""


def limits(figures, _):
    with new_pool(1) as pool:
        for host, wait in (("idle", lambda future: future.exception()), ("computing in Python", _spin)):
            late = []
            for _ in range(10):
                pool.warm()
                seconds, _ = timed(lambda wait=wait: wait(pool.submit(workloads.HANG, timeout=0.3)))
                late.append(seconds - 0.3)
            figures.add(f"a time-out's lateness, worst of 10, host {host}", max(late) * 1e3, "ms")

    for name in ("endless_memory.cu", "assembler_allocation.cu"):
        arguments = "compile", workloads.CASES / name, "--memory-limit", "1GiB"
        figures.add(f"peak memory under a limit of 1,024 MiB, {name}", _peak_mib(*arguments), "MiB")

    with subprocess.Popen([sys.executable, "-c", _ORPHANING, workloads.HANG], stdout=subprocess.PIPE) as host:
        worker = psutil.Process(int(host.stdout.readline()))
        began = time.perf_counter()
        host.kill()
        try:
            while worker.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.001)
        except psutil.NoSuchProcess:
            pass
        figures.add("a busy worker outlives its killed host by", (time.perf_counter() - began) * 1e3, "ms")


def million(figures, _):
    """NVRTC refuses each job at once, or this would take hours. The command's own memory is sampled.

    The flag comes from a parameter, because a sweep stops if NVRTC refuses a flag that is fixed.
    """
    for count in (10_000, 1_000_000):
        with tempfile.TemporaryDirectory() as folder:
            arguments = ["sweep", workloads.CASES / "changed_by_debug.cu", f"--param=SWEPT=1..{count}", "-j4"]
            arguments += ["--template=FLAG=refused", "--options=extra=--{FLAG}", "--report", Path(folder, "report.csv")]
            with _command(*arguments) as command:
                peak, process = 0, psutil.Process(command.pid)
                while command.poll() is None:
                    peak = max(peak, process.memory_info().rss)
                    time.sleep(0.1)
            assert Path(folder, "report.csv").read_text().count("\n") == count + 1
        figures.add(f"a sweep's peak memory, {count:,} configurations", peak / 2**20, "MiB")


def _spin(future):
    while not future.done():
        sum(range(1000))


def _command(*arguments):
    command = [sys.executable, "-m", "nvrtcpool", *arguments, "--arch=90", "--no-cache"]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def _peak_mib(*arguments):
    """Of the command, or of the largest of its workers."""
    return os.wait4(_command(*arguments).pid, 0)[2].ru_maxrss / 1024
