"""What one real crash among 20 jobs does to each way of running NVRTC. Each runs in a process of its own."""

import multiprocessing
import os
import resource
import signal
import subprocess
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import workloads
from harness import in_process, new_pool

PATIENCE_SECONDS = 20
SOURCES = [workloads.CRASH if number == 5 else workloads.tiny(number) for number in range(20)]


def compile_here(source):
    return in_process().compile(source).cubin


def with_multiprocessing():
    with multiprocessing.Pool(2) as pool:
        return dict(Counter("compiled" for _ in pool.map(compile_here, SOURCES, chunksize=1)))


def with_pebble():
    from pebble import ProcessPool

    with ProcessPool(2) as pool:
        return tally([pool.schedule(compile_here, [source]) for source in SOURCES])


def with_executor(kind):
    with kind(2) as pool:
        return tally([pool.submit(compile_here, source) for source in SOURCES])


def with_nvrtcpool():
    with new_pool(2) as pool:
        return tally([pool.submit(source) for source in SOURCES])


def tally(futures):
    errors = (future.exception() for future in futures)
    return dict(Counter(f"{type(error).__name__}: {error}" if error else "compiled" for error in errors))


CONTESTANTS = {
    "a thread pool": lambda: with_executor(ThreadPoolExecutor),
    "multiprocessing.Pool": with_multiprocessing,
    "ProcessPoolExecutor": lambda: with_executor(ProcessPoolExecutor),
    "pebble": with_pebble,
    "nvrtcpool": with_nvrtcpool,
}


def observe(name):
    with subprocess.Popen(
        [sys.executable, __file__, name], stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as run:
        try:
            output = run.communicate(timeout=PATIENCE_SECONDS)[0].strip()
        except subprocess.TimeoutExpired:
            os.killpg(run.pid, signal.SIGKILL)
            return f"still waiting after {PATIENCE_SECONDS} s"
    return f"the program was killed by {signal.Signals(-run.returncode).name}" if run.returncode < 0 else output


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if len(sys.argv) > 1:
        print(CONTESTANTS[sys.argv[1]]())
    else:
        for contestant in CONTESTANTS:
            print(f"{contestant:<22} {observe(contestant)}", flush=True)
