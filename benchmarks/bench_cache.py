"""The cache, beside cuda.core's file cache."""

import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import mean, median

import workloads
from direct import locate
from harness import ARCH, new_pool, timed
from nvrtcpool import CompileError
from nvrtcpool._cache import CacheFolder


def hits(figures, corpus):
    from cuda.core import Program, ProgramOptions
    from cuda.core.utils import FileStreamProgramCache, make_program_cache_key

    with tempfile.TemporaryDirectory() as folder, new_pool(cache=folder) as pool:
        peer, include_path = FileStreamProgramCache(Path(folder, "peer")), list(locate()[1])

        def peer_hit(source):
            """It refuses include paths in `compile(cache=...)`, so this is the manual way that its manual gives."""
            options = ProgramOptions(arch=ARCH, include_path=include_path)
            key = make_program_cache_key(
                code=source, code_type="c++", options=options, target_type="cubin", extra_digest=b"1"
            )
            if (code := peer.get(key)) is None:
                peer[key] = Program(source, "c++", options).compile("cubin")
            return code

        rows = []
        for source in corpus:
            compile_seconds, _ = timed(pool.compile, source), peer_hit(source)
            runs = [(timed(pool.compile, source), timed(peer_hit, source)) for _ in range(40)]
            assert all(binary.cached and code for (_, binary), (_, code) in runs)
            rows.append((compile_seconds[0], median(a[0] for a, _ in runs), median(b[0] for _, b in runs)))
        ours, theirs = (median(row[index] for row in rows) * 1e6 for index in (1, 2))
        figures.add("a hit on the corpus / the compile", median(c / a for c, a, _ in rows), "times", f"{ours:.0f} us")
        figures.add(
            "a hit on the corpus / cuda.core's hit",
            median(b / a for _, a, b in rows),
            "x",
            f"{theirs:.0f} us against {ours:.0f} us",
        )

        job = {"source_or_job": workloads.HEADER_HEAVY["CUB"], "defines": {"REDUCE_WARPS": 4}}
        compile_seconds, _ = timed(pool.compile, **job)
        hit = median(timed(pool.compile, **job)[0] for _ in range(40))
        figures.add("a hit for CUB, as a share of the compile", 100 * hit / compile_seconds, "%", f"{hit * 1e3:.1f} ms")

        for what, good in (("CUB", job), ("a tiny kernel", {"source_or_job": workloads.tiny(0)})):
            bad = good | {"source_or_job": f"{good['source_or_job']}\n__global__ void bad() {{ nonsense; }}"}
            pool.compile(**good)
            first, _ = timed(_failure, pool, bad)
            runs = [(timed(_failure, pool, bad), timed(pool.compile, **good)) for _ in range(200)]
            assert all(error.cached and binary.cached for (_, error), (_, binary) in runs)
            failure, success = (median(run[index][0] for run in runs) * 1e3 for index in (0, 1))
            detail = f"{failure:.2f} ms against {success:.2f} ms; the first failure took {first * 1e3:.0f} ms"
            figures.add(f"the time of an error's hit over a success's, for {what}", failure / success, "times", detail)


def _failure(pool, job):
    try:
        pool.compile(**job)
    except CompileError as error:
        return error
    raise AssertionError("it compiled")


def command(figures, corpus):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "k.cu").write_text(corpus[0])
        words = [sys.executable, "-m", "nvrtcpool", "compile", "k.cu", f"-arch={ARCH}", "-o", "k.cubin"]
        variables = {**os.environ, "NVRTCPOOL_CACHE_DIR": f"{folder}/cache"}
        hit = median(timed(subprocess.check_call, words, cwd=folder, env=variables)[0] for _ in range(21))
        python = median(timed(subprocess.check_call, [sys.executable, "-c", ""])[0] for _ in range(21))
    figures.add("a hit through the command", hit * 1e3, "ms", f"{python * 1e3:.0f} ms of it start Python")


def _store(store, name, payload):
    store.write(name, payload)
    store.keep_within_limit()


def scale(figures, _):
    """Both stores are full, so the mean time of a store includes its share of the evictions."""
    payload, names = os.urandom(4000), {}
    with tempfile.TemporaryDirectory() as folder:
        stores = {count: CacheFolder(Path(folder, str(count)), count * 4096) for count in (10_000, 100_000)}
        for count, store in stores.items():
            names[count] = [os.urandom(32).hex() for _ in range(count)]
            for name in names[count]:
                _store(store, name, payload)
        reads, writes = ({count: [] for count in stores} for _ in range(2))
        for index in range(30_000):
            for count, store in stores.items():
                if index < 5000:
                    seconds, found = timed(store.read, names[count][-1 - index * 7 % (count // 2)])
                    reads[count] += [seconds] * (found is not None)
                writes[count].append(timed(_store, store, os.urandom(32).hex(), payload)[0])
    for what, times, middle in (("read", reads, median), ("store", writes, mean)):
        small, large = middle(times[10_000]), middle(times[100_000])
        detail = f"{large * 1e6:.0f} us against {small * 1e6:.0f} us"
        figures.add(f"time to {what} an entry, among 100,000 / among 10,000", large / small, "times", detail)


_RANK = """
import pickle, sys, time, nvrtcpool
sources = pickle.load(sys.stdin.buffer)
pool = nvrtcpool.Pool(arch="sm_90", cache=sys.argv[1])
pool.warm()
print(flush=True), sys.stdin.buffer.read()
assert all(outcome.ok for outcome in pool.map(sources))
print(time.time(), pool.stats().compiled)
"""


def ranks(figures, corpus):
    """Processes that start on one empty cache at the same moment, with the same kernels."""

    def run(count):
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-c", _RANK, folder]
            started = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(count)]
            for rank in started:
                rank.stdin.write(pickle.dumps(corpus[:10]))
                rank.stdin.flush()
            for rank in started:
                rank.stdout.readline()
            began = time.time()
            for rank in started:
                rank.stdin.close()
            ends, compiles = zip(*(map(float, rank.stdout.read().split()) for rank in started), strict=True)
            assert not any(rank.wait() for rank in started)
        return max(ends) - began, sum(compiles)

    runs = [(run(8), run(1)) for _ in range(5)]
    detail = f"{max(many[1] for many, _ in runs):.0f} compiles in all, at most"
    ratio = median(many[0] / one[0] for many, one in runs)
    figures.add("the time of 8 processes with the same 10 kernels, over that of one", ratio, "times", detail)
