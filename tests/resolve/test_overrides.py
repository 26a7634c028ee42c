import itertools
import os
import subprocess

import pytest

from nvrtcpool import Job, Options
from nvrtcpool._resolve.overrides import apply
from nvrtcpool_worker.common.flags import parse, spell
from support import environment, host_command, run_host, tiny

O0, O2 = "--ptxas-options=--opt-level=0", "--ptxas-options=--opt-level=2"


def overridden(words, **settings):
    return list(spell(apply(parse(words), settings)))


@pytest.mark.parametrize(
    ("words", "settings", "expected"),
    [
        (["-Xptxas", "-O3,-v", " -G", "-G"], {}, ["-Xptxas", "-O3,-v", " -G", "-G"]),
        (["-G", "--device-debug", "-Xptxas", "-g", "-Xptxas=--opt-level=1", "-w"], {"optimization": 2}, ["-w", O2]),
        (
            ["-Xptxas=-v,-O3,--maxntid=4,4"],
            {"optimization": 2},
            ["--ptxas-options=-v", "--ptxas-options=--maxntid=4,4", O2],
        ),
        (["--dopt", "on", "-Ofc", "max", "-DG=-G"], {"optimization": "debug"}, ["-DG=-G", "--device-debug", O0]),
        (["-lineinfo", "--generate-line-info", "-Xptxas=-lineinfo"], {"lineinfo": False}, []),
        (["-Xptxas=-sanitize=memcheck", "-G"], {"sanitize": None}, ["-G"]),
    ],
)
def test_an_override_replaces_every_spelling_of_its_setting(words, settings, expected):
    assert overridden(words, **settings) == expected


def test_an_override_gives_the_flags_of_the_equal_typed_option():
    names, values = (
        ("optimization", "lineinfo", "sanitize"),
        ((None, 1, "debug"), (None, True, False), (None, "memcheck")),
    )
    choices = [{n: v for n, v in zip(names, each, strict=True) if v is not None} for each in itertools.product(*values)]
    for own, settings in itertools.product(choices, repeat=2):
        typed = Options(ftz=True, extra=["-w"], **own)
        assert overridden(typed.flags(), **settings) == Options(ftz=True, extra=["-w"], **own | settings).flags()


JOBS = [
    *([], ["-G"], ["-G", "--dopt=on", "-Xptxas=-O3"], ["-lineinfo"], ["-Xptxas=-O1"], ["-Xptxas", "-g"], ["-Ofc=max"]),
    *(["-Ofc=mid"], ["-Xptxas=-Ofc=min"], ["-Xptxas=-sanitize=memcheck"], ["-maxrregcount=32"], ["-rdc=true"]),
    *(["-Xptxas=-Werror"], ["-Xptxas=-Werror", "-G"], ["-Xptxas=-Werror", "-lineinfo"]),
    ["-Xptxas=-Werror", "-Xptxas=-astoolspatch"],
]


@pytest.mark.parametrize("level", [..., 0, 1, 2, 3, "debug"])
def test_no_combination_breaks_a_job_that_compiled(pool, needs, level, thinned):
    needs(12, 9)
    wanted = set()
    for words, lineinfo, sanitize in itertools.product(JOBS, (..., True, False), (..., "memcheck", None)):
        settings = {"optimization": level, "lineinfo": lineinfo, "sanitize": sanitize}
        wanted.add(tuple(overridden(words, **{name: value for name, value in settings.items() if value is not ...})))
    jobs = (
        Job("" if "-Xptxas=-astoolspatch" in words else tiny(0), options=words) for words in thinned(sorted(wanted), 20)
    )
    assert [(outcome.job.options, outcome.error.log) for outcome in pool.map(jobs) if not outcome.ok] == []


def test_overrides_apply_before_the_cache_key_and_are_read_once(make_pool):
    make_pool().compile(tiny(0), options=Options(optimization="debug", ftz=True), defines={"A": 1})
    script = """
        pool = new_pool(options=["-lineinfo"])
        os.environ["NVRTCPOOL_OPTIMIZATION"] = "3"
        binary = pool.compile(tiny(0), options=nvrtcpool.Options(optimization=2, ftz=True), defines={"A": 1})
        assert binary.cached and b".debug_info" in binary.cubin
    """
    run_host(script, NVRTCPOOL_OPTIMIZATION="Debug", NVRTCPOOL_LINEINFO="off", NVRTCPOOL_SANITIZE="")


@pytest.mark.parametrize(
    ("name", "values"), [("OPTIMIZATION", "3, debug"), ("SANITIZE", "memcheck, none"), ("LINEINFO", "yes, on")]
)
@pytest.mark.parametrize("value", ["7", os.fsdecode(b"\xff")], ids=["unknown", "undecodable"])
def test_a_bad_value_names_the_variable_and_its_values(name, values, value):
    done = subprocess.run(
        host_command("new_pool()"), env=environment(**{f"NVRTCPOOL_{name}": value}), capture_output=True, text=True
    )
    assert f"ConfigError: NVRTCPOOL_{name} is" in done.stderr and values in done.stderr
