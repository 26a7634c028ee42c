"""Processes that share a cache compile each entry once."""

import errno
import fcntl
import os
import signal
import subprocess
from contextlib import ExitStack

import pytest

import nvrtcpool
from marks import choose
from nvrtcpool import CompileTimeout, PoolClosed
from nvrtcpool_worker.common import linux
from support import HANG, PATIENCE, busy_worker, environment, host_command, tiny, wait_until

FATES = ["fails", "pauses", "is killed", "cancels", "is stopped"]


@pytest.fixture
def start():
    with ExitStack() as stack:

        def start(script):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            host = stack.enter_context(subprocess.Popen(host_command(script), env=environment(), **pipes))
            stack.callback(host.kill)
            return host

        yield start


@pytest.fixture
def holder(start):
    """Another process, which is compiling `HANG` and does as it is told."""
    host = start("""
        pool = new_pool()
        future = pool.submit(HANG)
        print(busy_worker(pool), flush=True)
        for line in sys.stdin:
            kept = eval(line)
    """)
    host.worker = int(host.stdout.readline())
    return host


def waiting(pool):
    return wait_until(lambda: pool._engine().backend._gate.deferred)


@pytest.mark.parametrize("how", ["list(pool.map(sources))", "list(map(pool.compile, sources))"])
def test_ranks_with_the_same_kernels_compile_each_once(start, how):
    script = f"""
        from nvrtcpool._cache import claims
        claims._STALLED_SECONDS = 60  # a loaded machine can stall any process for a second
        pool, sources = new_pool(), list(map(tiny, range(10)))
        print(flush=True), sys.stdin.readline()
        assert len({how}) == 10
        print(pool.stats().compiled, pool.stats().cache_hits, flush=True)
    """
    ranks = [start(script) for _ in range(4)]
    for rank in ranks:
        rank.stdout.readline()
    for rank in ranks:
        print(file=rank.stdin, flush=True)
    counts = [tuple(map(int, rank.stdout.readline().split())) for rank in ranks]
    assert sum(compiled for compiled, _ in counts) == 10 and {sum(each) for each in counts} == {10}


def test_waiting_uses_no_worker_and_cancel_and_close_work(make_pool, holder, monkeypatch):
    monkeypatch.setattr("nvrtcpool._cache.claims._STALLED_SECONDS", PATIENCE)
    pool = make_pool()
    first, second = pool.submit(HANG), pool.submit(HANG, timeout=200)
    assert waiting(pool) and pool.stats().spawned == 0
    assert pool.compile(tiny(0)).cubin and first.cancel() and not second.done()
    pool.close(cancel=True)
    assert second.cancelled()


def test_a_result_that_is_stored_while_a_job_waits_for_a_worker_is_not_compiled_again(make_pool):
    pool = make_pool()
    with pool.paused():
        futures = [pool.submit(tiny(0)) for _ in range(2)]
        made = make_pool().compile(tiny(0))
    assert [future.result() for future in futures] == [made] * 2
    assert (pool.stats().cache_hits, pool.stats().compiled, pool.stats().spawned) == (2, 0, 0)


def test_a_stored_result_that_does_not_suit_the_job_is_compiled(make_pool, tmp_path):
    pool, job = make_pool(), nvrtcpool.Job('#include "a.h"', include_dirs=[tmp_path])
    with pool.paused():
        future = pool.submit(job)
        (tmp_path / "a.h").write_text(tiny(0))
        make_pool().compile(job)
        (tmp_path / "a.h").write_text(tiny(1))
    assert list(future.result().kernels) == ["k1"]


def test_jobs_that_differ_only_in_their_headers_keep_their_priority(make_pool, tmp_path):
    """They share a key, so each result that is stored looks as if it could serve the others."""
    pool, order = make_pool(), []
    for number in range(5):
        (tmp_path / str(number)).mkdir()
        (tmp_path / f"{number}/a.h").write_text(tiny(number))
    with pool.paused():
        futures = [pool.submit('#include "a.h"', include_dirs=[tmp_path / str(n)], priority=1) for n in range(5)]
        futures.append(pool.submit(tiny(5)))
        for future in futures:
            future.watch(order.append)
    pool.close()
    assert order == futures and [list(each.result().kernels) for each in futures] == [[f"k{n}"] for n in range(6)]


def test_a_dropped_pool_ends_its_waits(holder, monkeypatch):
    monkeypatch.setattr("nvrtcpool._cache.claims._STALLED_SECONDS", PATIENCE)
    pool = nvrtcpool.Pool(1, arch=90)
    future = pool.submit(HANG)
    waiting(pool)
    del pool
    assert isinstance(future.exception(PATIENCE), PoolClosed)


def test_a_time_out_works_while_the_holder_hangs(make_pool, holder):
    assert isinstance(make_pool().submit(HANG, timeout=0.3).exception(PATIENCE), CompileTimeout)


@pytest.mark.parametrize("fate", choose(FATES, test=FATES[:4]))
def test_another_takes_over_when_the_holder(make_pool, holder, fate, monkeypatch):
    if fate not in ("pauses", "is stopped"):  # the claim is freed, so there must be no need to wait for a stall
        monkeypatch.setattr("nvrtcpool._cache.claims._STALLED_SECONDS", 10 * PATIENCE)
    pool = make_pool()
    pool.submit(HANG)
    waiting(pool)
    if fate in ("cancels", "pauses"):
        order = "future.cancel()" if fate == "cancels" else "(block := pool.paused(), block.__enter__())"
        print(order, file=holder.stdin, flush=True)
    else:
        os.kill(holder.worker if fate == "fails" else holder.pid, signal.SIGSTOP if "stop" in fate else signal.SIGKILL)
    assert busy_worker(pool)


def test_without_locks_both_compile(make_pool, holder, monkeypatch):
    real = fcntl.fcntl

    def no_locks(descriptor, command, *rest):
        if command in (linux.F_OFD_SETLK, linux.F_OFD_GETLK):
            raise OSError(errno.ENOLCK, "No locks available")
        return real(descriptor, command, *rest)

    monkeypatch.setattr(fcntl, "fcntl", no_locks)
    pool = make_pool(2)
    pool.submit(HANG)
    assert busy_worker(pool) and pool.compile(tiny(0)).cubin
