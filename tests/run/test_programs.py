"""Every program under `run` loads the stand-in for libnvrtc. None may be the worse for it."""

import importlib.util
import os
import re
import shutil
from pathlib import Path

import pytest

from direct import locate
from marks import choose
from nvrtcpool._run import shim
from running import RUN, build, calling_nvrtc, output_of, with_nvrtc
from support import CRASH, cli

COMMANDS_COMPILERS = ["cc -fsanitize=address --coverage", "musl-gcc", "cc -fsanitize=thread", "c++", 'cc "']
SURVIVES_A_CRASH = f"print(compile(create({CRASH!r})))"


def test_a_library_with_large_thread_local_data_as_jemalloc_and_rustc_have(tmp_path):
    source = '__thread char t[3 << 20] __attribute__((tls_model("initial-exec"))); int f(void) { return t[0] + 5; }'
    library = build(tmp_path / "libtls.so", source, "-shared", "-fPIC")
    program = build(tmp_path / "main", "int f(void); int main(void) { return f(); }", library)
    assert output_of(*RUN, program) == (5, "", "")
    assert output_of(*RUN, "sh", "-c", "echo $LD_PRELOAD", LD_PRELOAD=library)[1] == f"{library}:{shim.install()}\n"


@pytest.mark.parametrize("flags", ["address", "address -static-libasan", "thread", "leak"])
def test_sanitizers_start_and_find_no_fault_in_us(tmp_path, flags, needs):
    needs(12, 4)
    flags = f"-fsanitize={flags}".split()
    program = build(tmp_path / "busy", "busy_threads.c", *flags, *with_nvrtc())
    if output_of("timeout", "10", program, "0", "0", LSAN_OPTIONS="detect_leaks=0", TSAN_OPTIONS="exitcode=0")[0]:
        pytest.skip("NVRTC does not run under this sanitizer here")
    (tmp_path / "theirs").write_text("leak:libnvrtc.so\n")
    known = f"suppressions={tmp_path}/theirs:print_suppressions=0:malloc_context_size=2"
    status, output, errors = output_of(*RUN, program, "2000", "0", CRASH, LSAN_OPTIONS=known)
    assert (status, errors) == (0, "") and output.endswith("status 6\n")


def test_a_program_that_is_linked_with_musl_starts(tmp_path):
    assert output_of(*RUN, build(tmp_path / "main", "int main(void) { return 5; }", compiler="musl-gcc")) == (5, "", "")


def test_it_exports_one_symbol_and_asks_for_no_glibc_after_2_17():
    library = shim.install()
    assert max(map(int, re.findall(rb"GLIBC_2\.(\d+)", library.read_bytes()))) <= 17
    assert output_of("nm", "-D", "--defined-only", "--just-symbols", library)[1] == "__gmon_start__\n"


@pytest.mark.parametrize("binding", ["-Wl,-z,lazy", "-Wl,-z,now -no-pie"])
def test_a_child_that_is_forked_among_compiling_threads_can_compile(tmp_path, binding, needs):
    needs(12, 4)
    program = build(tmp_path / "busy", "busy_threads.c", *binding.split(), *with_nvrtc())
    status, output, errors = output_of(*RUN, program, "50000", "400", CRASH)
    assert (status, errors) == (0, "") and output.endswith(" 0 children failed\nstatus 6\n")


@pytest.mark.parametrize("mode", ["os.RTLD_NOW", "os.RTLD_LAZY | os.RTLD_DEEPBIND"])
def test_a_plugin_is_served_from_its_constructor_each_time_it_is_loaded(tmp_path, mode, needs):
    needs(12, 4)
    source = """
        int nvrtcCreateProgram(), nvrtcCompileProgram(), status;
        char *getenv();
        static int (*volatile compile)() = nvrtcCompileProgram;
        __attribute__((constructor)) static void start(void) {
          void *program, *flag = "-arch=sm_90";
          nvrtcCreateProgram(&program, getenv("SOURCE"), "k.cu", 0, 0L, 0L);
          status = compile(program, 1, &flag) + nvrtcCompileProgram(program, 1, &flag);
        }
    """
    plugin = build(tmp_path / "libnvrtc_plugin.so", source, "-std=c17", "-w", "-shared", "-fPIC", *with_nvrtc())
    script = f"""if True:
        import ctypes, _ctypes, os
        for _ in range(2):
            handle = _ctypes.dlopen({str(plugin)!r}, {mode})
            print(ctypes.c_int.in_dll(ctypes.CDLL(None, handle=handle), "status").value)
            _ctypes.dlclose(handle)
    """
    assert output_of(*RUN, RUN[0], "-c", script, SOURCE=CRASH) == (0, "12\n12\n", "")


