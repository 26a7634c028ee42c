import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from support import CRASH, HANG, cli, direct, environment, tiny, wait_until


@pytest.fixture(autouse=True)
def _sources(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("inc").mkdir()
    sources = {
        "a.cu": tiny(1),
        "inc/a.cu": tiny(2),
        "bad.cu": "nonsense \x1b[31m[red]",
        "crash.cu": CRASH,
        "hang.cu": HANG,
    }
    for name, text in {**sources, "uses.cu": "#include <a.cu>\nstatic_assert(N == 2 && ONE == 1);"}.items():
        Path(name).write_text(text)


def test_compile_writes_nvrtcs_bytes():
    done = cli(
        "compile",
        "a.cu",
        "uses.cu",
        "--arch",
        "90",
        "-D",
        "N=2",
        "-DONE",
        "-I",
        "inc",
        "--options",
        "fast-math",
        "-j",
        2,
        "--out",
        "out/new",
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert Path("out/new/uses.cubin").read_bytes() == direct(tiny(2), ["--use_fast_math"]).cubin


@pytest.mark.parametrize(("emit", "mark"), [("ptx", b".entry k1"), ("sass", b"FADD"), ("ltoir", b"\xed\x43\x4e\x7f")])
def test_each_kind_of_output(emit, mark):
    assert cli("compile", "a.cu", "--options", "capability=sm_80", "--emit", emit).returncode == 0
    assert mark in Path(f"a.{emit}").read_bytes()


def test_failed_jobs_give_1_and_stop_no_other(needs):
    needs(12, 4)
    done = cli("compile", "bad.cu", "crash.cu", "hang.cu", "a.cu", "--arch", "sm_90", "--timeout", 2)
    assert done.returncode == 1 and [path.name for path in Path().glob("*.cubin")] == ["a.cubin"]
    assert (
        all(text in done.stderr for text in ("bad.cu(1)", "SIGSEGV", "timeout of 2 s", "[red]"))
        and "\x1b" not in done.stderr
    )


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        ("missing.cu --arch 90", {}, "cannot read missing.cu"),
        ("a.cu --arch sm_20", {}, "It has sm_"),
        ("a.cu", {"CUDA_VISIBLE_DEVICES": ""}, "--arch sm_90"),
        ("a.cu inc/a.cu --arch 90", {}, "would both be written"),
        ("a.cu --arch compute_90", {}, "use --emit ptx"),
        ("a.cu --arch 90 --options maxreg=3", {}, "did you mean"),
        ("a.cu --arch 90 --out a.cu", {}, "a.cu"),
        ("a.cu --arch 90 --emit exe", {}, "exe"),
        ("a.cu --arch 90", {"NVRTC_PATH": "/no/such"}, "NVRTC_PATH"),
        ("a.cu --arch 90", {"NVRTCPOOL_PYTHON": "/bin/false"}, "NVRTCPOOL_PYTHON"),
    ],
)
def test_bad_usage_and_a_broken_machine_give_2(arguments, variables, message):
    done = cli("compile", *arguments.split(), **variables)
    assert done.returncode == 2 and message in done.stderr


def test_ctrl_c_gives_130():
    with subprocess.Popen(
        [sys.executable, "-m", "nvrtcpool", "compile", "hang.cu", "--arch", "90"], stderr=subprocess.PIPE, text=True
    ) as command:
        (worker,) = wait_until(psutil.Process(command.pid).children)
        command.send_signal(signal.SIGINT)
        assert command.communicate()[1] == "nvrtcpool: interrupted\n"
    assert command.returncode == 130 and not worker.is_running()


@pytest.mark.parametrize("arguments", ["compile a.cu", "sweep a.cu --param N=1"])
def test_a_terminal_gets_a_progress_bar(arguments):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "nvrtcpool", *arguments.split(), "--arch", "90"]
    subprocess.run(command, stderr=theirs, stdout=subprocess.DEVNULL, env=environment(TERM="xterm"), check=True)
    shown = os.read(ours, 1 << 16).decode(errors="replace")
    os.close(ours)
    os.close(theirs)
    assert "1/1" in shown and "1 ok" in shown


def test_targets():
    rows = {line.split()[0]: line for line in cli("targets").stdout.splitlines()}
    assert "Ada" in rows["sm_89"] and "sm_90a" in rows["sm_90"] and "227" in rows["sm_90"]
