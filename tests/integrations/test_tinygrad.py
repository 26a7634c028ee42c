import importlib.util

import pytest

from direct import locate
from support import CRASH, run_host

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("tinygrad"), reason="needs tinygrad")

NO_GPU = {"DEV": "NULL:CUDA:sm_90", "CACHELEVEL": 0, "CCACHE": 0}

# Turns the kernel's own `__launch_bounds__(N)` into a trap for two block sizes, through nothing but the pool's options.
TRAP = """
template <int N> struct S { S<N - 1> a, b; }; template <> struct S<0> {};
template <int THREADS> __device__ void trap(int *o) {
  if constexpr (THREADS == 8) asm volatile("st.param.u32 [%0], 1;" :: "l"(o));
  if constexpr (THREADS == 16) { S<THREADS + 34> s; *o = sizeof s; }
}
#undef __launch_bounds__
#define __launch_bounds__(n) trapped(int *o) { trap<n>(o); } extern "C" __global__ void
"""


def test_the_machine_code_and_the_errors_are_tinygrads_own(needs):
    needs(12, 4)
    script = f"""
        from nvrtcpool.integrations import tinygrad as integration
        assert "tinygrad" not in sys.modules
        import dataclasses, workloads
        from tinygrad import Device
        from tinygrad.device import CompileError
        def compiled():
            renderer = Device.default.renderer
            kind, arguments = renderer.__reduce__()
            as_cuda = kind(*arguments[:-1], dataclasses.replace(renderer.target, device="CUDA"))
            return [each.compiler.compile(workloads.generated(2)) for each in (renderer, as_cuda)]
        before, pool = compiled(), new_pool()
        integration.install(pool)
        assert compiled() == before and b".entry" in before[1] and pool.stats().compiled == 1
        for source in ({CRASH!r}, "nonsense"):
            try:
                Device.default.compiler.compile(source)
                sys.exit("it compiled")
            except CompileError as error:
                print(error)
        integration.uninstall()
        assert compiled() == before and pool.stats().compiled == 2
    """
    assert "SIGSEGV" in run_host(script, NVRTC_PATH=locate()[0], CUDA_PATH=f"{locate()[1][0]}/..", **NO_GPU)


@pytest.mark.parametrize("processes", [0, 2])
@pytest.mark.parametrize("device", ["NULL:CUDA:sm_90", "CUDA"])
def test_a_beam_search_survives_a_crash_and_a_hang(request, needs, tmp_path, processes, device):
    needs(12, 4)
    if device == "CUDA":
        request.getfixturevalue("gpu")
    (tmp_path / "trap.h").write_text(TRAP)
    script = f"""
        import psutil
        from nvrtcpool.integrations.tinygrad import install
        from tinygrad import Context, Tensor
        os.dup2(1, 2)
        install(new_pool(2, options=nvrtcpool.Options(extra=["--pre-include={tmp_path}/trap.h"], log_level="error")))
        with Context(BEAM=1):
            (Tensor.empty(48) + 1).realize()
        for process in psutil.Process().children():
            assert len(process.children()) <= 3  # one worker, and on a slow machine a checkpoint and its spare
        print("finished")
    """
    output = run_host(script, **NO_GPU | {"DEV": device}, PARALLEL=processes, BEAM_TIMEOUT_SEC=5, DEBUG=2)
    assert all(words in output for words in ("killed by SIGSEGV", "BEAM COMPILE TIMEOUT", "finished")), output


@pytest.mark.parametrize("device", ["CUDA", "NV"])
def test_results_on_a_gpu(gpu, device):
    script = """
        import numpy as np
        from nvrtcpool.integrations.tinygrad import install
        from tinygrad import Device, Tensor
        try:
            Device.default
        except Exception as error:
            print("unusable:", repr(error))
            os._exit(0)
        install(pool := new_pool())
        a = np.random.rand(64, 64).astype(np.float32)
        assert np.allclose((Tensor(a) @ Tensor(a)).relu().numpy(), a @ a, rtol=1e-2) and pool.stats().compiled
    """
    if output := run_host(script, DEV=device, CACHELEVEL=0, CCACHE=0, PARALLEL=0):
        pytest.skip(f"tinygrad's {device} device is {output}")


def test_a_moved_seam_is_refused():
    script = """
        import pytest, tinygrad.device
        from nvrtcpool.integrations.tinygrad import install
        tinygrad.device.select_first_inited = lambda other: None
        pytest.raises(nvrtcpool.ConfigError, install).match("select_first_inited is gone or has changed")
        tinygrad.__version__ = "0.140.0"
        pytest.raises(nvrtcpool.ConfigError, install).match("tinygrad 0.14, .* version 0.140.0")
    """
    run_host(script, **NO_GPU)
