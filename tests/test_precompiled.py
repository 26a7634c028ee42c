import os
import random
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import workloads
from nvrtcpool import CompileError, Job
from nvrtcpool_worker import flags, prologue, wire
from nvrtcpool_worker.precompiled import _FIRST_HEAP, IDLE_SECONDS
from support import HANG, HERE, PATIENCE, busy_worker, environment, host_command, run_host, tiny, wait_until

COSTLY = f'#include "{HERE}/cases/costly.h"\n'
BODY = 'extern "C" __global__ void k(int *o) { o[0] = SWEPT; o[1] = __LINE__; }\n'


@pytest.fixture(autouse=True)
def _release(needs):
    needs(12, 8)


def held(pool):
    """The sizes of the precompiled headers that the pool's workers hold, once none is making one."""
    wait_until(lambda: not any(worker.busy for worker in pool.stats().workers))
    links = []
    for link in (link for worker in pool.stats().workers for link in Path(f"/proc/{worker.pid}/fd").iterdir()):
        with suppress(FileNotFoundError):  # an idle worker opens a file of /proc now and then
            links += [link] * (".pch" in os.readlink(link))
    return [link.stat().st_size for link in links]


def run(pool, jobs):
    """Queues them all at once."""
    with pool.paused():
        futures = [pool.submit(job) for job in jobs]
    return [(type(f.exception()), f.exception().log) if f.exception() else f.result() for f in futures]


def sweep(source, count=6, **fields):
    return [Job(source, defines={"SWEPT": value}, **fields) for value in range(count)]


def test_one_is_made_only_when_it_will_pay(make_pool):
    pool = make_pool()
    run(pool, sweep(BODY, 10) + sweep("#include <cuda_fp16.h>\n" + BODY, 10) + sweep(COSTLY + BODY, 2))
    assert not held(pool)
    for job in sweep(COSTLY + BODY):  # they keep coming
        pool.compile(job)
    assert len(held(pool)) == 1
    for other in (make_pool(accelerate=False), make_pool(memory_limit="1GiB")):
        run(other, sweep(COSTLY + BODY))
        assert not held(other)


@pytest.mark.parametrize("how", ["defines", "flags", "source", "bodies"])
def test_a_sweep_shares_one_and_nothing_changes(make_pool, how):
    def job(value):
        if how == "bodies":
            return Job(COSTLY + BODY.replace("SWEPT", str(value)).replace("void k", f"void k{value}"))
        if how == "source":
            return Job(f"#define SWEPT {value}\n#define kernel_tuner 1\n#line 1\n/* a\n b */\n{COSTLY}{BODY}")
        return Job(
            COSTLY + BODY,
            **{"defines": {"SWEPT": value}} if how == "defines" else {"options": ["-D", f"SWEPT={value}"]},
        )

    pool, jobs = make_pool(), [job(value) for value in range(6)]
    assert run(pool, jobs) == run(make_pool(2, accelerate=False), jobs)
    assert len(held(pool)) == 1


@pytest.mark.parametrize(
    ("library", "options"), [("CUB", ["-G"]), ("libcu++", ["-lineinfo"]), ("cooperative groups", [])]
)
def test_nvidias_libraries_really_use_it(make_pool, library, options):
    source = workloads.HEADER_HEAVY[library]
    pool, jobs = make_pool(), [Job(source, options=options, defines={"REDUCE_WARPS": n}) for n in range(1, 6)]
    jobs.append(Job(source.replace("void reduce", "void renamed"), options=options, defines={"REDUCE_WARPS": 9}))
    assert run(pool, jobs)[-2:] == run(make_pool(2, accelerate=False), jobs[-2:])
    worker = psutil.Process(pool.stats().workers[0].pid)
    (size,), before = held(pool), worker.io_counters().read_chars
    pool.compile(jobs[0])
    assert worker.io_counters().read_chars - before > size / 2


def private_memory(pool):
    memory = psutil.Process(pool.stats().workers[0].pid).memory_info()
    return memory.rss - memory.shared


def test_its_memory_stays_between_its_jobs_and_makes_way_for_any_other(make_pool):
    source = workloads.HEADER_HEAVY["libcu++"]
    pool, jobs = make_pool(), [Job(source, defines={"REDUCE_WARPS": n}) for n in range(1, 7)]
    expected = run(pool, jobs)[0]
    (size,) = held(pool)
    for other in (tiny(0), "#include <cuda_fp8.h>\n" + tiny(0), source + "not C++"):
        assert pool.compile(jobs[0]) == expected
        kept = private_memory(pool)
        run(pool, [other])
        wait_until(lambda kept=kept: private_memory(pool) < kept - size / 2)
    assert pool.compile(jobs[0]) == expected and pool.stats().spawned == 1


