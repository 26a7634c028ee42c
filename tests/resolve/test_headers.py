"""What code that was written for nvcc expects of its headers."""

import os
import re
from pathlib import Path

import pytest

from command import invoke
from nvrtcpool import CompileError, ConfigError, Job
from nvrtcpool._cuda.toolkit import STD_HEADERS
from support import COSTLY, CRASH, methods, run_together, tiny

WORKERS = 1  # of `pool`
KERNEL = 'extern "C" __global__ void k(float *o) { %s }'
USES = """
  uint32_t a = UINT8_MAX; std::int64_t b = INT_MAX; std::size_t c = offsetof(float2, y); assert(o != NULL);
  std::array<int, 2> array{}; auto [first, second] = std::make_pair(1, 2); std::complex<float> z(1, 2);
  auto tuple = std::make_tuple(a, std::move(b)); static_assert(std::is_same_v<std::remove_cv_t<const int>, int>);
  std::memset(o, 0, 4); std::printf("%d", std::abs(first)); free(std::malloc(c));
  *o = M_PI + FLT_MAX + INFINITY + std::sqrt(*o) + std::numeric_limits<float>::min() + std::norm(z) + second
     + std::get<0>(tuple) + array[0] + sizeof(CUtensorMap);
"""


@pytest.mark.release
@pytest.mark.parametrize("body", [pytest.param(USES, id="used"), pytest.param("", id="bare", marks=pytest.mark.full)])
def test_every_standard_header_has_its_names(pool, needs, body):
    needs(12, 4)
    has = "#if !__has_include(<cuda/std/{0}>) && {1}\n#else\n#include <{0}>\n#endif\n"
    twinned = lambda name: int(f"<cuda/std/{name}>" in Path(STD_HEADERS, name).read_text())  # noqa: E731
    includes = "".join(has.format(name, twinned(name)) for name in sorted(os.listdir(STD_HEADERS)))
    source, options = includes + KERNEL % body, ["-std=c++20"]
    if body:
        source, options = f"#include <cuda.h>\n{source}", [*options, "-default-device"]
    binary = pool.compile(source, std_headers=True, options=options)
    assert binary.cubin and binary.log == ""


def test_they_are_off_by_default_and_searched_last(make_pool, tmp_path):
    source, on = "#if __has_include(<stdio.h>)\n" + tiny(1) + "#endif", make_pool(std_headers=True)
    jobs = [(on, None), (on, False), (make_pool(), None), (make_pool(), True)]
    assert [len(pool.compile(source, std_headers=choice).kernels) for pool, choice in jobs] == [1, 0, 0, 1]
    (tmp_path / "stdio.h").write_text(tiny(2))
    assert list(on.compile("#include <stdio.h>", include_dirs=[tmp_path]).kernels) == ["k2"]


def test_they_work_with_checkpoints_the_cache_and_bundles(make_pool, tmp_path, needs):
    needs(12, 4)
    pool, start = make_pool(std_headers=True), f"#include <stdint.h>\n#include <cstring>\n{COSTLY}"
    assert methods(run_together(pool, [start + tiny(n) for n in range(2)])) == ["checkpoint"] * 2
    assert pool.compile(start + tiny(0)).cached
    pool.submit(start + CRASH).exception().save(tmp_path / "saved.zip")
    assert "SIGSEGV" in invoke("replay", tmp_path / "saved.zip").stderr


@pytest.mark.parametrize(
    "body",
    [
        "*o = -INFINITY;",
        "*o = FLT_MAX;",
        "*o = uint32_t(1);",
        "*o = INT_MAX;",
        "*o = M_PI;",
        "*o = HUGE_VALF;",
        "*o = SIZE_MAX;",
        "cudaGridDependencySynchronize();",
    ],
)
def test_the_hint_for_a_name_that_nvcc_knows_cures_it(pool, body):
    with pytest.raises(CompileError) as caught:
        pool.compile(KERNEL % body)
    header, stand_ins = re.search(
        r"NVRTC does not: include (<\S+>)(, and pass std_headers)?", str(caught.value)
    ).groups()
    assert pool.compile(f"#include {header}\n{KERNEL % body}", std_headers=bool(stand_ins)).cubin


def test_headers_in_memory_find_each_other_as_on_disk(pool, tmp_path):
    tree = {
        "lib/a.h": '#include "b.h"\n#include "./detail/c.h"\n#include "cuda_fp16.h"',
        "lib/b.h": "#pragma once\nenum { B = 1 };",
        "lib/detail/b.h": "enum { D = 20 };",
        "lib/detail/c.h": '#include "../b.h"\n#include "b.h"',
    }
    for name, text in tree.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    source = '#include "lib/a.h"\n' + KERNEL % "*o = B + D;"
    assert pool.compile(source, headers=tree).cubin == pool.compile(source, include_dirs=[tmp_path]).cubin


@pytest.mark.parametrize("flag", ["-lineinfo", "-G"])
def test_line_tables_name_kept_sources(pool, tmp_path, monkeypatch, flag):
    header = "__device__ __noinline__ float twice(float x) { return 2 * x; }"
    job = Job('#include "lib/a.h"\n' + KERNEL % "*o = twice(*o) + __LINE__;", headers={"lib/a.h": header})
    (tmp_path / "real.cu").write_text(tiny(0))
    plain = pool.compile(job)
    monkeypatch.setenv("NVRTCPOOL_KEEP_SOURCES", str(tmp_path / "kept"))

    def named(job):
        paths = re.findall(r'\.file\s+\d+\s+"([^"]+)"', pool.compile(job, options=[flag]).ptx.decode())
        return {Path(path).name: Path(path).read_text() for path in paths if path.startswith(str(tmp_path))}

    assert named(Job.from_file(tmp_path / "real.cu")) == {"real.cu": tiny(0)} and not (tmp_path / "kept").exists()
    assert named(job) == {"kernel.cu": job.source, "a.h": header} and pool.compile(job) == plain
    monkeypatch.setenv("NVRTCPOOL_KEEP_SOURCES", str(tmp_path / "real.cu"))
    with pytest.raises(ConfigError, match="NVRTCPOOL_KEEP_SOURCES"):
        named(job)
