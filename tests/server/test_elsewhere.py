"""A server compiles as its client's own process would, or not at all."""

import shutil
import stat
import subprocess

import pytest

import nvrtcpool
from packing import write_files
from running import RUN, calling_nvrtc, output_of
from support import ARCH, host_command, tiny

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")

USES_V = '#include <v.h>\nextern "C" __global__ void k(int *p) { *p = V; }'


@pytest.fixture
def in_a_container(tmp_path, monkeypatch):
    """The start of a command for which inc/v.h says 222, where for us it says 111."""
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("needs user namespaces")
    monkeypatch.chdir(write_files(tmp_path, {"inc/v.h": "#define V 111", "other/v.h": "#define V 222"}))
    return "unshare", "-rm", "sh", "-c", 'mount --bind other inc && exec "$@"', "sh"


def test_a_program_with_other_mounts_compiles_for_itself(in_a_container):
    command = calling_nvrtc(f"""
        compile(program := create({USES_V!r}), "-arch=sm_90", "-Iinc")
        print(b" 222;" in get(program, "PTX"))
    """)
    status, output, errors = output_of(*RUN, *in_a_container, *command)
    assert (status, output) == (0, "True\n") and "because this process has other mounts than the server" in errors


def test_a_connected_pool_with_other_mounts_is_refused_only_its_own_headers(in_a_container, shared_server):
    script = f"""
        with nvrtcpool.connect({str(shared_server(1).path)!r}, arch=ARCH) as pool:
            print(*pool.compile("#include <cuda_fp16.h>\\n" + tiny(0)).kernels)
            print(repr(pool.submit({USES_V!r}, include_dirs=["inc"]).exception()))
    """
    kernel, error = output_of(*in_a_container, *host_command(script))[1].splitlines()
    assert kernel == "k0" and error.startswith("ConfigError('this process has other mounts")


def test_a_file_that_a_flag_writes_gets_the_programs_umask(tmp_path):
    command = calling_nvrtc(f"""
        os.umask(0o077)
        compile(create(tiny(0)), "-Xcudafe", "--diag_suppress=177")
        compile(create(tiny(0)), "--time={tmp_path}/times.csv")
    """)
    status, _, errors = output_of("sh", "-c", 'umask 022; exec "$@"', "sh", *RUN, "-v", *command)
    assert status == 0 and "times.csv may write files" in errors and "1 compiled" in errors
    assert stat.S_IMODE((tmp_path / "times.csv").stat().st_mode) == 0o600


def test_a_program_gets_the_bytes_and_the_hour_of_its_own_environment(tmp_path, monkeypatch):
    (tmp_path / "link").symlink_to(".")
    monkeypatch.chdir(tmp_path)
    command = calling_nvrtc("""
        import hashlib, re, time
        for flags in (["-arch=sm_90"], ["-arch=sm_90", "-lineinfo"]):
            compile(program := create(tiny(0)), *flags)
            print(hashlib.md5(get(program, "PTX") + get(program, "CUBIN")).hexdigest())
        os.environ["TZ"], hours = "XXX-7", [time.gmtime().tm_hour]
        compile(program := create("#define S(x) #x\\n#define T(x) S(x)\\nstatic_assert(false, T(__TIME__));"))
        hour = int(re.search(rb"(\\d\\d):\\d\\d:", get(program, "ProgramLog"))[1])
        print((hour - 7) % 24 in (*hours, time.gmtime().tm_hour))
    """)
    theirs = ["NV_NVVM_VERSION=nvvm-latest", "FINALIZER_USE_LEGACY_ELF_BUILDER=1", f"PWD={tmp_path}/link"]
    for variables in (theirs, []):
        alone = output_of("env", *variables, *command)
        assert output_of(*RUN, "env", *variables, *command) == alone and alone[1].endswith("True\n")
    assert (
        output_of("env", *theirs, *RUN, "env", "-u", "NV_NVVM_VERSION", "-u", theirs[1][:-2], "-u", "PWD", *command)
        == alone
    )


def test_a_connected_pool_gets_the_bytes_of_its_own_environment(shared_server, plain, monkeypatch, needs):
    needs(12, 9)
    with nvrtcpool.connect(shared_server(1).path, arch=ARCH) as pool:
        usual = pool.compile(tiny(0))
        monkeypatch.setenv("NV_NVVM_VERSION", "nvvm-latest")
        assert pool.compile(tiny(0)) == plain.compile(tiny(0)) != usual
