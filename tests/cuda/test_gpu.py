"""Each of these skips where there is no GPU. CUDA starts only in child processes, so that other tests can fork."""

import pytest

from support import run_host

pytestmark = pytest.mark.usefixtures("gpu")

PRELUDE = """
        import numpy as np
        from support import HERE, case
        from cuda.bindings import driver
        from cuda.core import Device, LaunchConfig, launch
        pool = nvrtcpool.Pool(cache=False)
        device = Device()
        device.set_current()
        def ask(function, *arguments):
            status, *values = function(*arguments)
            assert status == 0, status
            return values and values[0]
        def run(binary, name):
            stream, result, memory = device.create_stream(), np.zeros(32, np.int32), ask(driver.cuMemAlloc, 128)
            launch(stream, LaunchConfig(grid=1, block=32), binary.to_object_code().get_kernel(name), int(memory))
            stream.sync()
            ask(driver.cuMemcpyDtoH, result, memory, 128)
            return list(result)
"""


def test_a_cubin_runs_and_is_found_by_its_name_expression():
    run_host(f"""{PRELUDE}
        source = "template <int N> __global__ void k(int *o) {{ o[threadIdx.x] = N * threadIdx.x; }}"
        assert run(pool.compile(source, name_expressions=["k<3>"]), "k<3>") == list(range(0, 96, 3))
    """)


def test_a_linked_lto_kernel_runs():
    run_host(f"""{PRELUDE}
        CALLER = 'extern __device__ int twice(int); extern "C" __global__ void k(int *o) {{ *o = twice(21); }}'
        CALLEE = "__device__ int twice(int n) {{ return 2 * n; }}"
        linked = pool.link([pool.compile(source, options=nvrtcpool.Options(lto=True)) for source in (CALLER, CALLEE)])
        assert run(linked, "k")[0] == 42
    """)


def test_kernels_run_from_packs_that_other_nvrtcs_built(tmp_path):
    """The stored packs have LTO IR from 12.1 for sm_80, and a cubin from 13.5 for sm_90."""
    source = '#include "value.h"\nextern "C" __global__ void k(int *o) { *o = VALUE; }'
    (tmp_path / "value.h").write_text("#define VALUE 1\n")
    run_host(f"""{PRELUDE}
        CALLER = 'extern __device__ int twice(int); extern "C" __global__ void k(int *o) {{ *o = twice(*o); }}'
        CALLEE = "__device__ int twice(int x) {{ return 2 * x; }}"
        reader = nvrtcpool.Pool(packs=list(HERE.glob("formats/*.pack")), pack_match="compatible")
        callee = reader.compile(CALLEE, options=["-dlto"], arch=80)
        caller = reader.compile(CALLER.replace("(*o)", "(21)"), options=["-dlto"])
        assert callee.origin == "pack" and run(reader.link([caller, callee], arch="native"), "k")[0] == 42
        binary = reader.compile({source!r}, include_dirs=["{tmp_path}"])
        assert run(binary, "k")[0] == 1
        assert binary.origin == "pack" or binary.arch != "sm_90" or ask(driver.cuDriverGetVersion) < 13000
    """)


@pytest.mark.parametrize("archs", ["sm_80,{},compute_80", "compute_80"])
def test_a_fatbin_loads_and_runs(tmp_path, archs):
    """The driver takes the cubin if there is one for its GPU. Else it assembles the PTX, which must be no newer."""
    (tmp_path / "k.cu").write_text('extern "C" __global__ void k(int *o) { *o = __CUDA_ARCH__; }')
    run_host(f"""{PRELUDE}
        from support import cli
        from types import SimpleNamespace
        from cuda.core import ObjectCode
        os.chdir("{tmp_path}")
        native = nvrtcpool.Target.native().arch
        done = cli("compile", "k.cu", "--arch", "{archs}".format(native), "-maxrregcount=32", "-o", "k.fatbin")
        assert done.returncode == 0, done.stderr
        loaded = SimpleNamespace(to_object_code=lambda: ObjectCode.from_fatbin(open("k.fatbin", "rb").read()))
        assert run(loaded, "k")[0] == ({"{}" in archs} and int(native[3:]) * 10 or 800)
    """)


