import os
import random
import signal
import socket
import stat
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import psutil
import pytest
from raw_client import HELLO, compile_frame, raw

import nvrtcpool
from contract import PoolContract
from direct import locate
from marks import choose
from nvrtcpool import CompileError, CompileTimeout, ConfigError, WorkerStartError
from nvrtcpool._server import frames
from support import (
    ARCH,
    COSTLY,
    CRASH,
    HANG,
    PATIENCE,
    busy_worker,
    cli,
    environment,
    host_command,
    is_gone,
    methods,
    run_host,
    run_together,
    tiny,
    wait_until,
)

LIBRARY = locate()[0]


@pytest.fixture
def connect():
    with ExitStack() as stack:

        def open_pool(server, **defaults):
            pool = nvrtcpool.connect(server.path, **{"arch": ARCH, **defaults})
            stack.callback(pool.close, cancel=True)
            return pool

        yield open_pool


class TestConnectedPool(PoolContract):
    @pytest.fixture
    def make_pool(self, shared_server, connect):
        return lambda workers=1, **defaults: connect(shared_server(workers), **defaults)

    def test_a_hit_needs_no_worker_and_an_edit_misses(self, serve, connect, tmp_path):
        """Each pool has a new server, on this test's cache."""
        super().test_a_hit_needs_no_worker_and_an_edit_misses(lambda: connect(serve("-j", 1)), tmp_path)

    def worker_has_ended(self, pid):
        """The server ends it, in its own time."""
        return wait_until(lambda: is_gone(pid))


def test_a_servers_packs_serve_its_clients(serve, connect, pool, tmp_path):
    pool.pack([tiny(0)], tmp_path / "k.pack")
    remote = connect(serve("--no-cache", "--pack", tmp_path / "k.pack"))
    assert remote.compile(tiny(0)).cached and remote.stats().spawned == 0
    assert remote.pack([tiny(0), tiny(1)], tmp_path / "more.pack") == [] and remote.stats().compiled == 1


def test_a_servers_fallback_stays_out_of_a_pack(serve, connect, tmp_path, needs):
    needs(12, 4)
    remote = connect(serve(), fallbacks=[["-DCURED"]])
    (failed,) = remote.pack([f"#ifndef CURED\n{CRASH}\n#endif"], tmp_path / "k.pack")
    assert "only under the server's limits" in str(failed.error)


def test_it_has_the_rest_of_a_pools_methods(serve, connect, pool):
    remote = connect(serve("-j", 2), options=["-rdc=true"])
    assert (remote.nvrtc.version, remote.nvrtc.architectures) == (pool.nvrtc.version, pool.nvrtc.architectures)
    remote.warm()
    assert len(remote.stats().workers) == 2 and remote.link([remote.compile(tiny(0))]).kernels["k0"]
    future = remote.submit(HANG)
    pid = busy_worker(remote)
    with remote.paused():
        assert psutil.Process(pid).status() == psutil.STATUS_STOPPED
    assert busy_worker(remote) == pid and future.cancel()
    with nvrtcpool.Pool(1, **remote.arguments) as like:
        assert like.compile(tiny(0)) == remote.compile(tiny(0))


def test_a_request_carries_its_folder_and_its_own_overrides(serve, tmp_path):
    server = serve(NVRTCPOOL_OPTIMIZATION="debug")
    (tmp_path / "here.h").write_text(tiny(3))
    script = f"""
        os.chdir({str(tmp_path)!r})
        with nvrtcpool.connect(arch=ARCH) as pool:
            cubin = pool.compile('#include "here.h"').cubin
        print(b".debug_line" in cubin, b".debug_info" in cubin)
    """
    assert run_host(script, NVRTCPOOL_SERVER=server.path, NVRTCPOOL_LINEINFO=1) == "True False"


def test_a_job_without_speed_ups_does_not_join_one_that_has_them(shared_server, connect, needs):
    needs(12, 4)
    server = shared_server(2)
    fast, slow = connect(server), connect(server, accelerate=False)
    with fast.paused():
        futures = fast.submit(tiny(0)), slow.submit(tiny(0))
        fast.stats(), slow.stats()
    assert methods(future.result() for future in futures) == ["minimal", "plain"]


def test_checkpoints_outlive_a_client(serve, connect):
    server = serve("-j", 1)
    with connect(server) as first:
        run_together(first, [COSTLY + tiny(n) for n in range(2)])
    assert methods([connect(server).compile(COSTLY + tiny(2))]) == ["checkpoint"]


