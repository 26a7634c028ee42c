import random
import re
import shutil
import subprocess

import pytest

from direct import locate
from nvrtcpool import ConfigError, Job, Kernel, Target
from nvrtcpool._cuda.hardware import MULTIPROCESSORS
from nvrtcpool.sweep import Space, sweep
from support import HERE

WORKERS = 1  # of `pool`


def kernel(registers=32, shared_bytes=0, barriers=0, max_threads=1024):
    rest = {"symbol": "k", "stack_bytes": 0, "constant_bytes": 0, "code_digest": "", "spill_bytes": None}
    return Kernel(registers=registers, shared_bytes=shared_bytes, barriers=barriers, max_threads=max_threads, **rest)


def test_every_architecture_of_this_nvrtc_is_known_with_exactly_its_suffixes(pool, needs):
    needs(12, 9)
    names = [arch + suffix for arch in pool.nvrtc.architectures for suffix in ("", "a", "f")]
    for name, outcome in zip(names, pool.map(Job("", arch=name) for name in names), strict=True):
        if outcome.ok:
            assert Target.of(name).arch == name
        else:
            with pytest.raises(ConfigError, match="no figures"):
                Target.of(name)
    assert (Target.of(89).generation, Target.of("9.0").generation) == ("Ada", "Hopper")


def test_the_figures_are_those_of_nvidias_arch_traits(pool, needs):
    needs(13, 5)
    checks = ["#include <cuda/__device/arch_traits.h>"]
    for number in MULTIPROCESSORS.keys() - {72, 101}:
        sm, target, traits = (
            MULTIPROCESSORS[number],
            Target.of(number),
            f"cuda::arch_traits<cuda::arch_id::sm_{number}>()",
        )
        figures = {
            "shared_memory_per_multiprocessor": sm.shared_kib << 10,
            "threads_per_multiprocessor": sm.threads,
            "blocks_per_multiprocessor": sm.blocks,
            "shared_memory_per_block": target.shared_max,
            "shared_memory_per_block_optin": target.shared_max_optin,
            **{f"block_dim_{axis}": size for axis, size in zip("xyz", target.local_max, strict=True)},
            **{f"grid_dim_{axis}": size for axis, size in zip("xyz", target.global_max, strict=True)},
        }
        checks += [f"static_assert({traits}.max_{name} == {value});" for name, value in figures.items()]
    assert pool.compile("\n".join(checks), options=["-default-device"]).log == ""


def test_occupancy_is_that_of_the_toolkits_calculator(tmp_path, needs, thinned):
    needs(13, 5)
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    subprocess.run(
        ["c++", f"-I{locate()[1][0]}", HERE / "cases/occupancy.cpp", "-o", tmp_path / "calculator"], check=True
    )
    chance, lines, ours = random.Random(0), [], []
    for number, sm in MULTIPROCESSORS.items():
        target = Target.of(number)
        device = *divmod(number, 10), sm.threads, 32768 if number in (53, 62) else 65536, sm.shared_kib << 10
        for _ in thinned(range(1500), 5):
            used = (
                chance.randint(1, chance.choice((40, 255))),
                chance.choice((0, 0, chance.randrange(49152))),
                chance.choice((0, 1, 1, 5, 16)),
            )
            launch = (
                chance.choice((32, 64, 256, chance.randint(1, 1100))),
                chance.choice((0, 0, chance.randrange(240_000))),
            )
            lines.append(" ".join(map(str, (*device, target.shared_max_optin, 1024 * (number >= 80), *used, *launch))))
            ours.append(target.occupancy(kernel(*used), *launch).blocks_per_sm)
    theirs = subprocess.run(
        tmp_path / "calculator", input="\n".join(lines), capture_output=True, text=True
    ).stdout.split()
    assert [(line, a, b) for line, a, b in zip(lines, ours, map(int, theirs), strict=True) if a != b][:5] == []


@pytest.mark.parametrize(
    ("used", "launch", "expected"),
    [
        ({}, (256,), (8, 1.0, "threads")),
        ({}, (32,), (32, 0.5, "blocks")),
        ({"registers": 128}, ((16, 16),), (2, 0.25, "registers")),
        ({"shared_bytes": 1024}, (256, 100_000), (2, 0.25, "shared")),
        ({"barriers": 16}, (128,), (4, 0.25, "barriers")),
    ],
)
def test_occupancy_says_what_limits_it(used, launch, expected):
    occupancy = Target.of("sm_90").occupancy(kernel(**used), *launch)
    assert (occupancy.blocks_per_sm, occupancy.fraction, occupancy.limited_by) == expected


