"""Workers get the CPUs of the whole process, whichever of its threads asks for them."""

import os
import textwrap

import pytest

from support import run_host

pytestmark = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")

PRELUDE = """
import _thread, logging
from support import COSTLY, methods, run_together
one, other = sorted(os.sched_getaffinity(0))[:2]
warnings = []
logging.getLogger("nvrtcpool").addFilter(warnings.append)

def pin_as_openmp_does():
    "This thread gets one CPU, and a second thread another."
    os.sched_setaffinity(0, {other})
    start_real_thread(wait_for_ever, ())
    os.sched_setaffinity(0, {one})

def cpus_of_workers(pool):
    return [os.sched_getaffinity(worker.pid) for worker in pool.stats().workers]

start_real_thread, wait_for_ever = _thread.start_new_thread, signal.pause
"""


def run(script):
    run_host(PRELUDE + textwrap.dedent(script))


def test_a_pinned_thread_pins_no_worker_fork_or_thread_of_the_pool():
    run("""
        pin_as_openmp_does()
        with new_pool(2) as pool:
            assert methods(run_together(pool, [COSTLY + tiny(n) for n in range(4)])).count("checkpoint") > 0
            ids = {thread.name: thread.native_id for thread in threading.enumerate()}
            ours = ids["nvrtcpool-manager"], ids["nvrtcpool-delivery"]
            assert all(cpus == {one, other} for cpus in (*cpus_of_workers(pool), *map(os.sched_getaffinity, ours)))
        assert os.sched_getaffinity(0) == {one} and not warnings
    """)


def test_the_default_number_of_workers_does_not_depend_on_the_thread_that_asks():
    run("""
        os.sched_setaffinity(0, {one, other})
        (unpinned := new_pool(None)).warm()
        count = len(unpinned.stats().workers)
        unpinned.close()
        pin_as_openmp_does()
        (pinned := new_pool(None)).warm()
        assert len(pinned.stats().workers) == count
    """)


def test_under_gevent_workers_are_unpinned_and_the_hosts_thread_is_not():
    pytest.importorskip("gevent")
    run("""
        from gevent import monkey
        monkey.patch_all()
        pin_as_openmp_does()
        (pool := new_pool()).warm()
        assert cpus_of_workers(pool) == [{one, other}] and os.sched_getaffinity(0) == {one}
    """)


def test_a_confined_process_keeps_its_workers_confined_and_is_warned_once_on_its_own_thread():
    run("""
        os.sched_setaffinity(0, {other})
        for workers in None, 1:
            new_pool(workers).compile(tiny(0))
        assert not warnings
        for pool in new_pool(2), new_pool(3):
            pool.warm()
            assert all(cpus == {other} for cpus in cpus_of_workers(pool))
        (warning,) = warnings
        assert "2 workers must share 1 of" in warning.getMessage() and warning.threadName == "MainThread"
    """)


def test_more_workers_than_the_machine_has_cpus_are_no_fault_of_affinity():
    if len(os.sched_getaffinity(0)) < os.cpu_count():
        pytest.skip("needs all of the machine's CPUs")
    run("new_pool(os.cpu_count() + 1).compile(tiny(0)); assert not warnings")
