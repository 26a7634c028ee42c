"""`run --record`, and packs under `run` and `serve`."""

import os
import shutil
import signal
import subprocess
import zipfile
from pathlib import Path

import pytest

from command import invoke
from packing import contents_of, jobs_in, write_files
from running import RUN, calling_nvrtc, output_of
from support import CRASH, HANG, PATIENCE, environment, lines_in, tiny, wait_until

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")

DIGESTS = """
    import hashlib
    def show(source, *flags):
        status = compile(program := create(source), *flags)
        made = b"".join(get(program, each) for each in ("CUBIN", "PTX", "ProgramLog"))
        os.write(1, f"{status} {hashlib.md5(made).hexdigest()}\\n".encode())
"""


def program(script):
    return calling_nvrtc(DIGESTS + "".join(f"    {line.strip()}\n" for line in script.strip().splitlines()))


@pytest.mark.release
def test_a_program_is_recorded_rebuilt_for_another_gpu_and_then_compiles_nothing():
    inc = write_files("inc", {"v.h": "#define VALUE 1\n__device__ void f(int n) { assert(n); }"})
    command = program(f"""
        number = os.environ["GPU"]
        show(tiny(0), f"--gpu-architecture=sm_{{number}}", "-std=c++17")
        show(tiny(0), "-arch", f"compute_{{number}}")
        show("#include <v.h>\\n__global__ void k() {{ f(VALUE); }}", "-I{inc}", f"-arch=sm_{{number}}")
        show("#include <absent.h>", f"-arch=sm_{{number}}", "-I{inc}")
        show(tiny(1), "-w")
    """)
    alone = {number: output_of(*command, GPU=number)[1] for number in (80, 90)}
    assert output_of(*RUN, "--record", "app.pack", *command, GPU=90) == (0, alone[90], "")
    inc.rename("away")
    done = invoke("pack", "app.pack", "--arch", "sm_80,sm_90", "-o", "all.pack")
    assert (done.returncode, done.stdout) == (0, "all.pack: 9 jobs\n"), done.stderr
    Path("away").rename(inc)
    for pack, number in (("app.pack", 90), ("all.pack", 90), ("all.pack", 80)):
        status, output, errors = output_of(*RUN, "-v", "--no-cache", "--pack", pack, *command, GPU=number)
        assert (status, output) == (0, alone[number]) and "0 compiled, 5 from the cache" in errors


def test_a_recording_adds_the_headers_that_an_include_names_and_a_rebuild_keeps_what_it_reads():
    header = '#if __CUDA_ARCH__ < 900\n#include "old.h"\n#endif\n// #include "secret.h"\n#define KEYS "secret.h"\n'
    inc = write_files("inc", {"v.h": header, "old.h": "// for old GPUs", "secret.h": "// a secret"})
    assert (
        output_of(*RUN, "--record", "app.pack", *program(f'show("#include <v.h>", "-arch=sm_90", "-I{inc}")'))[0] == 0
    )
    assert b"for old GPUs" in contents_of("app.pack") and b"a secret" not in contents_of("app.pack")
    shutil.rmtree(inc)
    for arch in ("80", "90"):
        assert invoke("pack", "app.pack", "--arch", arch, "-o", "new.pack").returncode == 0
        assert (b"for old GPUs" in contents_of("new.pack")) == (arch == "80")
    assert invoke("pack", "new.pack", "app.pack", "--arch", "80", "-o", "both.pack").stdout == "both.pack: 1 job\n"


