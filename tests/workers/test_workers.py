import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest

import nvrtcpool_worker
from nvrtcpool import CompilerCrash, NvrtcUnavailable, WorkerStartError
from nvrtcpool_worker.common import linux, wire
from support import CRASH, HANG, busy_worker, is_gone, run_host, tiny, wait_until

_unused = itertools.count(1000)


def idle_worker(pool):
    pool.compile(tiny(next(_unused)))
    (worker,) = pool.stats().workers
    return worker.pid


def test_a_worker_is_a_bare_process_without_the_driver(make_pool):
    reader, writer = os.pipe()
    os.set_inheritable(writer, True)
    worker = psutil.Process(idle_worker(make_pool()))
    wait_until(lambda: sorted(os.listdir(f"/proc/{worker.pid}/fd")) == ["0", "1", "2", "3", "4"])
    assert worker.num_threads() == 1 and worker.environ()["CUDA_CACHE_DISABLE"] == "1"
    assert "libcuda.so" not in Path(f"/proc/{worker.pid}/maps").read_text()
    os.close(reader)
    os.close(writer)


def test_upgrading_the_package_does_not_change_a_running_pools_program(tmp_path):
    copy = shutil.copytree(Path(nvrtcpool_worker.__file__).parent, tmp_path / "nvrtcpool_worker")
    run_host(
        f"""
        import nvrtcpool_worker, shutil
        assert nvrtcpool_worker.__path__ == [{str(copy)!r}]
        pool = new_pool()
        shutil.rmtree({str(copy)!r})
        assert pool.link([pool.compile("#include <mma.h>\\n" + tiny(0))]).cubin
        """,
        PYTHONPATH=os.pathsep.join([str(tmp_path), *filter(None, sys.path)]),
    )


def test_without_memfd_the_program_runs_from_the_cache_folder(make_pool, monkeypatch, cache_dir):
    monkeypatch.setattr(linux, "_SYSTEM_CALLS", {})
    for _ in range(2):
        worker = psutil.Process(idle_worker(make_pool()))
        (program,) = cache_dir.rglob("*.image")
        assert str(program) in worker.cmdline() and len(program.stem) == 40
        program.write_text("damaged")


def test_another_python_can_run_the_workers(make_pool, monkeypatch):
    monkeypatch.setenv("NVRTCPOOL_PYTHON", sys.executable)
    monkeypatch.setattr(sys, "executable", "/bin/false")
    assert make_pool().compile(tiny(0)).cubin


def test_killing_an_idle_worker_fails_no_job(make_pool, thinned):
    pool = make_pool()
    for _ in thinned(range(15), 3):
        os.kill(idle_worker(pool), signal.SIGKILL)
    assert pool.stats().crashes == 0


def test_killing_a_busy_worker_fails_its_job_alone(make_pool):
    pool = make_pool()
    hit, behind = pool.submit("#include <cuda_fp16.h>\n" + HANG), pool.submit(tiny(1))
    os.kill(busy_worker(pool), signal.SIGKILL)
    assert (hit.exception().signal, hit.exception().log) == (signal.SIGKILL, "") and behind.result().cubin


def test_an_exit_reports_its_code_and_what_was_printed(make_pool, stand_in):
    with pytest.raises(CompilerCrash, match="exited with code 3") as caught:
        make_pool(nvrtc=stand_in).compile("exit")
    assert (caught.value.signal, caught.value.exit_code, caught.value.log) == (None, 3, "to stdout, and to stderr\n")


def test_a_worker_killed_halfway_through_a_large_request_is_replaced(make_pool):
    pool = make_pool()
    pid = idle_worker(pool)
    os.kill(pid, signal.SIGSTOP)  # so that the request stays half sent
    future = pool.submit("\n" * 4_000_000 + tiny(1))
    wait_until(lambda: pool.stats().workers[0].busy)
    os.kill(pid, signal.SIGKILL)
    assert list(future.result().kernels) == ["k1"]


def test_a_stopped_worker_is_replaced_and_its_job_runs_again(make_pool):
    pool = make_pool(timeout=None)
    pid = idle_worker(pool)
    os.kill(pid, signal.SIGSTOP)
    assert pool.compile(tiny(1)).cubin and is_gone(pid)
    future = pool.submit(HANG)
    os.kill(pid := busy_worker(pool), signal.SIGSTOP)
    wait_until(lambda: is_gone(pid))
    assert busy_worker(pool) != pid and not future.done()


REPLY = wire.encode(wire.Result(None, "", {"cubin": b"forged"}, {}, 0.0))


@pytest.mark.parametrize(
    ("data", "why"),
    [
        (b"garbage", "garbled"),
        (REPLY[:-1] + b"?", "garbled"),
        (wire.encode(wire.Forked(1)), "garbled"),
        (REPLY[:20], "cut short"),
    ],
    ids=["noise", "checksum", "out of turn", "cut"],
)
def test_a_bad_reply_fails_the_job_and_ends_the_worker(make_pool, data, why):
    pool = make_pool(timeout=None)
    future = pool.submit(HANG)
    pid = busy_worker(pool)
    Path(f"/proc/{pid}/fd/{wire.REPLY_FD}").write_bytes(data)
    assert isinstance(future.exception(), CompilerCrash) and why in str(future.exception())
    assert idle_worker(pool) != pid


def test_a_reply_from_an_idle_worker_reaches_no_job(make_pool):
    pool = make_pool()
    pid = idle_worker(pool)
    Path(f"/proc/{pid}/fd/{wire.REPLY_FD}").write_bytes(REPLY)
    assert list(pool.compile(tiny(1)).kernels) == ["k1"]
    wait_until(lambda: is_gone(pid))