def test_two_of_different_sizes_take_turns_in_one_worker(make_pool):
    large = [Job(workloads.HEADER_HEAVY["libcu++"], defines={"REDUCE_WARPS": n}) for n in range(1, 7)]
    small = sweep(COSTLY + BODY)
    pool, turns = make_pool(), [large[0], small[0], large[1], small[1]]
    run(pool, large + small)
    assert [pool.compile(job) for job in turns] == run(make_pool(2, accelerate=False), turns)
    assert len(held(pool)) == 2 and pool.stats().spawned == 1


def test_headers_that_outgrow_the_first_heap_get_a_larger_one(make_pool):
    macros = (HERE / "cases/costly.h").read_text().partition("FIVE_HUNDRED(1)")[0]
    huge = macros + " ".join(f"FIVE_HUNDRED({n})" for n in range(100, 230))
    pool, jobs = make_pool(), sweep('#include "huge.h"\n' + BODY, headers={"huge.h": huge})
    assert run(pool, jobs)[-1:] == run(make_pool(accelerate=False), jobs[-1:])
    assert held(pool)[0] > _FIRST_HEAP


OWN_HEADER = """#pragma once
#pragma nv_diag_suppress 550
#ifndef SEEN
#define SEEN 7
#endif
namespace { __device__ int hidden; }
static __device__ __noinline__ int helper(int x) { assert(x); return x * SEEN + hidden + __LINE__; }
template <int N> __device__ int checked() { static_assert(N != 4, "four"); int unused_in_header; return N; }
"""
STATEMENTS = [
    *(
        "o[0] = helper(SWEPT);",
        "o[1] = __LINE__;",
        "int unused;",
        "int only_set; only_set = 1;",
        "o[2] = SEEN;",
    ),
    *("o[3] = checked<SWEPT>();", "static_assert(SWEPT != 3);", 'printf("%s", __FILE__);', "\n#define SWEPT 9\n", ""),
]


@pytest.mark.parametrize("seed", range(8))
def test_random_sweeps_are_the_same_with_and_without_acceleration(make_pool, tmp_path, seed):
    chance = random.Random(seed)
    (tmp_path / "own.h").write_text(OWN_HEADER + ("#warning from a header\n" if seed == 7 else ""))
    lines = [
        COSTLY,
        '#include "own.h"\n',
        *chance.sample(["#include <cuda_fp16.h>\n", "// note\n", "\n", "#define FIXED 2 // two\n", "#line 40\n"], 2),
    ]
    chance.shuffle(lines)
    options = (
        [],
        ["-G"],
        ["-lineinfo"],
        ["-rdc=true"],
        ["-dlto"],
        ["--use_fast_math", "-std=c++20"],
        ["-DSEEN=3"],
        [],
    )[seed]
    jobs = []
    for index in range(14):
        body = "\n".join(STATEMENTS[:2] + (chance.sample(STATEMENTS, 2) if index > 2 else []))
        defines = {"SWEPT": chance.randrange(6)} | ({"SEEN": chance.choice((1, 2))} if index in (9, 12) else {})
        source = "".join(lines) + f'extern "C" __global__ void k{chance.randrange(3)}(int *o) {{\n{body}\n}}\n'
        jobs.append(Job(source, options=options, defines=defines, include_dirs=[tmp_path]))
    pool = make_pool()
    assert run(pool, jobs) == run(make_pool(2, accelerate=False), jobs)
    assert bool(held(pool)) == (seed != 7)


def test_a_macro_that_breaks_a_header_still_does(make_pool):
    pool = make_pool()
    run(pool, sweep(COSTLY + BODY))
    for name in ("_Tp", "pair", "height"):
        with pytest.raises(CompileError):
            pool.compile(COSTLY + BODY, defines={"SWEPT": 1, name: 1})


def test_a_macro_that_a_header_sees_by_pasting_or_through_another_stays_in_place(make_pool):
    headers = {
        "paste.h": "#define JOIN(a, b) a##b\n#if JOIN(SW, EPT)\nenum { X = 1 };\n#else\nenum { X = 2 };\n#endif",
        "through.h": "#if OUTER\nenum { X = 1 };\n#else\nenum { X = 2 };\n#endif",
    }
    for name in headers:
        source = f'#define OUTER SWEPT\n{COSTLY}#include "{name}"\n' + BODY.replace("SWEPT", "X")
        jobs = sweep(source, headers={name: headers[name]})[::-1]
        assert run(make_pool(), jobs) == run(make_pool(2, accelerate=False), jobs)


@pytest.mark.parametrize("cache", [False, True])
def test_an_edited_or_shadowed_header_drops_it(make_pool, tmp_path, cache):
    for folder in ("first", "second"):
        (tmp_path / folder).mkdir()
    pool, plain = make_pool(cache=cache), make_pool(accelerate=False)
    source = f"{COSTLY}#include <own.h>\n" + BODY.replace("SWEPT", "SWEPT + OWN")
    jobs = sweep(source, include_dirs=[tmp_path / "first", tmp_path / "second"])
    for value, folder in enumerate(("second", "second", "first")):
        (tmp_path / folder / "own.h").write_text(f"#define OWN {value}00\n")
        assert run(pool, jobs)[::5] == run(plain, jobs[::5])
        assert len(held(pool)) == 1 and pool.compile(jobs[-1]).cached == cache


