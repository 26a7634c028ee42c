"""`run` on older glibcs, with zig, and with NVRTC 11. `make test-systems` fetches them."""

import re
import subprocess

import pytest

import nvrtcpool
from running import RUN, build, calling_nvrtc, output_of, with_nvrtc
from support import CRASH, ROOT, tiny


def fetched(pattern):
    if not (found := sorted((ROOT / ".toolkits").glob(pattern))):
        pytest.skip("`make test-systems` fetches what this needs")
    return found[0]


@pytest.fixture(params=["2.28", "2.31"])
def on_old_glibc(request, tmp_path):
    """Builds a program against that glibc, and gives the command that runs it there. The stand-in is this machine's."""
    folder = fetched(f"glibc-{request.param}/**/libc-{request.param}.so").parent
    others = (fetched(f"glibc-2.31/**/{name}").parent for name in ("libstdc++.so.6", "libgcc_s.so.1"))
    path = ":".join(map(str, (folder, *others)))

    def command(source, *flags):
        program = build(tmp_path / "main", source, folder / "libpthread.so.0", folder / "libc.so.6", *flags)
        return folder / f"ld-{request.param}.so", "--library-path", path, program

    return command


def test_threads_and_forks_compile_as_they_do_alone_and_survive_a_crash(on_old_glibc):
    command = on_old_glibc("busy_threads.c", *with_nvrtc())
    status, output, _ = output_of(*command, "1", "0")
    assert status == 0 and output_of(*RUN, *command, "1", "0") == (0, output, "")
    sizes = " ".join([str(10 * int(output.split()[0]))] * 4)
    assert output_of(*RUN, *command, "10000", "100", CRASH) == (0, f"{sizes} bytes, 0 children failed\nstatus 6\n", "")


def test_a_lazily_bound_call_returns_its_struct_and_becomes_direct(on_old_glibc, tmp_path):
    """An auditor of the dynamic linker would stay between caller and callee, be slow, and lose aarch64's x8."""
    declarations = "struct s { void *a[4]; }; struct s make(void);"
    callee = "struct s make(void) { return (struct s){{0, 0, 0, make}}; }"
    caller = """
        extern void *data_start[];  /* which follows the slots of the lazily bound calls */
        int main(void) {
          void *address = make().a[3];
          return data_start[-1] == address || data_start[-2] == address || data_start[-3] == address;
        }
    """
    library = build(tmp_path / "libmake.so", declarations + callee, "-shared", "-fPIC")
    assert output_of(*RUN, *on_old_glibc(declarations + caller, library, "-Wl,-z,lazy")) == (1, "", "")


def test_zig_builds_it_for_any_processor(tmp_path):
    variables = {
        "PYTHONPATH": f"{fetched('zig/ziglang').parent}:{ROOT}/benchmarks",
        "CC": "",
        "XDG_STATE_HOME": tmp_path,
    }
    variables |= dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), ROOT / "build/zig-cache")
    assert output_of(*RUN, *calling_nvrtc(f"print(compile(create({CRASH!r})))"), **variables) == (0, "6\n", "")
    library = min(tmp_path.glob("nvrtcpool/*.so"))
    code = subprocess.check_output(["objdump", "-d", library], text=True)
    assert b"clang" in library.read_bytes() and not re.search(r"%[yz]mm|\sv\w+ .*%xmm|\s(?:andn|shlx|tzcnt)\s", code)


def test_nvrtc_11_gives_its_lto_ir():
    library = str(fetched("11.8/nvidia/cuda_nvrtc/lib/libnvrtc.so.11*"))
    script = "print(compile(program := create(tiny(0)), '-arch=compute_80', '-dlto'), get(program, 'NVVM').hex())"
    status, output, _ = output_of(*calling_nvrtc(script, library))
    assert status == 0 and len(output) > 1000 and output_of(*RUN, *calling_nvrtc(script, library)) == (0, output, "")
    with nvrtcpool.Pool(1, arch="compute_80", nvrtc=library) as pool:
        assert pool.compile(tiny(0), name="k.cu", options=["-dlto"]).ltoir
