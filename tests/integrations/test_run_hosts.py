"""Libraries under `nvrtcpool run`, unchanged."""

import importlib.util
import subprocess
import sys

import pytest

from direct import locate
from nvrtcpool._server import dial
from support import CRASH, environment, wait_until

TINYGRAD = """
from tinygrad import Tensor
print((Tensor.arange(64).float().reshape(8, 8).sin() @ Tensor.ones(8, 8)).softmax().sum(0).tolist())
"""
ON_A_GPU = {
    "tinygrad": TINYGRAD,
    "cupy": "import cupy; x = cupy.arange(64.0).reshape(8, 8); print(cupy.exp(x / 64).sum(axis=0).tolist())",
    "torch": "import torch; x = torch.arange(8.0).cuda(); print(torch.special.erfcx(x.digamma()).tolist())",
}


@pytest.fixture
def both_ways(tmp_path):
    """A script's output by itself and under `run`, and the compiles that the latter sent to the server."""

    def output(*command, **variables):
        own_caches = {"CACHELEVEL": 0, "CCACHE": 0, "USE_PYTORCH_KERNEL_CACHE": 0, "CUPY_CACHE_IN_MEMORY": 1}
        variables = environment(CUDA_CACHE_DISABLE=1, **own_caches, **variables)
        return subprocess.run(command, env=variables, stdout=subprocess.PIPE, text=True, cwd=tmp_path).stdout

    def compare(library, script, **variables):
        if not importlib.util.find_spec(library):
            pytest.skip(f"needs {library}")
        ours, command = [sys.executable, "-m", "nvrtcpool"], [sys.executable, "-c", script]
        with subprocess.Popen([*ours, "serve", "--socket", "s"], cwd=tmp_path, env=environment()) as server:
            try:
                wait_until((tmp_path / "s").exists)
                served = output(*ours, "run", "--server", "s", *command, **variables)
                with dial.greeted(str(tmp_path / "s")) as (connection, _):
                    compiled = dial.ask(connection, "stats").number("compiled", int)
            finally:
                server.terminate()
        return output(*command, **variables), served, compiled

    return compare


def test_tinygrad_without_a_gpu_gets_its_bytes_and_survives_a_crash(both_ways, needs):
    needs(12, 4)
    script = f"""if True:
        import hashlib, resource, workloads
        from tinygrad import Device
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        print(hashlib.sha256(Device.default.compiler.compile(workloads.generated(2))).hexdigest(), flush=True)
        try:
            Device.default.compiler.compile({CRASH!r})
        except Exception as error:
            print("SIGSEGV" in str(error))
    """
    variables = {"DEV": "NULL:CUDA:sm_90", "NVRTC_PATH": locate()[0], "CUDA_PATH": f"{locate()[1][0]}/.."}
    direct, served, compiled = both_ways("tinygrad", script, **variables)
    assert (served, compiled) == (direct + "True\n", 1) and len(direct) == 65


@pytest.mark.parametrize("library", ON_A_GPU)
def test_results_on_the_gpu_are_the_same(both_ways, gpu, library):
    direct, served, compiled = both_ways(library, ON_A_GPU[library], DEV="CUDA")
    assert direct == served and direct.startswith("[") and compiled >= 2