@pytest.mark.parametrize(
    ("used", "launch", "message"),
    [
        ({}, ((1, 65536), 32), "grid's y is 65536"),
        ({}, (0, 32), "grid's x is 0"),
        ({}, (1, (1, 1, 65)), "block's z is 65"),
        ({}, (1, (64, 32)), "2048 threads, over the limit"),
        ({"registers": 128}, (1, 1024), "only 512 fit"),
        ({"max_threads": 128}, (1, 256), "launch bounds of 128"),
        ({"shared_bytes": 1024}, (1, 32, 227 << 10), "shared memory"),
    ],
)
def test_violations(used, launch, message):
    (violation,) = Target.of(90).violations(kernel(**used), *launch)
    assert re.search(message, violation)
    assert Target.of(90).violations(kernel(**used), (2**31 - 1, 65535, 2), 128, 1000) == []


def mma(core):
    (m, n, k), bits = core.shape, {"f16": 16, "bf16": 16, "f64": 64, "s8": 8, "e4m3": 8, "e5m2": 8}

    def fragment(elements, kind):
        threads = 8 if (core.shape, core.input_type) == ((8, 8, 4), "f16") else 32
        register = {"f64": "d", "f32": "f"}.get(kind, "r")
        return (
            "{"
            + ",".join([register] * (elements // threads * bits.get(kind, 32) // (64 if kind == "f64" else 32)))
            + "}"
        )

    given, summed = core.input_type, core.accumulator_type
    operands = fragment(m * n, summed), fragment(m * k, given), fragment(k * n, given), fragment(m * n, summed)
    instruction = f"mma.sync.aligned.m{m}n{n}k{k}.row.col.{summed}.{given}.{given}.{summed} {', '.join(operands)};"
    return f'asm volatile("{{ .reg .b32 r; .reg .f32 f; .reg .f64 d; {instruction} }}");'


def test_each_architecture_compiles_its_tensor_core_shapes_and_no_later_ones(pool, needs, thinned):
    needs(12, 9)
    every = Target.of(121).tensor_cores
    jobs = []
    for arch in pool.nvrtc.architectures:
        own = Target.of(arch).tensor_cores
        jobs.append(Job(f"__global__ void k() {{ {' '.join(map(mma, own))} }}", arch=arch, tag=True))
        jobs += [
            Job(f"__global__ void k() {{ {mma(core)} }}", arch=arch, tag=False)
            for core in thinned([core for core in every if core not in own], 4)
        ]
    assert [(o.job.arch, o.job.source, str(o.error)) for o in pool.map(jobs) if o.ok != o.job.tag] == []
    assert {core.input_type for core in set(every) - set(Target.of(121, allow_tf32=False).tensor_cores)} == {"tf32"}


def test_the_widest_access_and_the_most_arguments_compile_and_one_more_does_not(pool, needs):
    needs(12, 9)
    load = """__global__ void k(float *p) {
      asm volatile("{ .reg .f32 f<8>; ld.global.v8.f32 {f0,f1,f2,f3,f4,f5,f6,f7}, [%0]; }" :: "l"(p));
    }"""
    jobs = [Job(load, arch=arch, tag=Target.of(arch).upcast_max == 8) for arch in pool.nvrtc.architectures]
    for arch in (pool.nvrtc.architectures[0], "sm_90"):
        jobs += [
            Job(
                f"struct P {{ int *p[{Target.of(arch).buffer_max + more}]; }}; __global__ void k(P) {{}}",
                arch=arch,
                tag=not more,
            )
            for more in (0, 1)
        ]
    assert [(o.job.arch, o.job.source) for o in pool.map(jobs) if o.ok != o.job.tag] == []


def test_a_grid_must_be_a_multiple_of_the_cluster(pool):
    source = 'template <int X> __global__ void __cluster_dims__(X, 2, 1) k() {} extern "C" __global__ void free_() {}'
    kernels, target = pool.compile(source, name_expressions=["k<2>", "k<16>"]).kernels, Target.of(90)
    assert (kernels["k<2>"].cluster_dims, kernels["free_"].cluster_dims) == ((2, 2, 1), None)
    assert target.violations(kernels["k<2>"], (4, 6), 32) == []
    assert target.violations(kernels["k<2>"], 4, 32) == ["the grid's y is 1, which is no multiple of the cluster's 2"]
    assert target.violations(kernels["k<16>"], (16, 2), 32) == ["the cluster has 32 blocks, over the limit of 16"]
    (row,) = sweep(pool, Job(source, name_expressions=["k<2>"]), Space())
    assert row.occupancy > 0


def test_ada_has_every_form_of_fp8():
    forms = {(core.shape[2], core.accumulator_type) for core in Target.of(89).tensor_cores if core.input_type == "e4m3"}
    assert forms == {(16, "f16"), (16, "f32"), (32, "f16"), (32, "f32")}
