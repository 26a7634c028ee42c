"""`nvrtcpool run`, on programs that have never heard of us."""

import importlib.util
import os
import pty
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import nvrtcpool
from direct import locate
from support import COSTLY, CRASH, HANG, HERE, PATIENCE, cli, environment, tiny

RUN = [sys.executable, "-m", "nvrtcpool", "run"]


@pytest.fixture(autouse=True)
def cache_dir(shared_cache, monkeypatch):
    """One for all these tests, which spares each the building of the stand-in."""
    monkeypatch.setenv("NVRTCPOOL_CACHE_DIR", str(shared_cache))


@pytest.fixture(scope="session")
def shared_cache(tmp_path_factory, compile_c):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="session")
def program(tmp_path_factory):
    """It binds its symbols eagerly and without a PLT, as Rust's programs do."""
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    library, path = Path(locate()[0]), tmp_path_factory.mktemp("program") / "user"
    flags = "-std=c++17", "-pthread", "-fno-plt", f"-Wl,-z,now,--disable-new-dtags,-rpath,{library.parent}"
    source = HERE / "cases/nvrtc_user.cpp"
    subprocess.run(["c++", *flags, f"-I{library.parent.parent}/include", source, library, "-o", path], check=True)
    return path


def output_of(*command, **variables):
    variables = environment(CUDA_CACHE_DISABLE=1, **variables)
    done = subprocess.run(command, env=variables, capture_output=True, timeout=2 * PATIENCE)
    return done.returncode, done.stdout.decode("latin-1"), done.stderr.decode()


@pytest.mark.release
def test_a_program_sees_what_it_sees_directly_with_the_library_that_it_loads(program, serve, stand_in, tmp_path):
    server = serve(NVRTC_PATH=stand_in, NVRTCPOOL_CACHE_DIR=tmp_path)
    expected = output_of(program)
    assert expected[0] == 0 and "_Z1kILi2EEvPi" in expected[1] and 'open source file "cuda_fp16.h"' in expected[1]
    for _ in range(2):
        assert output_of(*RUN, "--server", server.path, program) == expected
    with nvrtcpool.connect(server.path) as pool:
        counts = pool._settler().engine.backend.stats()  # the server's, where `stats` has the pool's own
        assert counts.compiled + counts.cache_hits == 2 * 17 and counts.cache_hits >= 12


def test_a_crash_and_a_hang_are_failed_compiles(program, needs):
    needs(12, 4)
    status, output, errors = output_of(*RUN, "--timeout", "1", "--", program, CRASH, HANG, tiny(0))
    assert (status, errors) == (7, "") and output.count("compiled: 6") == 2 and output.count("compiled: 0") == 1
    assert "k.cu: error: NVRTC was killed by SIGSEGV" in output and "timeout of 1 s" in output


def test_a_programs_callback_can_cancel(needs):
    needs(12, 8)
    script = f"""if True:
        import ctypes, time
        nvrtc, program, began = ctypes.CDLL({locate()[0]!r}), ctypes.c_void_p(), time.time()
        Callback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
        callback = Callback(lambda *_: time.time() > began + 0.5)
        nvrtc.nvrtcCreateProgram(ctypes.byref(program), {HANG.encode()!r}, None, 0, None, None)
        nvrtc.nvrtcSetFlowCallback(program, callback, None)
        nvrtc.nvrtcGetErrorString.restype = ctypes.c_char_p
        print(nvrtc.nvrtcGetErrorString(nvrtc.nvrtcCompileProgram(program, 0, None)).decode())
    """
    assert output_of(*RUN, sys.executable, "-c", script) == (0, "NVRTC_ERROR_CANCELLED\n", "")


