import importlib.util

import pytest

from support import run_host

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("kernel_tuner"), reason="needs Kernel Tuner")

SOURCE = """
__constant__ float one[1];
template <class T> __global__ void scale(T *x) {
#if FACTOR == 3
  asm volatile("st.param.u32 [%0], 1;" :: "l"(x));
#elif FACTOR == 5 && __CUDA_ARCH__ >= 900
  __shared__ volatile T large[20000];
  large[threadIdx.x] = *x;
#elif FACTOR == 4
  nonsense;
#endif
  x[blockIdx.x * block_size_x + threadIdx.x] = 2 * one[0];
}
"""
PRELUDE = f"""
        from nvrtcpool.integrations import kernel_tuner as integration
        assert "kernel_tuner" not in sys.modules
        import kernel_tuner, logging, numpy as np, pytest
        from kernel_tuner.backends.nvcuda import CudaFunctions
        logging.getLogger("nvrtcpool").setLevel("ERROR")
        SOURCE = {SOURCE!r}
"""


def test_install_is_undone_and_a_moved_seam_is_refused():
    run_host(f"""{PRELUDE}
        original = CudaFunctions.compile
        integration.install()
        integration.install()
        assert CudaFunctions.compile is not original
        integration.uninstall()
        assert CudaFunctions.compile is original
        CudaFunctions.compile = lambda self, name, source: None
        pytest.raises(nvrtcpool.ConfigError, integration.install).match("compile is gone or has changed")
    """)


def test_a_batch_is_compiled_ahead_from_kernel_tuners_own_sources(needs):
    """All that comes before the driver, for which plain objects stand in."""
    needs(12, 4)
    run_host(f"""{PRELUDE}
        from types import SimpleNamespace as Bag
        from kernel_tuner import core
        from kernel_tuner.backends import nvcuda
        interface = object.__new__(core.DeviceInterface)
        interface.dev = Bag(cc="90", compiler_options=[], max_threads=1024)
        options = Bag(kernel_name="scale<float>", problem_size=4096, arguments=[], block_size_names=None)
        options.grid_div_x = options.grid_div_y = options.grid_div_z = None
        source = core.KernelSource("scale<float>", SOURCE, "NVCUDA")
        runner = Bag(dev=interface, kernel_source=source, kernel_options=options)
        tuner = integration._Tuner(pool := new_pool(2), nvcuda)
        def binary(size, factor):
            params = {{"block_size_x": size, "FACTOR": factor}}
            instance = interface.create_kernel_instance(runner.kernel_source, options, params, False)
            return tuner._binary(tuner._job(interface.dev, instance), "sm_90")

        batch = [(32, 1), (2048, 1), (32, 2), (32, 3), (64, 1), (128, 1)]
        tuner.compile_ahead(runner, batch, Bag(cache={{"32,2": None}}, tune_params={{"block_size_x": 0, "FACTOR": 0}}))
        assert binary(32, 1) is binary(32, 1)
        wait_until(lambda: pool.stats().compiled == 3)
        pytest.raises(nvrtcpool.CompilerCrash, binary, 32, 3)
        assert binary(128, 1).kernels["scale<float>"] and pool.stats().compiled == 3
        assert binary(32, 5).kernels["scale<float>"].shared_bytes == 80_000
        interface.dev.compiler_options = ["-arch=compute_80"]
        assert binary(256, 1).kernels["scale<float>"] and binary(256, 1).arch == "sm_90"
    """)


def test_ptx_that_is_assembled_for_a_newer_gpu_keeps_its_options():
    """Kernel Tuner compiles for compute_80 on sm_86."""
    run_host(f"""{PRELUDE}
        from types import SimpleNamespace as Bag
        from kernel_tuner.backends import nvcuda
        source = '''extern "C" __global__ void k(float *p) {{
          float a[48];
          for (int i = 0; i < 48; i++) a[i] = p[i * 33];
          __syncthreads();
          for (int i = 0; i < 48; i++) p[i * 35] = a[i] * a[47 - i];
        }}'''
        tuner = integration._Tuner(pool := new_pool(arch=None), nvcuda)
        def kernel(*options):
            job = tuner._job(Bag(cc="86", compiler_options=options), Bag(kernel_string=source, name="k", params={{}}))
            return tuner._binary(job, "sm_86").kernels["k"]
        assert kernel().registers > 24
        assert kernel("-Xptxas=-maxrregcount=24").registers == kernel("-maxrregcount=24").registers == 24
        assert kernel("-Xptxas=-O0").code_digest != kernel().code_digest == kernel("-lineinfo").code_digest
        assert all(kernel(flag).registers for flag in ("-G", "-rdc=true", "--fmad=false", "-use_fast_math"))
    """)


@pytest.mark.parametrize("strategy", ["brute_force", "genetic_algorithm"])
def test_tuning_on_a_gpu_survives_crashes_and_errors(gpu, strategy):
    run_host(f"""{PRELUDE}
        import random
        random.seed(0), np.random.seed(0)
        from kernel_tuner.observers.register import RegisterObserver
        integration.install(pool := nvrtcpool.Pool())
        x, space = np.zeros(4096, np.float32), {{"block_size_x": [32, 64, 128, 256, 512], "FACTOR": [1, 2, 3, 4, 5]}}
        results, _ = kernel_tuner.tune_kernel(
            "scale<float>", SOURCE, x.size, [x], space, lang="NVCUDA", strategy={strategy!r}, quiet=True,
            answer=[x + 2], cmem_args={{"one": np.ones(1, np.float32)}}, observers=[RegisterObserver()],
        )
        assert len(results) >= 10, results  # a strategy may list a configuration twice, or never visit it
        for result in results:
            assert ("__error__" in result) == (result["FACTOR"] in (3, 4)), result
            assert "__error__" in result or result["num_regs"] > 0, result
        assert bool(pool.stats().crashes) == any(result["FACTOR"] == 3 for result in results), (pool.stats(), results)
    """)
