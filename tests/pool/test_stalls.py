"""Nothing that a host does holds up other jobs."""

import logging
import os
import subprocess
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import pytest

from nvrtcpool import CompileTimeout, Options, PoolClosed
from nvrtcpool._cache import CacheFolder
from support import HANG, PATIENCE, environment, host_command, run_host, tiny, wait_until


@pytest.mark.parametrize("cancel", [False, True])
def test_a_lock_that_ctrl_c_left_held_costs_one_future(make_pool, cancel):
    pool = make_pool()
    with pool.paused():
        lost, waited_for = pool.submit(tiny(0)), pool.submit(tiny(1))
        lost._condition.acquire()
        waited_for._waiters.append(waiter := type("Waiter", (), {"event": threading.Event()}))
        waiter.event._cond.acquire()
    assert pool.submit(tiny(2)).result(PATIENCE).cubin
    assert isinstance(pool.submit(HANG, timeout=0.1).exception(PATIENCE), CompileTimeout)
    with pool.paused(), ThreadPoolExecutor() as other_thread:
        pool.submit(tiny(3))._condition.acquire()
        other_thread.submit(pool.close, cancel).result(PATIENCE)


def test_interrupts_while_polling_stall_nothing(thinned):
    run_host(f"""
        import random
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with new_pool() as pool:
            for number in {thinned(range(150), 3)}:
                future = pool.submit("", options=["--refused-at-once"])
                try:
                    signal.setitimer(signal.ITIMER_REAL, random.Random(number).uniform(1e-4, 3e-4))
                    while True:
                        future.done()
                except KeyboardInterrupt:
                    assert pool.submit("", options=["--refused-at-once"]).exception(60)
    """)


def test_a_job_that_finished_while_the_host_held_the_gil_has_not_timed_out():
    run_host("""
        import ctypes
        pool = new_pool()
        pool.warm()
        future = pool.submit("#include <cuda_fp16.h>\\n" + tiny(0), timeout=2)
        wait_until(lambda: future.done() or pool._engine().backend.workers.live[0].state.name == "WORKING")
        ctypes.PyDLL(None).usleep(2_500_000)
        assert future.result().cubin
    """)


def test_a_logging_handler_that_blocks_delays_no_result(make_pool):
    release, records = threading.Event(), []
    handler = logging.Handler()
    handler.emit = lambda record: (release.wait(PATIENCE), records.append(record.getMessage()))
    logging.getLogger("nvrtcpool").addHandler(handler)
    try:
        pool = make_pool(options=Options(log_level="warning"))
        assert pool.submit("nonsense").exception(PATIENCE / 2)
        assert isinstance(pool.submit(HANG, timeout=0.1).exception(PATIENCE / 2), CompileTimeout) and not records
        release.set()
        wait_until(lambda: len(records) == 2)
    finally:
        logging.getLogger("nvrtcpool").removeHandler(handler)


def test_pruning_delays_no_result(make_pool, monkeypatch):
    began, release = threading.Event(), threading.Event()
    monkeypatch.setattr(CacheFolder, "prune", lambda *_: (began.set(), release.wait(PATIENCE)))
    pool = make_pool()
    assert all(pool.submit(tiny(number)).result(PATIENCE / 2).cubin for number in range(2)) and began.wait(PATIENCE)
    release.set()


def test_close_may_race_the_first_submit(make_pool, monkeypatch):
    start, closers = threading.Thread.start, []

    def close_then_start(thread):
        if thread.name.startswith("nvrtcpool"):
            closer = threading.Thread(target=pool.close, args=[True])
            start(closer)
            closer.join(0.1)
            closers.append(closer)
        start(thread)

    pool = make_pool()
    monkeypatch.setattr(threading.Thread, "start", close_then_start)
    future = pool.submit(HANG)
    for closer in closers:
        closer.join()
    assert len(closers) == 2 and future.cancelled()


def test_cancelling_many_equal_jobs_is_not_quadratic(make_pool):
    class Priority(int):
        comparisons = 0

        def __neg__(self):
            return Priority(-int(self))

        def __lt__(self, other):
            Priority.comparisons += 1
            return int(self) < int(other)

        def __gt__(self, other):
            return Priority(other) < self

    pool = make_pool()
    with pool.paused():
        futures = [pool.submit(tiny(0), priority=Priority(-number)) for number in range(2000)]
        assert all(future.cancel() for future in futures)
    assert Priority.comparisons < 2000 * 30


def test_blocked_callbacks_share_a_few_threads(make_pool):
    pool, release, called = make_pool(), threading.Event(), []
    with pool.paused():
        for _ in range(300):
            pool.submit(tiny(0)).add_done_callback(lambda future: (release.wait(PATIENCE), called.append(future)))
    assert pool.compile(tiny(1)).cubin
    assert sum(thread.name == "nvrtcpool-callback" for thread in threading.enumerate()) <= 16
    release.set()
    wait_until(lambda: len(called) == 300)


@pytest.mark.parametrize(("when", "threads"), [("before", True), ("after", True), ("before", False)])
def test_gevent_may_patch_before_or_after_our_import(when, threads):
    pytest.importorskip("gevent")
    patch = f"from gevent import monkey; monkey.patch_all(thread={threads})\n"
    *python, script = host_command(f"""
        {patch * (when == "after")}
        from concurrent.futures import as_completed, wait
        from support import COSTLY, methods, run_together
        with new_pool(2) as pool:
            assert all(outcome.ok for outcome in pool.map(map(tiny, range(4)), ordered=False))
            assert not wait([pool.submit(tiny(n)) for n in range(4, 7)], 60).not_done
            assert len(list(as_completed([pool.submit(tiny(n)) for n in range(7, 10)], 60))) == 3
            assert methods(run_together(pool, [COSTLY + tiny(n) for n in range(3)])) == ["checkpoint"] * 3
            assert pool.submit(CRASH).exception().signal == signal.SIGSEGV
        before = len(os.listdir("/proc/self/fd"))
        for n in range(3):
            with new_pool() as pool:
                assert run_together(pool, [tiny(10 + n)])[0].cubin
        wait_until(lambda: len(os.listdir("/proc/self/fd")) <= before)
    """)
    done = subprocess.run([*python, patch * (when == "before") + script], env=environment(), capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.filterwarnings("ignore:This process:DeprecationWarning")
def test_a_future_whose_lock_is_held_at_a_fork_works_in_the_child(make_pool):
    pool = make_pool()
    finished, pending = pool.submit(tiny(0)), pool.submit(HANG)
    finished.result()
    with ThreadPoolExecutor(1) as holder:
        holder.submit(lambda: [each._condition.acquire() for each in (finished, pending)]).result()
        if (child := os.fork()) == 0:
            os._exit(not (finished.result().cubin and isinstance(Future.exception(pending), PoolClosed)))
        holder.submit(lambda: [each._condition.release() for each in (finished, pending)])
    assert os.waitpid(child, 0)[1] == 0