def test_threads_that_compile_one_source_in_two_folders_each_get_their_own_header(tmp_path):
    for name, value in (("v1", 1111), ("v2", 2222)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.h").write_text(f"{COSTLY}__device__ int value = {value};")
    script = f"""if True:
        from concurrent.futures import ThreadPoolExecutor
        from direct import Direct
        nvrtc = Direct(*{locate()!r})
        compile = lambda name: nvrtc.compile("#include <a.h>", [f"-I{tmp_path}/{{name}}"]).ptx
        one, other = ThreadPoolExecutor().map(compile, ("v1", "v2"))
        print(b"1111" in one, b"2222" in other)
    """
    assert output_of(*RUN, sys.executable, "-c", script) == (0, "True True\n", "")


def test_cuda_core_in_a_child_process(needs):
    needs(12, 4)
    script = f"""if True:
        from cuda.core import Program, ProgramOptions
        compile = lambda source: Program(source, "c++", ProgramOptions(arch="sm_90")).compile("cubin").code
        print(compile({tiny(0)!r}).hex(), flush=True)
        try:
            compile({CRASH!r})
        except Exception as error:
            print("SIGSEGV" in str(error))
    """
    command = "sh", "-c", 'ulimit -c 0; "$@" 2>/dev/null', "sh", sys.executable, "-c", script
    assert output_of(*RUN, *command) == (0, output_of(*command)[1] + "True\n", "")


def test_without_its_server_it_warns_once_and_compiles_in_process(program, serve):
    server, sources = serve(), (tiny(0), tiny(1))
    status, output, errors = output_of(
        *RUN, "--server", server.path, "sh", "-c", f'rm {server.path}; exec "$@"', "sh", program, *sources
    )
    assert (status, output) == output_of(program, *sources)[:2]
    assert errors == "nvrtcpool: compiling in this process, because the server cannot be reached\n"


def test_a_program_that_uses_nvrtcpool_itself_keeps_its_own_workers(needs):
    needs(12, 4)
    script = f"""if True:
        import nvrtcpool
        with nvrtcpool.Pool(1, arch=90) as own, nvrtcpool.connect(arch=90) as shared:
            print(own.submit({CRASH!r}).exception().signal.name, own.compile("").arch, shared.stats().spawned)
    """
    assert output_of(*RUN, "--", *RUN, sys.executable, "-c", script) == (0, "SIGSEGV sm_90 0\n", "")


def test_streams_statuses_and_signals_pass_through():
    done = subprocess.run([*RUN, "sh", "-c", "cat; echo error >&2; exit 3"], input=b"input", capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (3, b"input", b"error\n")
    assert cli("run", "sh", "-c", "kill -USR1 $$").returncode == -signal.SIGUSR1
    assert cli("run", "/no/such/command").returncode == 127
    script = "trap 'exit 5' TERM; echo ready; while :; do sleep 0.05; done"
    with subprocess.Popen([*RUN, "sh", "-c", script], stdout=subprocess.PIPE) as running:
        running.stdout.readline()
        running.terminate()
    assert running.returncode == 5


def test_a_terminal_gets_one_last_line(program, needs):
    needs(12, 4)
    ours, theirs = pty.openpty()
    subprocess.run([*RUN, program, tiny(77), tiny(77), CRASH], stderr=theirs, stdout=subprocess.DEVNULL)
    shown = os.read(ours, 1000)
    os.close(ours)
    os.close(theirs)
    assert shown == b"nvrtcpool: 1 compiled, 1 from the cache, 1 crashed, 0 timed out\r\n"


def test_without_a_c_compiler_it_says_how_to_get_one(tmp_path):
    if importlib.util.find_spec("ziglang"):
        pytest.skip("the extra is installed")
    done = cli("run", "/bin/true", PATH=tmp_path, CC="", NVRTCPOOL_CACHE_DIR=tmp_path)
    assert done.returncode == 2 and "nvrtcpool[run]" in done.stderr


def test_standard_headers_and_fallbacks(program, needs):
    needs(12, 9)
    standard = "#include <stdint.h>\n__device__ uint32_t word;"
    status, output, _ = output_of(*RUN, "--std-headers", "--fallback", program, standard, CRASH)
    assert status == 7 and output.count("compiled: 0") == 1 and "No fallback helped: --Ofast-compile=min" in output