def assert_all_fail_without_a_loop(pool, kind, message):
    with pool.paused():
        futures = [pool.submit(tiny(number)) for number in range(30)]
    for future in futures:
        with pytest.raises(kind, match=message):
            future.result()
    assert pool.stats().spawned <= 8 and not pool.stats().workers
    for call in (pool.warm, lambda: pool.nvrtc.version, lambda: next(pool.map([tiny(0)]))):
        with pytest.raises(kind):
            call()


def test_a_library_that_cannot_load_fails_every_waiting_job(make_pool, tmp_path):
    (tmp_path / "libnvrtc.so").write_text("not a library")
    assert_all_fail_without_a_loop(make_pool(2, nvrtc=tmp_path / "libnvrtc.so"), NvrtcUnavailable, "NVRTC_PATH")


def test_a_library_without_a_version_is_unavailable(make_pool):
    other = next(each.path for each in psutil.Process().memory_maps() if "libm." in each.path or "libm-" in each.path)
    assert_all_fail_without_a_loop(make_pool(2, nvrtc=other), NvrtcUnavailable, "nvrtcVersion|nvrtcGetErrorString")


def test_missing_builtins_are_no_compile_error(make_pool, stand_in):
    with pytest.raises(NvrtcUnavailable, match="builtins"):
        make_pool(nvrtc=stand_in).compile("no builtins")


@pytest.mark.parametrize("python", ["/bin/false", "/bin/true", "/bin/ls", "/no/such/python", "", None])
def test_an_interpreter_that_is_not_python_fails_every_waiting_job(make_pool, monkeypatch, python):
    pool = make_pool(2)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", python)
        assert_all_fail_without_a_loop(pool, WorkerStartError, "NVRTCPOOL_PYTHON")
    assert pool.compile(tiny(0)).cubin


@pytest.mark.parametrize(
    "script", ["kill -KILL $$", f'ulimit -v 4000; exec {sys.executable} "$@"'], ids=["killed", "no memory"]
)
def test_workers_that_always_die_at_their_start_make_no_loop(make_pool, monkeypatch, tmp_path, script):
    (tmp_path / "python").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "python").chmod(0o700)
    monkeypatch.setenv("NVRTCPOOL_PYTHON", str(tmp_path / "python"))
    assert_all_fail_without_a_loop(make_pool(2), WorkerStartError, "before it was ready")


def test_running_out_of_memory_at_the_start_gives_the_loaders_words(make_pool, monkeypatch, tmp_path):
    (tmp_path / "python").write_text(f'#!/bin/sh\nulimit -v 70000\nexec "{sys.executable}" "$@"\n')
    (tmp_path / "python").chmod(0o700)
    monkeypatch.setenv("NVRTCPOOL_PYTHON", str(tmp_path / "python"))
    assert_all_fail_without_a_loop(make_pool(2), NvrtcUnavailable, "failed to map segment")


def test_running_out_of_descriptors_is_a_start_error_and_leaks_none():
    run_host("""
        import resource
        from support import use_up_descriptors
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        count = lambda: len(os.listdir("/proc/self/fd"))
        before, results = count(), []
        for spare in range(16):
            pool, hoard = new_pool(3), use_up_descriptors()
            for _ in range(spare):
                os.close(hoard.pop())
            results.append({type(f.exception()) for f in [pool.submit(tiny(10 * spare + n)) for n in range(4)]})
            for descriptor in hoard:
                os.close(descriptor)
            assert pool.compile(tiny(10 * spare + 9)).cubin
            pool.close()
            assert count() == before
        assert results[0] == {nvrtcpool.WorkerStartError} and results[-1] == {type(None)}, results
        assert all(len(kinds) == 1 for kinds in results), results
    """)


def test_a_worker_that_stays_swollen_is_replaced(make_pool, stand_in):
    pool = make_pool(nvrtc=stand_in)
    pid = idle_worker(pool)
    pool.compile("leak")
    wait_until(lambda: is_gone(pid))
    assert idle_worker(pool) != pid and pool.stats().crashes == 0


def test_crashes_leave_nothing_behind(tmp_path, needs):
    needs(12, 4)
    run_host(
        f"""
        import psutil, resource
        os.chdir({str(tmp_path)!r})
        resource.setrlimit(resource.RLIMIT_CORE, (resource.getrlimit(resource.RLIMIT_CORE)[1],) * 2)
        host = psutil.Process()
        before = host.num_fds(), host.num_threads()
        with new_pool(2) as pool:
            assert all(outcome.error.signal == signal.SIGSEGV for outcome in pool.map([{CRASH!r}] * 6))
            assert not host.children()
        wait_until(lambda: (host.num_fds(), host.num_threads()) == before)
        """,
        TMPDIR=tmp_path,
    )
    assert not list(tmp_path.iterdir())


def test_a_small_limit_on_file_sizes_is_named():
    run_host("""
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
        pool = new_pool()
        error = pool.submit(tiny(0)).exception()
        assert isinstance(error, nvrtcpool.WorkerStartError) and "ulimit -f" in str(error), error
    """)


def test_a_trace_that_overflows_leaves_nothing_in_the_log(make_pool, tmp_path):
    header = tmp_path / f"{'long' * 50}.h"
    header.write_text(";")
    binary = make_pool().compile(f'#include "{header}"\n' * 40_000 + tiny(0))
    assert binary.log == "" and binary.cubin
