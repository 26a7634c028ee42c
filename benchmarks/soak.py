"""Many jobs from 8 threads, among real crashes, hangs, cancels and random kills. Exits with 1 if a promise breaks.

It runs twice, on a local pool and on a server, each with a cache. A fifth of the jobs have includes that are worth a
checkpoint.
"""

import argparse
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil

import nvrtcpool
import workloads
from harness import ARCH, new_pool

THREADS = 8
COSTLY = f'#include "{workloads.CASES}/costly.h"\n'


def client(pool, numbers, seed, on_outcome):
    """Counts its jobs by kind and outcome."""
    chance, counts = random.Random(seed), Counter()
    for number in numbers:
        (kind,) = chance.choices(("plain", "crash", "hang", "cancel"), (96, 1, 0.5, 2.5))
        source = {"crash": workloads.CRASH, "hang": workloads.HANG}.get(kind) or workloads.tiny(number)
        source = f"{COSTLY * (chance.random() < 0.2)}{source}// {number}\n"
        future = pool.submit(source, timeout=0.5 if kind == "hang" else None, priority=chance.randrange(3))
        future.add_done_callback(lambda _, number=number: on_outcome(number))
        if kind == "cancel":
            time.sleep(chance.random() * 0.05)
            if future.cancel():
                counts[kind, "cancelled"] += 1
                continue
        error = future.exception()
        if error is None:
            outcome = "ok" if list(future.result().kernels) == [f"k{number}"] else "ANOTHER JOB'S BINARY"
            counts["forked", "ok"] += future.result().method == "checkpoint"
        else:
            outcome = (
                error.signal.name
                if isinstance(error, nvrtcpool.CompilerCrash) and error.signal
                else type(error).__name__
            )
        counts[kind, outcome] += 1
    return counts


@contextmanager
def local(folder):
    """Yields a pool, and the process that runs its workers."""
    with new_pool(cache=folder) as pool:
        yield pool, psutil.Process()


@contextmanager
def served(folder):
    command = [sys.executable, "-m", "nvrtcpool", "serve", "--socket", f"{folder}/socket"]
    with subprocess.Popen(command, env=os.environ | {"NVRTCPOOL_CACHE_DIR": folder}, stderr=subprocess.PIPE) as server:
        server.stderr.readline()
        try:
            with nvrtcpool.connect(f"{folder}/socket", arch=ARCH) as pool:
                yield pool, psutil.Process(server.pid)
        finally:
            server.terminate()


def soak(open_pool, arguments):
    """Whether every promise held."""
    host, outcomes, lock = psutil.Process(), bytearray(arguments.jobs), threading.Lock()
    descriptors, samples, kills, chance = host.num_fds(), [], 0, random.Random(arguments.seed)

    def on_outcome(number):
        with lock:
            outcomes[number] += 1

    began = time.monotonic()
    with (
        tempfile.TemporaryDirectory() as cache,
        open_pool(cache) as (pool, owner),
        ThreadPoolExecutor(THREADS) as threads,
    ):
        shares = (range(first, arguments.jobs, THREADS) for first in range(THREADS))
        clients = [threads.submit(client, pool, share, chance.random(), on_outcome) for share in shares]
        while not all(each.done() for each in clients):
            time.sleep(chance.random())
            samples.append((owner.memory_info().rss / 1e6, owner.num_fds()))
            with suppress(IndexError, ProcessLookupError):
                os.kill(chance.choice(pool.stats().workers).pid, signal.SIGKILL)
                kills += 1
        counts = sum((each.result() for each in clients), Counter())

    print(
        f"{open_pool.__name__}: {arguments.jobs:,} jobs in {time.monotonic() - began:.0f} s, {kills} processes killed"
    )
    for (kind, outcome), count in sorted(counts.items()):
        print(f"  {kind:<7} {outcome:<15} {count:>6,}")
    quarter = len(samples) // 4
    early, late = (
        [max(values) for values in zip(*part, strict=True)]
        for part in (samples[quarter : 2 * quarter + 1], samples[3 * quarter :])
    )
    print(f"  second and last quarter: {early[0]:.1f} and {late[0]:.1f} MB, {early[1]} and {late[1]} descriptors")
    expected = {
        ("plain", "ok"),
        ("forked", "ok"),
        ("cancel", "ok"),
        ("cancel", "cancelled"),
        ("crash", "SIGSEGV"),
        ("hang", "CompileTimeout"),
    }
    promises = {
        "every job had exactly one outcome": set(outcomes) == {1},
        "every job ended as its kind should, or was killed": all(
            key in expected or key[1] == "SIGKILL" for key in counts
        ),
        "no kill cost more than one job": sum(n for (_, outcome), n in counts.items() if outcome == "SIGKILL") <= kills,
        "checkpoints served jobs": counts["forked", "ok"] > 0,
        "memory stayed flat": late[0] < early[0] * 1.1,
        "no descriptor or process is left": host.num_fds() == descriptors and not host.children(),
    }
    for promise, kept in promises.items():
        print(f"  {'yes' if kept else 'NO ':<3} {promise}")
    return all(promises.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    held = [soak(open_pool, arguments) for open_pool in (local, served)]
    raise SystemExit(not all(held))


if __name__ == "__main__":
    main()