def test_idle_checkpoints_give_their_descriptors_to_clients(serve, connect):
    server = serve("-j", 1)
    process = psutil.Process(server.pid)
    lasting = process.num_fds()  # a low limit, yet no fewer than `poll` is given
    pool = connect(server)
    assert methods(run_together(pool, [COSTLY + tiny(n) for n in range(2)])) == ["checkpoint"] * 2
    assert pool.compile(tiny(0)).cubin and wait_until(lambda: len(pool.stats().workers) > 1)
    process.rlimit(psutil.RLIMIT_NOFILE, (lasting, process.rlimit(psutil.RLIMIT_NOFILE)[1]))
    assert len(pool.stats().workers) > 1
    with ExitStack() as stack:
        for _ in range(lasting):  # the server's own descriptors leave gaps below the limit
            stack.enter_context(socket.socket(socket.AF_UNIX)).connect(str(server.path))
        wait_until(lambda: len(pool.stats().workers) == 1, patience=30)  # they would expire after 40 s


def test_clients_take_turns_and_each_keeps_its_own_order(serve, connect):
    server = serve("-j", 1, "--no-cache")
    pool = connect(server)
    with pool.paused():
        sweep = [pool.submit(HANG, timeout=0.3, priority=9) for _ in range(200)]
        urgent = pool.submit(tiny(0), priority=10)
        pool.stats()
    assert urgent.result().cubin and not any(future.done() for future in sweep[1:])
    run_host(f"""
        with nvrtcpool.connect({str(server.path)!r}, arch=ARCH) as pool:
            assert pool.submit(tiny(1), priority=-9).result().cubin
    """)
    assert not sweep[-1].done() and isinstance(sweep[0].exception(), CompileTimeout)


