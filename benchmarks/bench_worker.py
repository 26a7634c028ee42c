"""One worker against NVRTC in process."""

import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import psutil

import workloads
from direct import locate
from harness import new_pool, race, timed


def single(figures, corpus):
    with new_pool(1) as pool:
        race(pool, workloads.tiny(0))
        for name, sources in (("corpus", corpus), ("tiny kernels", [workloads.tiny(n) for n in range(60)])):
            times = [[race(pool, source, turn=turn) for turn in range(4)] for source in sources]
            pairs = [(median(a for a, _ in runs), median(b for _, b in runs)) for runs in times]
            detail = f"{median(a for a, _ in pairs) * 1e3:.1f} ms against {median(b for _, b in pairs) * 1e3:.1f} ms"
            figures.add(f"{name}, one worker / in process", median(a / b for a, b in pairs), "x", detail)

        runs = [timed(pool.compile, workloads.tiny(n)) for n in range(200)]
        figures.add("the pool's own cost for a tiny job", median(s - binary.seconds for s, binary in runs) * 1e3, "ms")
        time.sleep(1)
        private = sum(region.private_dirty for region in psutil.Process(pool.stats().workers[0].pid).memory_maps())
        figures.add("an idle worker's private memory", private / 1e6, "MB")


def headers(figures, _):
    """The pool idles during its peer's turns, as it would while a search times its kernels."""
    for name, source in workloads.HEADER_HEAVY.items():
        jobs = [(job["source"], job["flags"]) for job in workloads.cub_sweep(20, source)]
        start = source.rindex("#include")
        head, body = source[:start], source[start:]
        bodies = [
            head + body.replace("REDUCE_WARPS", str(n)).replace("void reduce", f"void k{n}") for n in range(1, 11)
        ]
        for what, work in (("-D sweep", jobs[:10]), ("different bodies", [(body, []) for body in bodies])):
            with new_pool(1) as pool:
                for text, flags in work[:2]:
                    pool.compile(text, options=flags)
                pairs = [race(pool, *job) for job in work[2:]]
                busy = median(timed(pool.compile, text, options=flags)[0] for text, flags in work[2:])
            theirs, ours = (median(seconds) for seconds in zip(*pairs, strict=True))
            detail = f"{theirs:.2f} s against {ours:.2f} s; {theirs / busy:.2f}x without a break between jobs"
            figures.add(f"{name}, {what}, warm / in process", median(a / b for a, b in pairs), "x", detail)


_FRESH = {
    "direct": "from direct import Direct\nT\nDirect(*{toolkit!r}).compile(source)",
    "pool": "import nvrtcpool\nT\nnvrtcpool.Pool(arch='sm_90', cache=False).compile(source)",
    "cuda.core": "from cuda.core import Program, ProgramOptions\nT\n"
    "Program(source, 'c++', ProgramOptions(arch='sm_90', no_cache=True)).compile('cubin')",
}


def _fresh(contestant, source):
    """In a new interpreter: seconds from its launch, and from the end of its imports, to the first result."""
    body = _FRESH[contestant].format(toolkit=locate()).replace("\nT\n", "\nimported = time.time()\n")
    script = f"import time\nsource = {source!r}\n{body}\nprint(imported, time.time())"
    launched = time.time()
    output = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parent)
    imported, done = map(float, output.split())
    return done - launched, done - imported


def cold(figures, _):
    runs = [{name: _fresh(name, workloads.tiny(n)) for name in _FRESH} for n in range(15)]
    launch, imports = ({name: median(run[name][index] for run in runs) for name in _FRESH} for index in (0, 1))
    detail = f"{launch['cuda.core'] * 1e3:.0f} ms against {launch['pool'] * 1e3:.0f} ms"
    figures.add("first result from a cold interpreter / cuda.core", launch["cuda.core"] / launch["pool"], "x", detail)
    detail = f"{imports['direct'] * 1e3:.0f} ms in process, {imports['pool'] * 1e3:.0f} ms with a new pool"
    figures.add("one tiny job, extra over in process", (imports["pool"] - imports["direct"]) * 1e3, "ms", detail)

    source = workloads.HEADER_HEAVY["CUB"].replace("REDUCE_WARPS", "4")
    ratios = [_fresh("direct", source)[1] / _fresh("pool", source)[1] for _ in range(7)]
    figures.add("one CUB job, process start included / in process", median(ratios), "x")

    includes = "cuda/std/array cuda/std/tuple cuda/std/complex cuda/atomic cooperative_groups.h mma.h cuda_fp8.h"
    includes += " cub/warp/warp_scan.cuh cuda/std/chrono cuda/std/span cuda/std/limits cuda/barrier"
    with new_pool(1) as pool:
        pairs = [
            race(pool, f"#include <{name}>\n{workloads.tiny(n)}", turn=n) for n, name in enumerate(includes.split())
        ]
    figures.add("jobs that share no headers / in process", sum(a for a, _ in pairs) / sum(b for _, b in pairs), "x")
