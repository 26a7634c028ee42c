import subprocess
import sys

import pytest

from nvrtcpool import CompileError, CompilerCrash, ConfigError
from support import CRASH, HANG, HERE, direct, tiny

CURABLE = f"#ifdef CURED\n{tiny(1)}\n#else\n%s\n#endif"


def test_only_a_pool_with_the_same_fallbacks_finds_the_rescued_binary(make_pool, needs, caplog):
    needs(12, 4)
    source, ladder = CURABLE % CRASH, [["-DCURED"]]
    rescued = make_pool(cache=True, fallbacks=ladder).compile(source)
    assert rescued.cubin == direct(source, ["-DCURED"]).cubin and len(caplog.records) == 1

    again = make_pool(cache=True, fallbacks=ladder)
    hit = again.compile(source)
    assert (hit.cached, hit.fallback, hit.cubin, again.stats().crashes) == (True, ("-DCURED",), rescued.cubin, 0)
    for others in ((), [["-DOTHER"]]):
        with pytest.raises(CompilerCrash):
            make_pool(cache=True, fallbacks=others).compile(source)


def test_a_time_out_is_retried_and_an_ordinary_error_is_not(make_pool):
    pool = make_pool(fallbacks=[["-DCURED"]])
    assert pool.compile(CURABLE % HANG, timeout=2).fallback == ("-DCURED",)
    assert pool.compile(tiny(0)).fallback is None
    with pytest.raises(CompileError, match="plainly"):
        pool.compile(CURABLE % "#error plainly")


def test_auto_rescues_the_valid_kernel_that_kills_the_assembler(make_pool):
    source = subprocess.check_output([sys.executable, HERE / "cases/crash_valid_kernel.py"], text=True)
    if not isinstance(make_pool().submit(source, arch=80).exception(), CompilerCrash):
        pytest.skip("this NVRTC compiles it")
    binary = make_pool(fallbacks="auto").compile(source, arch=80)
    assert binary.fallback and binary.kernels["k"]


@pytest.mark.parametrize("fallbacks", ["-Ofc=min", ["-Ofc=min"], [[]], [["-arch=sm_80"]], True])
def test_bad_fallbacks(make_pool, fallbacks):
    with pytest.raises(ConfigError):
        make_pool(fallbacks=fallbacks)
