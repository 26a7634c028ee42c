"""Programs that embed the pool, each in a process of its own."""

import os
import signal
import subprocess

import pytest

from support import PATIENCE, environment, host_command, is_gone, run_host, wait_until


def start_host(script, **arguments):
    return subprocess.Popen(
        host_command(script), env=environment(), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, **arguments
    )


@pytest.mark.parametrize("paused", [False, True])
def test_workers_die_with_a_killed_host_though_its_forked_child_lives(paused):
    script = f"""
        pool = new_pool()
        pool.submit(HANG)
        worker = busy_worker(pool)
        if (child := os.fork()) == 0:
            sys.stdin.read()
            os._exit(0)
        with (pool if {paused} else new_pool()).paused():
            print(worker, child, flush=True)
            time.sleep(600)
    """
    with start_host(script) as host:
        worker, child = map(int, host.stdout.readline().split())
        host.kill()
        wait_until(lambda: is_gone(worker))
        assert not is_gone(child)


def test_a_worker_outlives_the_thread_that_asked_for_it():
    run_host("""
        pool = new_pool()
        thread = threading.Thread(target=pool.compile, args=[tiny(0)])
        thread.start()
        thread.join()
        wait_until(lambda: not os.path.exists(f"/proc/self/task/{thread.native_id}"))
        assert pool.compile(tiny(1)).cubin and pool.stats().spawned == 1
    """)


@pytest.mark.parametrize("cache", [False, True])
def test_exit_with_work_in_flight_is_prompt_and_silent(cache):
    worker = run_host(f"""
        pool = new_pool(cache={cache})
        futures = [pool.submit(HANG + f"// {{n}}") for n in range(50)]
        threading.Thread(target=pool.compile, args=[HANG], daemon=True).start()
        print(busy_worker(pool))
    """)
    wait_until(lambda: is_gone(int(worker)))


@pytest.mark.parametrize("cache", [False, True])
def test_a_dropped_pool_ends_its_work_and_its_threads(cache):
    run_host(f"""
        pool = new_pool(cache={cache})
        assert pool.compile(tiny(0)).cubin and pool.nvrtc.version
        future = pool.submit(HANG)
        worker = busy_worker(pool)
        del pool
        assert isinstance(future.exception(), nvrtcpool.PoolClosed) and is_gone(worker)
        wait_until(lambda: threading.active_count() == 1)
    """)


def test_a_forked_child_has_its_own_workers_and_never_touches_the_parents():
    run_host("""
        from concurrent.futures import wait
        # The thread that prunes the cache may have a folder open at the fork.
        count = lambda: sum(not os.path.isdir(f"/proc/self/fd/{n}") for n in os.listdir("/proc/self/fd"))
        descriptors = count()
        with new_pool(2) as pool:
            finished, pending = pool.submit(tiny(0)), pool.submit(HANG)
            outcomes = pool.map(map(tiny, range(10, 20)))
            finished.result(), next(outcomes)
            theirs = {worker.pid for worker in pool.stats().workers}
            if os.fork() == 0:
                assert count() == descriptors
                assert pool.stats().workers == () and finished.result().cubin
                assert wait([pending]).done and not pending.cancel()
                for call in (pending.result, outcomes.__next__):
                    try:
                        call()
                        os._exit(1)
                    except nvrtcpool.PoolClosed:
                        pass
                assert pool.compile(tiny(1)).cubin and pool.stats().spawned == 1
                assert not theirs & {worker.pid for worker in pool.stats().workers}
                sys.exit(0)  # through the `with`, and the interpreter's whole exit
            assert os.wait()[1] == 0
            assert all(outcome.ok for outcome in outcomes) and not pending.done()
            assert theirs == {worker.pid for worker in pool.stats().workers}
            pending.cancel()
    """)


def test_forking_while_other_threads_submit_and_spawn(thinned):
    run_host(f"""
        from concurrent.futures import wait
        pool, stop = new_pool(2), threading.Event()
        def churn():
            while not stop.is_set():
                future = pool.submit(HANG + f"// {{time.time()}}")
                wait([future], 0.005)
                future.cancel()
        threads = [threading.Thread(target=churn) for _ in range(3)]
        [thread.start() for thread in threads]
        for number in {thinned(range(15), 3)}:
            if (child := os.fork()) == 0:
                links = [os.path.realpath(f"/proc/self/fd/{{n}}") for n in os.listdir("/proc/self/fd") if int(n) > 2]
                inherited = any("pipe:" in link or "memfd" in link for link in links)
                os._exit(inherited or not pool.compile(tiny(number)).cubin)
            assert os.waitpid(child, 0)[1] == 0
        stop.set()
    """)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_daemonic_child_can_compile(method):
    run_host(f"""
        import functools, multiprocessing
        with multiprocessing.get_context({method!r}).Pool(1) as children:
            binary = children.apply(functools.partial(nvrtcpool.compile, tiny(3), arch=ARCH))
        assert list(binary.kernels) == ["k3"]
    """)


