"""Results travel with the copies of NVIDIA's headers that real libraries bring."""

import importlib.util
import sys
from pathlib import Path

import pytest

from nvrtcpool import Job
from running import RUN, output_of
from support import ROOT, lines_in, outputs

CUPY_KERNEL = """
#include <cupy/complex.cuh>
#include <cupy/carray.cuh>
#include <cupy/atomics.cuh>
extern "C" __global__ void k(CArray<float, 1, 1, 1> x) { x[threadIdx.x] *= 2; }
"""
CUPY_SCRIPT = """
import cupy
x = cupy.arange(64.0).reshape(8, 8)
print(cupy.exp(x / 64).sum(axis=0).tolist(), x.astype("float16").max(), (x + 1j).mean(), cupy.where(x > 3, x, 0).sum())
"""


@pytest.fixture
def in_two_places(tmp_path):
    """Gives two folders that each hold a link to the original."""

    def place(original):
        for name in ("one", "another"):
            (tmp_path / name).mkdir()
            (tmp_path / name / original.name).symlink_to(original)
        return tmp_path / "one", tmp_path / "another"

    return place


@pytest.fixture
def cupy_folder():
    if not (found := importlib.util.find_spec("cupy")):
        pytest.skip("needs cupy")
    return Path(found.origin).parent


def check_second_is_served(make_pool, first, second, **arguments):
    make_pool(**arguments).compile(first)
    hit, expected = (make_pool(**arguments, cache=cache).compile(second) for cache in (True, False))
    assert hit.cached and outputs(hit) == outputs(expected)


def test_cute_travels(make_pool, in_two_places):
    include = ROOT / ".toolkits/cutlass/cutlass_library/source/include"
    nvrtc = ROOT / ".toolkits/13.0.88/nvidia/cu13/lib/libnvrtc.so.13"  # CUTLASS clashes with the newest CCCL
    if not (include.exists() and nvrtc.exists()):
        pytest.skip("needs CUTLASS and NVRTC 13.0: make downloads")
    source = "#include <cute/layout.hpp>\n__global__ void k(int *o) { *o = cute::size(cute::make_layout(*o)); }"
    jobs = [
        Job(source, include_dirs=[place / "include"], options=["-default-device"]) for place in in_two_places(include)
    ]
    check_second_is_served(make_pool, *jobs, nvrtc=nvrtc, std_headers=True)


def test_cupys_headers_travel(make_pool, in_two_places, cupy_folder):
    parts = "cupy/_cccl/cub", "cupy/_cccl/thrust", "cupy/_cccl/libcudacxx", ""
    jobs = [
        Job(CUPY_KERNEL, include_dirs=[place / "include" / part for part in parts], options=["-default-device"])
        for place in in_two_places(cupy_folder / "_core/include")
    ]
    check_second_is_served(make_pool, *jobs)


def test_a_cupy_script_in_a_moved_environment_compiles_only_what_holds_its_path(
    gpu, in_two_places, cupy_folder, tmp_path
):
    printed = set()
    for place in in_two_places(cupy_folder):
        script = (
            f"import sys; sys.path.insert(0, {str(place)!r})\n{CUPY_SCRIPT}assert cupy.__file__.startswith(sys.path[0])"
        )
        status, output, errors = output_of(
            *RUN, "--log", place / "log", sys.executable, "-c", script, CUPY_CACHE_DIR=place / "cache"
        )
        assert status == 0, errors
        printed.add(output)
    first, second = lines_in(tmp_path / "one/log"), lines_in(tmp_path / "another/log")
    assert len(printed) == 1 and len(first) == len(second) > 5
    missed = [Path(line["name"]).stem for line in second if not line["cached"]]  # as CuPy's cache names their cubins
    assert all(name[:40].encode() in (tmp_path / "another/cache" / name).read_bytes() for name in missed)
    assert len(missed) < len(second) / 2