def test_a_cubin_from_gencode_for_a_later_gpu_runs_with_the_constants_that_were_read(tmp_path):
    source = '__constant__ int arch = __CUDA_ARCH__; extern "C" __global__ void k(int *o) { *o = arch; }'
    (tmp_path / "k.cu").write_text(source)
    run_host(f"""{PRELUDE}
        from support import cli
        os.chdir("{tmp_path}")
        native = nvrtcpool.Target.native().arch
        assert cli("compile", "k.cu", "-gencode", f"arch=compute_75,code={{native}}").returncode == 0
        binary = nvrtcpool.Binary(arch=native, cubin=open("k.cubin", "rb").read())
        assert run(binary, "k")[0] == int.from_bytes(binary.constants["arch"], "little") == 750
    """)


def test_native_starts_cuda_neither_in_the_host_nor_in_a_worker():
    run_host("""
        pool = nvrtcpool.Pool(cache=False)
        target = nvrtcpool.Target.native()
        assert pool.compile(tiny(0)).arch == target.arch and target.sm_count > 0
        for pid in (os.getpid(), pool.stats().workers[0].pid):
            assert "libcuda.so" not in open(f"/proc/{pid}/maps").read()
    """)


def test_resources_and_occupancy_are_the_drivers():
    run_host(f"""{PRELUDE}
        import workloads
        sys.path.append(str(HERE / "cuda"))
        from test_binary import RESOURCES
        target, attribute = nvrtcpool.Target.native(), driver.CUfunction_attribute
        assert target.shared_max_optin == device.properties.max_shared_memory_per_block_optin
        sources = workloads.corpus(os.environ.get("NVRTCPOOL_TEST_CORPUS"))
        jobs = [nvrtcpool.Job(RESOURCES, name_expressions=["bounded<100>"]), *sources]
        jobs += ["#define UNBOUNDED(n)\\n" + source.replace("__launch_bounds__", "UNBOUNDED") for source in sources]
        names = "NUM_REGS SHARED_SIZE_BYTES LOCAL_SIZE_BYTES CONST_SIZE_BYTES MAX_THREADS_PER_BLOCK".split()
        wanted = [getattr(attribute, "CU_FUNC_ATTRIBUTE_" + name) for name in names]
        opt_in = attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        for outcome in pool.map(jobs):
            module = ask(driver.cuModuleLoadData, outcome.binary.cubin)
            for k in outcome.binary.kernels.values():
                function = ask(driver.cuModuleGetFunction, module, k.symbol.encode())
                theirs = [ask(driver.cuFuncGetAttribute, each, function) for each in wanted]
                assert theirs == [k.registers, k.shared_bytes, k.stack_bytes, k.constant_bytes, k.max_threads], k
                ask(driver.cuFuncSetAttribute, function, opt_in, most := target.shared_max_optin - k.shared_bytes)
                for threads in (1, 32, 96, 128, 250, 512, 1024):
                    for dynamic in (0, 5000, 70_000, most):
                        blocks = ask(driver.cuOccupancyMaxActiveBlocksPerMultiprocessor, function, threads, dynamic)
                        assert blocks == target.occupancy(k, threads, dynamic).blocks_per_sm, (k, threads, dynamic)
    """)


@pytest.mark.parametrize("option", ["-rdc=true", "-dlto"])
def test_a_kernel_launches_a_kernel(option):
    run_host(f"""{PRELUDE}
        linked = pool.link([pool.compile(case("launches_a_kernel.cu"), options=["{option}"])])
        assert run(linked, "parent")[0] == 42
    """)