def test_a_client_that_dies_has_its_jobs_cancelled_and_its_pause_lifted(shared_server, connect):
    server = shared_server(1)
    script = f"""
        pool = nvrtcpool.connect({str(server.path)!r}, arch=ARCH)
        pool.submit(HANG)
        worker = busy_worker(pool)
        with pool.paused():
            if os.fork() == 0:  # a child that lives on must not keep the connection open
                sys.stdin.read()
                os._exit(0)
            print(worker, flush=True)
            time.sleep(600)
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(host_command(script), env=environment(), **pipes) as host:
        worker = int(host.stdout.readline())
        host.kill()
        assert connect(server).compile(tiny(0)).cubin
        wait_until(lambda: is_gone(worker))


def test_a_forked_child_makes_its_own_connection(shared_server):
    run_host(f"""
        pool = nvrtcpool.connect({str(shared_server(2).path)!r}, arch=ARCH)
        pending = pool.submit(HANG)
        worker = busy_worker(pool)
        if os.fork() == 0:
            assert list(pool.compile(tiny(1)).kernels) == ["k1"]
            pool.close()
            sys.exit(0)
        assert os.wait()[1] == 0 and busy_worker(pool) == worker and not pending.done()
    """)


def test_a_client_that_stops_reading_stalls_no_other(shared_server, connect):
    server = shared_server(1)
    pool, large = connect(server), "__device__ char table[200000] = {1};"
    pool.compile(large)
    with raw(server, HELLO + b"".join(compile_frame(n, large) for n in range(40))) as deaf:
        wait_until(lambda: len(deaf.recv(1 << 16, socket.MSG_PEEK)) == 1 << 16)
        assert pool.submit(tiny(0)).result(PATIENCE).cubin


def test_when_the_server_dies_jobs_fail_at_once_and_a_new_one_takes_its_socket(serve, connect):
    server = serve("-j", 1)
    pool = connect(server)
    futures = [pool.submit(HANG, timeout=100 + n) for n in range(3)]
    worker = busy_worker(pool)
    done = cli("serve", "--socket", server.path)
    assert done.returncode == 2 and "already listening" in done.stderr
    server.kill()
    for error in (*(future.exception(PATIENCE) for future in futures), pool.submit(tiny(0)).exception(PATIENCE)):
        assert isinstance(error, WorkerStartError) and not isinstance(error, CompileError)
    wait_until(lambda: is_gone(worker))
    serve(path=server.path)
    assert pool.compile(tiny(0)).cubin


def test_the_socket_is_private_and_goes_with_the_server(serve, folder):
    stopped, idle = serve(), serve("--idle-exit", 0.2)
    assert stat.S_IMODE(stopped.path.stat().st_mode) == 0o600
    stopped.send_signal(signal.SIGTERM)
    assert (stopped.wait(PATIENCE), idle.wait(PATIENCE)) == (0, 0) and not list(folder.iterdir())
    (folder / "file").write_text("mine")
    assert "is no socket" in cli("serve", "--socket", folder / "file").stderr


def test_an_open_pool_is_a_client_though_it_has_sent_no_job(serve):
    """So `--idle-exit` does not end the server under it."""
    process = psutil.Process((server := serve()).pid)
    idle = process.num_fds()
    with nvrtcpool.connect(server.path), nvrtcpool.connect(server.path) as other:
        other.stats()  # by now the server has seen each connection that was closed
        other.stats()
        assert process.num_fds() == idle + 2
    wait_until(lambda: process.num_fds() == idle)


def test_a_pool_closes_though_its_server_is_suspended(serve):
    server = serve()
    run_host(f"""
        pool = nvrtcpool.connect({str(server.path)!r}, arch=ARCH)
        os.kill({server.pid}, signal.SIGSTOP)
        child = os.fork()  # which has yet to connect
        futures = [pool.submit(tiny(n)) for n in range(30)]
        pool.close(cancel=True)
        assert all(each.cancelled() for each in futures) and (not child or os.wait()[1] == 0)
    """)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_a_signal_that_does_not_interrupt_the_servers_wait_still_ends_it(serve, connect, number, status):
    server = serve()
    assert connect(server).compile(tiny(0)).cubin
    process = psutil.Process(server.pid)
    wait_until(lambda: process.status() == psutil.STATUS_SLEEPING)
    os.kill(next(each.id for each in process.threads() if each.id != server.pid), number)  # that thread takes it
    assert server.wait(PATIENCE) == status


def test_only_the_same_user_may_connect(serve, folder):
    if os.geteuid():
        pytest.skip("needs to become another user")
    server = serve()
    for path in (folder, server.path):
        path.chmod(0o777)
    run_host(f"""
        import socket
        connect = nvrtcpool.connect
        os.setuid(65534)
        client = socket.socket(socket.AF_UNIX)
        client.connect({str(server.path)!r})
        assert client.recv(1) == b""
        try:
            connect({str(server.path)!r})
            sys.exit("connected")
        except nvrtcpool.WorkerStartError as error:
            assert "another user" in str(error)
    """)


def test_bad_arguments(monkeypatch, folder):
    monkeypatch.delenv("NVRTCPOOL_SERVER", raising=False)
    for arguments, kind, words in (
        ({}, ConfigError, "NVRTCPOOL_SERVER"),
        ({"address": folder / "none"}, WorkerStartError, "nvrtcpool serve"),
        ({"address": folder / "none", "memory_limit": 1}, ConfigError, "for the server to set"),
    ):
        with pytest.raises(kind, match=words):
            nvrtcpool.connect(**arguments)


def damaged(chance):
    link = frames.encode("link", [("id", 2), ("linker", "/none"), ("input_kind", "ptx"), ("input", b"x")])
    options = ("header_name", "a"), ("header", ""), ("timeout", 5), ("priority", 1), ("library", LIBRARY)
    others = (
        frames.encode(kind, [("id", 3), ("workers", 1)]) for kind in ("cancel", "stats", "pause", "resume", "warm")
    )
    data = bytearray(HELLO + chance.choice([compile_frame(1, "", ("flag", "--refused"), *options), link, *others]))
    for _ in range(chance.randrange(1, 4)):
        place = chance.randrange(len(data))
        data[place : place + chance.choice((1, 1, 1, 5))] = chance.choice((b"\0", b"-", b"\xff", chance.randbytes(1)))
    return bytes(data)


@pytest.mark.parametrize("seed", choose(range(3), test=[0]))
def test_the_parser_gives_messages_or_its_own_error(seed):
    chance, outcomes = random.Random(seed), set()
    for _ in range(3000):
        data, decoder = damaged(chance), frames.Decoder()
        cut = chance.randrange(len(data))
        try:
            outcomes.add(len([*decoder.feed(data[:cut]), *decoder.feed(data[cut:])]))
        except frames.ProtocolError:
            outcomes.add("refused")
    assert outcomes >= {1, 2, "refused"}


def test_a_bad_frame_ends_only_its_connection(serve, connect):
    server, chance = serve("-j", 2), random.Random(0)
    pool = connect(server)
    running = pool.submit(HANG)
    worker = busy_worker(pool)
    for data, why in (
        (HELLO + struct.pack("<I", 2**31), b"over the limit"),
        (frames.encode("hello", [("version", 2)]), b"version 1"),
    ):
        with raw(server, data) as client:
            assert why in client.makefile("rb").read()
    for _ in range(400):
        with raw(server, damaged(chance)) as client, suppress(ConnectionError):
            client.shutdown(socket.SHUT_WR)
            client.makefile("rb").read()
    assert pool.compile(tiny(0)).cubin and not running.done() and not is_gone(worker)


def test_64_clients_at_once(shared_server, connect):
    server = shared_server(2)
    pools = [connect(server) for _ in range(64)]

    def kernels(index):
        return [list(outcome.binary.kernels) for outcome in pools[index].map(map(tiny, (index % 16, 16, 17)))]

    with ThreadPoolExecutor(64) as threads:
        assert list(threads.map(kernels, range(64))) == [[[f"k{n % 16}"], ["k16"], ["k17"]] for n in range(64)]
    assert len(pools[0].stats().workers) <= 2
