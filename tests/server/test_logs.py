"""The job log and the closing counts, where a server is involved."""

import json
import os
import signal
import subprocess
import sys

import pytest

import nvrtcpool
from running import RUN, calling_nvrtc, output_of
from support import ARCH, HANG, busy_worker, cli, environment, host_command, lines_in, tiny, wait_until

TWICE = calling_nvrtc("""
    os.chdir("/")
    print(os.getpid(), [compile(create(tiny(7))) for _ in range(2)].count(0))
""")


@pytest.mark.parametrize("with_server", [False, True])
@pytest.mark.parametrize("by_variable", [False, True])
def test_run_logs_each_compile_of_its_program(serve, tmp_path, monkeypatch, with_server, by_variable):
    monkeypatch.chdir(tmp_path)
    options = ["--server", serve("--log", tmp_path / "server.log").path] if with_server else []
    options += [] if by_variable else ["--log", "run.log"]
    status, printed, errors = output_of(*RUN, *options, *TWICE, NVRTCPOOL_LOG="run.log" * by_variable)
    pid, successes = map(int, printed.split())
    assert (status, successes, errors) == (0, 2, "")
    for log in [tmp_path / "run.log", *[tmp_path / "server.log"] * with_server]:
        wait_until(lambda: not with_server or len(lines_in(log)) == 2)  # noqa: B023
        assert [(line["pid"], line["name"], line["kernel"], line["cached"]) for line in lines_in(log)] == [
            *((pid, "k.cu", "k7", False), (pid, "k.cu", "k7", True))
        ]


def test_run_logs_to_a_pipe_that_its_command_has_closed():
    _, printed, _ = output_of(*RUN, "--log", "/dev/stdout", "sh", "-c", '"$@" >/dev/null', "sh", *TWICE)
    assert [json.loads(line)["cached"] for line in printed.splitlines()] == [False, True]


def test_the_pools_of_a_program_under_run_log_each_job_once(tmp_path):
    script = "import nvrtcpool as n; n.connect().compile('//a', arch=90); n.compile('//b', arch=90)"
    assert cli("run", "--log", tmp_path / "log", sys.executable, "-c", script).returncode == 0
    assert len({line["key"]["source"] for line in lines_in(tmp_path / "log")}) == len(lines_in(tmp_path / "log")) == 2


def test_a_server_and_its_client_with_one_log_write_each_line_once(log, serve):
    server = serve("-j", 1)
    with nvrtcpool.connect(server.path, arch=ARCH) as pool:
        with pool.paused():
            futures = [pool.submit(tiny(0)) for _ in range(2)]
            pool.stats()
        pool.link([futures[0].result().ptx])
    server.terminate()
    server.wait()
    assert [(line["worker"], line.get("shared")) for line in lines_in(log)] == [(0, None), (None, True), (0, None)]


def test_the_log_that_they_share_has_the_job_of_a_client_that_is_killed(log, serve):
    server = serve()
    script = f"nvrtcpool.connect({str(server.path)!r}).compile(HANG, arch=ARCH)"
    with subprocess.Popen(host_command(script), env=environment()) as client, nvrtcpool.connect(server.path) as pool:
        busy_worker(pool)
        client.kill()
    (line,) = wait_until(lambda: lines_in(log))
    assert (line["status"], line["pid"], line["worker"]) == ("cancelled", client.pid, 0) and line["seconds"] > 0.2


def test_a_server_logs_the_jobs_that_its_end_cancels_and_its_client_logs_the_loss(serve, tmp_path, monkeypatch):
    server = serve("--log", tmp_path / "server.log")
    monkeypatch.setenv("NVRTCPOOL_LOG", str(tmp_path / "client.log"))
    with nvrtcpool.connect(server.path, arch=ARCH) as pool:
        pool.submit(HANG)
        busy_worker(pool)
        server.send_signal(signal.SIGTERM)
    server.wait()
    (theirs,), (ours,) = lines_in(tmp_path / "server.log"), lines_in(tmp_path / "client.log")
    assert (theirs["status"], theirs["pid"], theirs["key"]) == ("cancelled", os.getpid(), ours["key"])
    assert ours["status"] == "error" and "was lost" in ours["detail"]


@pytest.mark.parametrize("with_server", [False, True])
def test_run_says_how_far_the_program_got(serve, with_server, tmp_path):
    def last_line(*command):
        status, _, errors = output_of(*RUN, "-v", *options, *command, TMPDIR=tmp_path)
        assert status == 0 and errors.count("\n") == 1 and not list(tmp_path.glob("nvrtcpool-????????????"))
        return errors

    options = ["--server", serve().path] if with_server else []
    nothing = "nvrtcpool: 0 compiled, 0 from the cache, 0 crashed, 0 timed out. "
    assert last_line("true").startswith(f"{nothing}No process loaded libnvrtc") and "Warp" in last_line("true")
    assert last_line("sh", "-c", '"$@"; true', "sh", *calling_nvrtc("")).startswith(f"{nothing}The program loaded")
    assert last_line(*TWICE) == "nvrtcpool: 1 compiled, 1 from the cache, 0 crashed, 0 timed out\n"
