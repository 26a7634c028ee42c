"""`nvrtcpool status`, and what `doctor` says of a server."""

import json
import os
import re
import socket
import threading

import pytest
from raw_client import replies

import nvrtcpool
from command import invoke
from nvrtcpool._server import frames
from support import ARCH, COSTLY, HANG, busy_worker, lines_in, run_together, tiny, wait_until


def state_of(server):
    return json.loads(invoke("status", "--server", server.path, "--json").stdout)


def test_it_shows_jobs_checkpoints_clients_and_counts(serve):
    server = serve("-j", 1)
    idle = state_of(server)
    assert [idle[name] for name in ("workers", "waiting", "checkpoints", "clients")] == [[]] * 4
    assert (idle["pid"], idle["width"], idle["spawned"], idle["paused"]) == (server.pid, 1, 0, False)
    pool = nvrtcpool.connect(server.path, arch=ARCH)
    run_together(pool, [COSTLY + tiny(n) for n in range(3)])
    pool.submit(HANG, name="[bold]\x1bhang.cu")
    worker = busy_worker(pool)
    for n in (0, 0, *range(1, 10)):
        pool.submit(tiny(n), name=f"{n}.cu")
    with pool.paused():
        state, screen = state_of(server), invoke("status", NVRTCPOOL_SERVER=server.path).stdout
    pool.close(cancel=True)

    (running,) = [each for each in state["workers"] if each["job"]]
    assert (running["pid"], running["job"]["client"], running["job"]["worker"]) == (worker, os.getpid(), 0)
    assert running["job"]["age"] >= running["job"]["seconds"] > 0.2
    reasons = [(each["name"], each["waits_for"]) for each in state["waiting"]]
    assert reasons[:2] == [("0.cu", "a free worker"), ("0.cu", "an equal job")] and len(reasons) == 11
    (checkpoint,) = state["checkpoints"]
    assert (checkpoint["state"], checkpoint["served"]) == ("parked", 3) and checkpoint["rss"] > 10 << 20
    assert [(each["pid"], each["jobs"], each["paused"]) for each in state["clients"]] == [(os.getpid(), 12, True)]
    assert [state[name] for name in ("compiled", "cache_hits", "crashes", "timeouts")] == [3, 0, 0, 0]
    for shown in (
        r"is paused\n1 of 1 workers busy.*\n3 compiled",
        rf"\[bold\]\\x1bhang.cu +sm_90 +{os.getpid()} ",
        r"Waiting: 10 for a free worker, 1 for an equal job \(3 more",
        r'costly.h" +parked +[\d.]+ MiB +3 ',
        r"12 +holds a pause",
    ):
        assert re.search(shown, screen), screen
    wait_until(lambda: not state_of(server)["clients"])


def test_without_a_server_it_says_what_to_do(folder):
    for arguments, message in (([], "NVRTCPOOL_SERVER"), (["--server", folder / "none"], "nvrtcpool serve")):
        done = invoke("status", *arguments)
        assert done.returncode == 2 and message in done.stderr


def test_doctor_checks_the_server(serve, folder, stand_in, log):
    def examine(path):
        done = invoke("doctor", "--json", NVRTCPOOL_SERVER=path)
        found = json.loads(done.stdout)
        return done.returncode, found["server"], [each for each in found["problems"] if "server" in each["message"]]

    server = serve("-j", 3)
    status, facts, problems = examine(server.path)
    assert (status, facts["pid"], facts["workers"], problems) == (0, server.pid, 3, [])
    status, _, (problem,) = examine(folder / "none")
    assert status == 2 and problem["fix"].startswith(f"nvrtcpool serve --socket {folder}/none")
    with nvrtcpool.connect(path := serve("--nvrtc", stand_in).path) as pool, pool.paused():
        _, _, (other, paused) = examine(path)
    assert str(stand_in) in other["message"] and f"{os.getpid()} has paused" in paused["message"]
    assert not lines_in(log)


@pytest.mark.parametrize("release", [{}, {"release": "0.1.0"}])
def test_every_client_says_to_restart_a_server_of_another_release(folder, release):
    def greet():
        for _ in range(3):
            with listener.accept()[0] as client:
                next(replies(client))
                client.sendall(frames.encode("hello", ({"version": 1, "workers": 2, "library": ""} | release).items()))

    with socket.create_server(str(path := folder / "old"), family=socket.AF_UNIX) as listener:
        (thread := threading.Thread(target=greet)).start()
        with pytest.raises(nvrtcpool.WorkerStartError, match="restart it"):
            nvrtcpool.connect(path)
        for command in (["status", "--server", path], ["run", "--server", path, "true"]):
            done = invoke(*command)
            assert done.returncode and "restart it" in done.stderr
        thread.join()