def test_a_crash_beside_one_is_confirmed_by_a_plain_compile(make_pool):
    pool = make_pool()
    run(pool, sweep(COSTLY + BODY))
    assert held(pool)
    future = pool.submit(COSTLY + HANG)
    os.kill(first := busy_worker(pool), signal.SIGSEGV)
    wait_until(lambda: [worker for worker in pool.stats().workers if worker.pid != first])
    os.kill(busy_worker(pool), signal.SIGSEGV)
    assert future.exception().signal == signal.SIGSEGV and pool.stats().crashes == 1


def test_they_are_released_after_an_idle_spell(make_pool):
    pool = make_pool()
    run(pool, sweep(COSTLY + BODY))
    (pid,) = [worker.pid for worker in pool.stats().workers]
    assert held(pool)
    (size,), kept = held(pool), private_memory(pool)
    wait_until(lambda: psutil.Process(pid).num_fds() == 5, IDLE_SECONDS + PATIENCE)
    wait_until(lambda: private_memory(pool) < kept - size / 2)
    assert pool.compile(tiny(0)).cubin and pool.stats().spawned == 1


def test_their_size_is_bounded_over_the_pool(make_pool, monkeypatch):
    monkeypatch.setattr("nvrtcpool._workers.precompiling._MAX_BYTES", 321 << 20)
    pool = make_pool(2)
    run(pool, sweep(COSTLY + BODY, 16))
    assert len(held(pool)) == 1


@pytest.mark.parametrize("victim", ["worker", "host"])
def test_a_kill_during_the_making_leaves_no_file_of_ours(tmp_path, victim):
    script = f"""
        pool = new_pool()
        pool.warm()
        print(pool.stats().workers[0].pid, flush=True)
        assert all(o.ok for o in pool.map(nvrtcpool.Job({COSTLY + BODY!r}, defines={{"SWEPT": n}}) for n in range(8)))
    """
    with subprocess.Popen(host_command(script), env=environment(TMPDIR=tmp_path), stdout=subprocess.PIPE) as host:
        worker = int(host.stdout.readline())
        wait_until(lambda: list(tmp_path.glob("nvrtcpool-*")))
        os.kill(worker if victim == "worker" else host.pid, signal.SIGKILL)
    wait_until(lambda: not list(tmp_path.glob("nvrtcpool-*")))
    # NVRTC creates and unlinks a file of its own just after our folder appears, and the kill can fall between the two.
    assert all(left.name.startswith("edg") and not left.stat().st_size for left in tmp_path.iterdir())


def test_a_disk_that_fills_falls_back_to_the_plain_path(tmp_path):
    script = f"""
        import resource
        pool = new_pool()
        pool.warm()
        resource.prlimit(pool.stats().workers[0].pid, resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        assert all(o.ok for o in pool.map(nvrtcpool.Job({COSTLY + BODY!r}, defines={{"SWEPT": n}}) for n in range(8)))
    """
    run_host(script, TMPDIR=tmp_path)
    wait_until(lambda: not list(tmp_path.iterdir()))


@pytest.mark.parametrize(
    "source",
    [
        "int a;\n#include <a>\n",
        "#if 1\n#include <a>\n#endif\n",
        "#define A \\\n#include <a>\n",
        "// \\\n#include <a>\n",
        "/*\n#include <a>\n*/\n",
    ],
)
def test_an_unclear_prologue_is_none(source):
    assert prologue.split(source.encode()) is None


@pytest.mark.parametrize("start", ["", "#define A", "#include <a>", "/**/"])
def test_a_long_run_of_spaces_does_not_make_the_pattern_backtrack(start):
    for _ in range(20):  # minutes each, if it does
        assert prologue.split(start.encode() + b" " * 60_000 + b"\\ include") is None


def test_rewriting_keeps_every_line_number():
    source = b"#define A 1\n#line 10\n#include <a>\n#define B 2\n#include <b> // why\n#define C 3\nbody"
    request = wire.Compile(source, "k.cu", {}, (), ("-DD", "-DE=5", "-w"), (), "/", True, False, 0)
    rewritten, _ = prologue.rewrite(request, flags.parse(request.flags), prologue.split(source), {"B", "E"})
    assert rewritten.flags == ("-DE=5", "-w")
    assert rewritten.source.split(b"\n") == [
        *(b"#include <a>", b"#define B 2", b"#include <b>", b"#pragma nv_hdrstop", b"#define D 1", b"#define A 1"),
        *(b"#line 13", b"#define C 3", b"body"),
    ]