def test_with_sigchld_ignored_the_lost_status_is_said():
    run_host("""
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        with new_pool() as pool:
            future = pool.submit(HANG)
            os.kill(busy_worker(pool), signal.SIGSEGV)
            error = future.exception()
            assert (error.signal, error.exit_code) == (None, None) and "SIGCHLD" in str(error)
            assert pool.compile(tiny(0)).disassemble()
    """)


def test_writing_to_a_dead_worker_does_not_kill_a_host_with_default_sigpipe():
    run_host("""
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        pool = new_pool()
        for number in range(5):
            pool.warm()
            os.kill(pid := pool.stats().workers[0].pid, signal.SIGSTOP)
            future = pool.submit(" " * 1_000_000 + tiny(number))
            pool.stats()
            os.kill(pid, signal.SIGKILL)
            assert future.result().cubin
    """)


def test_closed_standard_streams_stay_closed():
    run_host("""
        os.closerange(0, 3)
        pool = new_pool()
        assert pool.compile(tiny(0)).cubin and pool.compile(tiny(0)).cached
        # The thread that prunes the cache has a folder open now and then, under the lowest free number.
        wait_until(lambda: not any(os.path.lexists(f"/proc/self/fd/{number}") for number in range(3)))
        assert pool.stats().workers
    """)


def test_over_1024_open_descriptors():
    run_host("""
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (2048, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        hoard = [os.dup(2) for _ in range(1100)]
        assert new_pool().compile(tiny(0)).cubin
    """)


def test_a_sitecustomize_that_prints_does_not_run_in_workers(make_pool, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import os; os.write(1, b'noise'); os.write(4, b'noise')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert make_pool().compile("").log == ""


def test_a_working_directory_that_is_deleted(make_pool, tmp_path, monkeypatch):
    for name in ("before", "after"):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        if name == "before":
            os.rmdir(tmp_path / name)
        pool = make_pool()
        with pool.paused():
            future = pool.submit(f"#include <cuda_fp16.h>\n// {name}")
            if name == "after":
                os.rmdir(tmp_path / name)
        assert future.result().cubin


def test_ctrl_c_to_the_group_reaches_the_host_alone():
    script = """
        signal.signal(signal.SIGINT, lambda *_: print("interrupted", flush=True))
        pool = new_pool()
        future = pool.submit(HANG)
        worker = busy_worker(pool)
        print("ready", flush=True)
        sys.stdin.readline()
        assert busy_worker(pool) == worker and not future.done()
    """
    with start_host(script, start_new_session=True) as host:
        assert host.stdout.readline() == "ready\n"
        os.killpg(host.pid, signal.SIGINT)
        assert host.communicate("go\n", PATIENCE)[0] == "interrupted\n" and host.returncode == 0


def test_the_hosts_signals_and_environment_are_left_alone():
    script = """if True:
        import os, signal
        state = lambda: ([signal.getsignal(n) for n in signal.Signals], signal.pthread_sigmask(0, []), dict(os.environ))
        before = state()
        import nvrtcpool
        nvrtcpool.compile("", arch=90)
        assert state() == before
    """
    assert subprocess.run([*host_command("")[:-1], script], env=environment()).returncode == 0


def test_an_exit_handler_can_still_compile():
    assert (
        run_host("""
        import atexit
        pool = new_pool()
        pool.compile(tiny(0))
        atexit.register(lambda: print(*pool.compile(tiny(1)).kernels))
    """)
        == "k1"
    )


def test_closing_a_busy_pool_at_teardown_does_not_hold_the_exit_up():
    worker = run_host("""
        def futures():
            pool = new_pool()
            try:
                yield pool.submit(HANG), print(busy_worker(pool))
            finally:
                pool.close()
        next(unfinished := futures())
    """)
    wait_until(lambda: is_gone(int(worker)))


def test_a_ctrl_c_that_does_not_interrupt_the_wait_still_ends_it():
    """A signal to another thread stands for a signal that comes just before the wait."""
    run_host("""
        def interrupt(pool):
            busy_worker(pool)
            signal.pthread_kill(threading.get_ident(), signal.SIGINT)
        for wait in (
            lambda: pool.compile(HANG),
            lambda: pool.submit(HANG).exception(),
            lambda: next(pool.map([HANG], ordered=False)),
            lambda: (pool.submit(HANG), pool.close()),
        ):
            threading.Thread(target=interrupt, args=[pool := new_pool()]).start()
            try:
                wait()
                sys.exit("it was not interrupted")
            except KeyboardInterrupt:
                pool.close(cancel=True)
    """)