def test_clearing_the_cache_takes_nothing_from_later_children(cache_dir, needs):
    needs(12, 4)
    script = f'{" ".join(RUN[:3])} cache clear >/dev/null; rm -rf {cache_dir}; "$@"'
    assert output_of(*RUN, "sh", "-c", script, "sh", *calling_nvrtc(SURVIVES_A_CRASH)) == (0, "6\n", "")


def test_a_child_that_outlives_it_still_starts_programs_in_silence():
    script = "(while [ -e $(dirname $NVRTCPOOL_SERVER) ]; do sleep 0.02; done; /bin/echo later) &"
    assert output_of(*RUN, "sh", "-c", script) == (0, "later\n", "")


@pytest.mark.parametrize("name", ["gone", "計算" * 20])
def test_any_folder_for_temporary_files_will_do(tmp_path, name, needs):
    needs(12, 4)
    (tmp_path / ("計算" * 20)).mkdir()
    assert output_of(*RUN, *calling_nvrtc(SURVIVES_A_CRASH), TMPDIR=tmp_path / name) == (0, "6\n", "")


@pytest.mark.parametrize("name", ["with space", "with:colon", "open to all", "file"])
def test_a_folder_that_cannot_hold_it_is_passed_over(tmp_path, name):
    home = tmp_path / name.replace("open to all", "open")
    (home / "nvrtcpool").mkdir(parents=True) if name != "file" else home.touch()
    if name == "open to all":
        (home / "nvrtcpool").chmod(0o777)
    shim.install()  # into this test's cache
    status, output, errors = output_of(*RUN, "sh", "-c", "echo $LD_PRELOAD", XDG_STATE_HOME=home)
    assert (status, errors) == (0, "") and Path(output).parent.name == f"nvrtcpool-run-{os.geteuid()}"


@pytest.mark.parametrize("compiler", choose(COMMANDS_COMPILERS, test=COMMANDS_COMPILERS[:2]))
def test_a_compiler_that_is_meant_for_the_command_does_not_spoil_it(tmp_path, compiler, needs):
    needs(12, 4)
    assert output_of(*RUN, *calling_nvrtc(SURVIVES_A_CRASH), CC=compiler, XDG_STATE_HOME=tmp_path) == (0, "6\n", "")
    assert not any(re.search(rb"__asan|__tsan|\.gcda", each.read_bytes()) for each in tmp_path.glob("nvrtcpool/*"))


def test_a_copy_that_was_cut_short_is_replaced(tmp_path, cache_dir):
    whole = shim.install().resolve()
    (tmp_path / "nvrtcpool").mkdir()
    for folder in (tmp_path / "nvrtcpool", cache_dir / "programs-v1"):
        (folder / whole.name).write_bytes(whole.read_bytes()[:5000])
    assert output_of(*RUN, "/bin/echo", "started", XDG_STATE_HOME=tmp_path) == (0, "started\n", "")


def test_nvrtc_is_found_under_any_name_and_without_the_environment(tmp_path, needs):
    needs(12, 4)
    (tmp_path / "compiler.so").symlink_to(locate()[0])
    python, _, script, library = calling_nvrtc(SURVIVES_A_CRASH, tmp_path / "compiler.so")
    assert output_of(*RUN, python, "-c", f"import os; os.environ.clear(){script}", library) == (0, "6\n", "")


def test_a_cache_that_travels_spares_the_compiler(tmp_path, cache_dir):
    if importlib.util.find_spec("ziglang"):
        pytest.skip("the extra is installed")
    bare = {"PATH": tmp_path, "CC": "", "XDG_STATE_HOME": tmp_path}
    done = cli("run", "/bin/echo", "started", **bare)
    assert (done.returncode, done.stdout) == (2, "") and "nvrtcpool[run]" in done.stderr
    assert "cannot build the stand-in" in cli("run", "/bin/true", **bare | {"CC": "/none"}).stderr
    assert cli("run", "/bin/true").returncode == 0
    moved = shutil.copytree(cache_dir, tmp_path / "moved")
    assert cli("run", "/bin/echo", "started", **bare, NVRTCPOOL_CACHE_DIR=moved).stdout == "started\n"
