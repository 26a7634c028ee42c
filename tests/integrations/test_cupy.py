import importlib.util

import pytest

from support import CRASH, run_host

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="needs CuPy")

PRELUDE = """
        from nvrtcpool.integrations import cupy as integration
        assert "cupy" not in sys.modules
        import cupy, io, pytest
        from cupy.cuda import compiler
"""


def test_outputs_logs_and_names_are_cupys_own():
    run_host(f"""{PRELUDE}
        source = '#include "a.h"\\ntemplate <int N> __global__ void k(int *o) {{ int unused; *o = N * A; }}'
        def compiled():
            results = []
            for method, arch in ("cubin", "sm_90"), ("ptx", "compute_90"), ("lto", "compute_90"):
                flags = [f"-arch={{arch}}"] + ["-dlto"] * (method == "lto")
                program = compiler._NVRTCProgram(source, "k.cu", [b"#define A 3"], [b"a.h"], ["k<2>"], method)
                results.append((program.compile(("-ftz=true", *flags), log := io.StringIO()), log.getvalue()))
            return results, compiler._preprocess("", (), "90", "nvrtc")
        before = compiled()
        integration.install(pool := new_pool(cache=False))
        assert compiled() == before and pool.stats().compiled == 4
        integration.uninstall()
        assert compiled() == before and pool.stats().compiled == 4
    """)


def test_a_module_that_imported_the_program_class_by_name_uses_the_pool():
    run_host(f"""{PRELUDE}
        from cupyx.jit._interface import _NVRTCProgram
        integration.install(pool := new_pool())
        ltoir, _ = _NVRTCProgram(tiny(0), "jit_device", (), (), method="lto").compile(("-dlto", "-arch=compute_90"))
        assert ltoir and pool.stats().compiled == 1
    """)


def test_the_random_program_name_does_not_defeat_the_cache_and_a_crash_raises(needs):
    needs(12, 4)
    run_host(f"""{PRELUDE}
        integration.install(pool := new_pool())
        def compiled(source, folder):
            program = compiler._NVRTCProgram(source, f"/tmp/{{folder}}/{{'ab' * 20}}.cubin.cu", method="cubin")
            return program.compile(("-arch=sm_80", "--pch", "-arch=sm_90"))
        assert compiled(tiny(0), "one") == compiled(tiny(0), "two") and pool.stats().cache_hits == 1
        bundled = os.path.dirname(cupy.__file__) + "/_core/include"
        folders = [f"-I{{bundled}}/{{folder}}" for folder in ("cupy/_cccl/libcudacxx", "cupy/_cccl/thrust", "")]
        program = compiler._NVRTCProgram("#include <cupy/carray.cuh>\\n#include <cuda/std/cstdint>", method="cubin")
        for _ in range(2):
            program.compile(("-arch=sm_90", "-default-device", *folders))
        assert pool.stats().cache_hits == 2
        pytest.raises(compiler.CompileException, compiled, {CRASH!r}, "one").match("SIGSEGV")
        pytest.raises(compiler.CompileException, compiled, "nonsense", "one").match("nonsense")
    """)


def test_kernels_of_every_kind_on_a_gpu(gpu, tmp_path):
    script = f"""{PRELUDE}
        integration.install(pool := nvrtcpool.Pool())
        x = cupy.arange(32, dtype="f4")
        cupy.RawKernel(tiny(5), "k5")((1,), (32,), (x,))
        source = "template <int N> __global__ void k(float *x) {{ x[threadIdx.x] *= N; }}"
        cupy.RawModule(code=source, name_expressions=["k<2>"]).get_function("k<2>")((1,), (32,), (x,))
        squares = cupy.ElementwiseKernel("T x", "T y", "y = x * x", "square")(x)
        total = cupy.ReductionKernel("T x", "T y", "x", "a + b", "y = a", "0", "total")(squares)
        assert float(total) == float(squares.sum()) == sum((2 * (n + 5)) ** 2 for n in range(32))
        pytest.raises(compiler.CompileException, cupy.RawKernel({CRASH!r}, "k").compile).match("SIGSEGV")
        assert pool.stats().compiled >= 5 and pool.stats().crashes == 1
    """
    run_host(script, CUPY_CACHE_DIR=tmp_path)


def test_a_moved_seam_is_refused():
    run_host(f"""{PRELUDE}
        compiler._NVRTCProgram.compile = lambda self, flags: None
        pytest.raises(nvrtcpool.ConfigError, integration.install).match("compile is gone or has changed")
    """)