@pytest.mark.parametrize("first_to_end", [0, 1])
def test_recorders_that_run_at_once_merge_their_jobs_and_replace_an_earlier_pack(pool, first_to_end):
    pool.pack([tiny(9)], "app.pack")
    ranks = []
    for rank in range(2):
        command = [*RUN, "--record", "app.pack", *program(f"show(tiny({rank})); show(tiny(2)); input()")]
        ranks.append(subprocess.Popen(command, env=environment(), stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        wait_until(lambda rank=rank: f"k{rank}" in {job["kernel"] for job in jobs_in("app.pack")})
    for process in (ranks.pop(first_to_end), *ranks):
        process.communicate(b"\n", PATIENCE)
        assert process.returncode == 0
    assert sorted(job["kernel"] for job in jobs_in("app.pack")) == ["k0", "k1", "k2"]


def test_many_recorders_on_a_new_file_lose_nothing():
    script = """
        show(tiny(int(os.environ["RANK"])))
        open(os.environ["RANK"], "w")
        while len(glob.glob("?")) < 4: threading.Event().wait(0.01)
    """
    command = [*RUN, "--record", "app.pack", *program(script)]
    ranks = [subprocess.Popen(command, env=environment(RANK=rank), stdout=subprocess.DEVNULL) for rank in range(4)]
    assert [process.wait(PATIENCE) for process in ranks] == [0] * 4
    assert "0 compiled, 1 from" in output_of(*RUN, "-v", "--no-cache", "--pack", "app.pack", *command[6:], RANK=3)[2]
    assert sorted(job["kernel"] for job in jobs_in("app.pack")) == ["k0", "k1", "k2", "k3"]


def test_each_distinct_job_is_there_once_from_all_processes_and_hits_too():
    command = program("""
        child = os.fork()
        for n in (0, 1, 1, 2 + bool(child)): show(tiny(n))
        os.wait() if child else os._exit(0)
    """)
    for more in (["--no-cache"], [], [], ["--no-cache", "--pack", "earlier.pack"]):
        status, _, errors = output_of(*RUN, "-v", "--record", "app.pack", *more, *command)
        assert status == 0 and "4 jobs recorded" in errors and len(jobs_in("app.pack")) == 4
        shutil.copy("app.pack", "earlier.pack")
    assert "0 compiled" in errors and all(job["seconds"] > 0 for job in jobs_in("app.pack"))


def test_a_header_that_the_program_deletes_at_once_is_recorded():
    command = program("""
        open(header := tempfile.mkdtemp(dir=os.getcwd()) + "/v.h", "w").write(tiny(0))
        show("#include <v.h>", "-arch=sm_90", "-I" + os.path.dirname(header))
        shutil.rmtree(os.path.dirname(header))
    """)
    assert output_of(*RUN, "--record", "app.pack", *command)[0] == 0
    assert invoke("pack", "app.pack", "-o", "new.pack").returncode == 0
    assert "0 compiled, 1 from" in output_of(*RUN, "-v", "--no-cache", "--pack", "new.pack", *command)[2]


def test_writing_the_pack_disturbs_no_job_that_probes_its_folder():
    command = program("for n in range(40): show('#if __has_include(\"absent.h\")\\n#endif\\n' + tiny(n))")
    assert output_of(*RUN, "--record", "app.pack", *command)[2] == "" and len(jobs_in("app.pack")) == 40


def test_an_error_is_recorded_but_no_crash_and_what_cannot_be_kept_is_counted(needs):
    needs(12, 4)
    command = program(f"for each in (tiny(0), 'nonsense', {CRASH!r}, '__device__ char t[] = __TIME__;'): show(each)")
    status, _, errors = output_of(*RUN, "--record", "app.pack", *command)
    assert status == 0 and sorted(job["fails"] for job in jobs_in("app.pack")) == [False, True]
    assert errors.startswith("nvrtcpool: 1 compile could not be recorded: its result depends on the clock")


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("os.abort()", -signal.SIGABRT),
        ("os.kill(os.getppid(), 15); signal.pause()", -signal.SIGTERM),
        ("sys.exit(3)", 3),
    ],
)
def test_a_program_that_ends_badly_leaves_a_whole_pack(ending, status):
    command = program(
        f"import resource, signal\nresource.setrlimit(resource.RLIMIT_CORE, (0, 0))\nshow(tiny(0))\n{ending}"
    )
    assert output_of(*RUN, "--record", "app.pack", *command)[0] == status
    assert "1 job" in invoke("pack", "app.pack", "--list").stdout


def test_a_run_that_is_killed_leaves_what_it_had_recorded():
    command = program("show(tiny(0)); show(tiny(1)); sys.stdin.read()")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*RUN, "--record", "app.pack", *command], env=environment(), **pipes) as run:
        wait_until(lambda: zipfile.is_zipfile("app.pack") and len(jobs_in("app.pack")) == 2)
        run.kill()
    assert "2 jobs" in invoke("pack", "app.pack", "--list").stdout


@pytest.mark.parametrize("include", ["", "#include <v.h>"])
def test_the_pack_is_written_while_other_jobs_compile(include):
    inc = write_files("inc", {"v.h": ""})
    command = program(f"""
        hanging = create({include + chr(10) + HANG!r})
        os.chdir("inc")
        threading.Thread(target=compile, args=[hanging, "-arch=sm_90", "-I{inc}"], daemon=True).start()
        for n in range(3): show(tiny(n))
        sys.stdin.read()
    """)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*RUN, "-j2", "--record", "app.pack", *command], env=environment(), **pipes) as run:
        wait_until(lambda: zipfile.is_zipfile("app.pack") and len(jobs_in("app.pack")) == 3)
        run.kill()


def test_a_file_that_is_no_pack_is_not_overwritten():
    Path("train.py").write_text("pass")
    status, _, errors = output_of(*RUN, "--record", "train.py", *program("show(tiny(0))"))
    assert status == 2 and "is no pack" in errors and Path("train.py").read_text() == "pass"


def test_a_command_that_cannot_start_leaves_no_pack():
    assert output_of(*RUN, "--record", "python", "train.py")[0] == 127 and os.listdir() == []


def test_the_log_says_that_only_recorded_jobs_serve_a_program(pool, log):
    pool.pack([tiny(0)], "k.pack")
    output_of(*RUN, "--pack", "k.pack", *program("show(tiny(0))"))
    assert "only recorded jobs serve a program under `run`" in lines_in(log)[-1]["miss"]


def test_a_run_that_records_nothing_says_so_and_keeps_the_earlier_pack(pool):
    assert "no job was recorded" in output_of(*RUN, "--record", "app.pack", "true")[2] and jobs_in("app.pack") == []
    pool.pack([""], "app.pack")
    assert "no job was recorded" in output_of(*RUN, "--record", "app.pack", "true")[2] and jobs_in("app.pack")


def test_a_pack_that_cannot_be_written_at_the_end_is_a_failure():
    os.mkdir("out")
    status, _, errors = output_of(*RUN, "--record", "out/app.pack", *program("shutil.rmtree('out'); show(tiny(0))"))
    assert status == 2 and "cannot write the pack" in errors


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--record absent/app.pack", "cannot write the pack"),
        ("--pack app.pack --record ./app.pack", "would lose the jobs"),
        ("--record app.pack --nvrtc absent.so", "which is not a file"),
        ("--pack absent.pack", "cannot read"),
        ("--server s --record app.pack", "leave out --server"),
        ("--server s --pack app.pack", "give them to `nvrtcpool serve`"),
    ],
)
def test_bad_usage_does_not_start_the_command(words, message):
    status, _, errors = output_of(*RUN, *words.split(), "touch", "started")
    assert status == 2 and message in errors and os.listdir() == []
