"""`run` where builds and containers put it: under fakeroot, and as the first process."""

import os
import shutil
import subprocess

import pytest

from running import RUN, calling_nvrtc, output_of
from support import CRASH, tiny

COMPILES = f"assert compile(create({tiny(0)!r})) == 0"


def namespaces(*flags):
    command = "unshare", *flags
    if not shutil.which("unshare") or subprocess.run([*command, "true"], capture_output=True).returncode:
        pytest.skip("needs unshare and user namespaces")
    return command


@pytest.mark.parametrize("words", [("fakeroot", *RUN, "-v"), (*RUN, "-v", "fakeroot")], ids=["outside", "inside"])
def test_it_serves_under_fakeroot(words, needs):
    needs(12, 4)
    if not shutil.which("fakeroot"):
        pytest.skip("needs fakeroot")
    not_as_root = () if os.geteuid() else namespaces("--map-user=4321", "--map-group=4321")
    status, _, errors = output_of(*not_as_root, *words, *calling_nvrtc(f"assert os.geteuid() == 0; {COMPILES}"))
    assert status == 0 and errors.startswith("nvrtcpool: 1 compiled"), errors


def test_as_the_first_process_it_reaps_orphans_and_leaves_each_workers_status_to_the_pool(needs):
    needs(12, 4)
    script = f"""
        import signal, subprocess
        from support import COSTLY, wait_until
        def orphan(command):
            return int(subprocess.check_output(f"{{command}} >/dev/null & echo $!", shell=True))

        assert os.getppid() == 1
        os.kill(orphan("sleep 600"), signal.SIGSTOP)  # which is not the command stopping
        for start in "", "", COSTLY, COSTLY, COSTLY:
            orphans = [orphan("sleep 0.0" + digit) for digit in "1234"]
            compile(create(start + {tiny(0)!r} + f"// {{orphans}}"))
            assert compile(program := create(start + {CRASH!r})) and b"by SIGSEGV" in get(program, "ProgramLog")
            wait_until(lambda: not any(os.path.exists(f"/proc/{{pid}}") for pid in orphans))
        sys.exit(3)
    """
    first = namespaces("--map-root-user", "--pid", "--fork", "--mount-proc")
    assert output_of(*first, *RUN, *calling_nvrtc(script)) == (3, "", "")
