"""`run` before a command is as if it were not there."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import psutil
import pytest

from running import RUN, output_of
from support import cli, is_gone, wait_until

# It names each signal that it gets, until a real-time one, which the kernel delivers last.
LISTENER = """if True:
    import os, signal, sys
    signal.pthread_sigmask(signal.SIG_BLOCK, every := signal.valid_signals())
    sys.argv[1:] and os.setpgid(0, 0)
    print(os.getpid(), flush=True)
    while (number := signal.sigwait(every)) != signal.SIGRTMAX:
        print(int(number), flush=True)
"""


@contextmanager
def started(*command, **how):
    """`run`, once it has started all that it will, and the id that its command has printed."""
    with subprocess.Popen([*RUN, *command], stdout=subprocess.PIPE, text=True, **how) as running:
        try:
            pid = int(running.stdout.readline())
            wait_until(lambda: psutil.Process(running.pid).num_threads() > 1)
            yield running, pid
        finally:
            running.kill()


def test_streams_statuses_and_signals_pass_through():
    done = subprocess.run([*RUN, "sh", "-c", "cat; echo error >&2; exit 3"], input=b"input", capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (3, b"input", b"error\n")
    for number in (signal.SIGUSR1, signal.SIGKILL, signal.SIGPIPE, signal.SIGINT):
        assert cli("run", "sh", "-c", f"kill -{number:d} $$").returncode == -number
    with started("sh", "-c", "trap 'exit 5' TERM; echo $$; while :; do sleep 0.05; done") as (running, _):
        running.terminate()
        assert running.wait() == 5


def test_it_starts_what_a_shell_would(tmp_path):
    (tmp_path / "script").write_text('echo "$@"')
    for command, status in (("/no/such/command", 127), ("", 127), (tmp_path, 126), (tmp_path / "script", 126)):
        done = cli("run", command)
        assert done.returncode == status and "cannot run" in done.stderr
    (tmp_path / "script").chmod(0o755)
    assert cli("run", "-j1", "--", "script", "--", "-j", "-h", PATH=f"{tmp_path}:/usr/bin").stdout == "-- -j -h\n"
    assert cli("--", "run", "-j", "1", tmp_path / "script", "--server").stdout == "--server\n"
    assert [cli("run", *words).returncode for words in ([], ["--"], ["-j0", "true"], ["--what", "true"])] == [2] * 4


def test_the_command_inherits_what_it_would_and_two_variables():
    def seen(*wrapper):
        report = "env | sort; grep -E 'Sig(Blk|Ign)' /proc/self/status; ulimit -n; ls /proc/self/fd"
        setting = 'trap "" TERM HUP; ulimit -Sn 300; exec "$@" 7</dev/null <&-'
        command = "sh", "-c", setting, "sh", "env", "-u", "LANG", "-u", "LC_ALL", "-u", "LC_CTYPE", *wrapper
        return output_of(*command, "sh", "-c", report)[1].splitlines()

    added = ("LD_PRELOAD=", "NVRTCPOOL_SERVER=")
    assert [line for line in seen(*RUN) if not line.startswith(added)] == seen()


@pytest.mark.parametrize("closing", ["2>&-", ">&- 2>&- <&-"])
def test_closed_streams_do_not_change_the_status(closing):
    for command, status in (("sh -c 'exit 3'", 3), ("/none", 127)):
        assert output_of("sh", "-c", f'"$@" {command} {closing}', "sh", *RUN) == (status, "", "")


def test_a_stream_that_the_command_closes_is_closed():
    with started("sh", "-c", "echo $$; exec sleep 600 >&-") as (running, pid):
        assert running.stdout.read() == "" and not is_gone(pid)
    wait_until(lambda: is_gone(pid))  # and it dies with `run`, even by SIGKILL


@pytest.mark.parametrize("own_group", [[], ["yes"]])
def test_each_signal_arrives_once_whoever_it_was_sent_to(own_group):
    def to_each_in_turn(_, number):
        for process in reversed([psutil.Process(running.pid), *psutil.Process(running.pid).children()]):
            process.send_signal(number)

    with started(sys.executable, "-c", LISTENER, *own_group, start_new_session=True) as (running, _):
        # Each has its own numbers, since a signal that follows its like at once is merged with it.
        ways = {os.killpg: "TERM INT WINCH TSTP", os.kill: "ALRM HUP QUIT TTIN RTMIN"}
        for send, names in (ways | ({} if own_group else {to_each_in_turn: "USR1 USR2"})).items():
            for number in (signal.Signals[f"SIG{name}"] for name in names.split()):
                send(running.pid, number)
                assert running.stdout.readline() == f"{number:d}\n"
        running.send_signal(signal.SIGRTMAX)
        assert (running.stdout.read(), running.wait()) == ("", 0)


def test_a_search_for_its_name_finds_only_one_process():
    with started("sh", "-c", "echo $$; exec sleep 600") as (running, _):
        children = psutil.Process(running.pid).children()
        wait_until(lambda: sorted(each.name() for each in children) == ["signal witness", "sleep"])
        wait_until(lambda: not any("nvrtcpool" in " ".join(each.cmdline()) for each in children))


def test_a_hang_up_reaches_the_command_when_it_leads_the_session():
    ours, theirs = pty.openpty()
    leading = "import os, sys; os.setsid(); os.open(os.ttyname(2), os.O_RDWR); os.execv(sys.argv[1], sys.argv[1:])"
    command = sys.executable, "-c", leading, *RUN, "sh", "-c", "echo $$; exec sleep 600"
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs) as running:
        running.stdout.readline()
        os.close(theirs)
        os.close(ours)
    assert running.returncode == -signal.SIGHUP


def test_it_stops_and_goes_on_with_its_command():
    with started("sh", "-c", "echo $$; exec sleep 600", preexec_fn=os.setpgrp) as (running, pid):
        command, to_group, to_run = psutil.Process(pid), partial(os.killpg, running.pid), running.send_signal

        def stop(send, number):
            send(number)
            assert os.WSTOPSIG(os.waitpid(running.pid, os.WUNTRACED)[1]) == number
            assert command.status() == psutil.STATUS_STOPPED

        # The last is as a debugger's user may do it, who never thinks of `run`.
        for send, number in (
            (to_group, signal.SIGTSTP),
            (to_run, signal.SIGTSTP),
            (command.send_signal, signal.SIGSTOP),
        ):
            stop(send, number)
            send(signal.SIGCONT)
            assert os.WIFCONTINUED(os.waitpid(running.pid, os.WCONTINUED)[1])
            wait_until(lambda: command.status() == psutil.STATUS_SLEEPING)
            wait_until(lambda: "ShdPnd:\t" + "0" * 16 in Path(f"/proc/{running.pid}/status").read_text())
        stop(command.send_signal, signal.SIGSTOP)
        command.kill()
        assert running.wait() == -signal.SIGKILL


def test_it_outlives_its_witness():
    with started("sh", "-c", "echo $$; exec sleep 600") as (running, pid):
        (witness,) = (child for child in psutil.Process(running.pid).children() if child.pid != pid)
        witness.kill()
        wait_until(lambda: not witness.is_running())
        running.terminate()
        assert running.wait() == -signal.SIGTERM
