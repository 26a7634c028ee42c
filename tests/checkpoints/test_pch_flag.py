"""`--pch` asks for a checkpoint. It gives a plain compile's bytes and log, and leaves no file."""

import pytest
from differential import STORE, check, one_by_one

from nvrtcpool import Job
from support import COSTLY, methods, tiny

pytestmark = pytest.mark.release_full


@pytest.fixture(autouse=True)
def scratch(tmp_path_factory, monkeypatch, needs):
    needs(12, 8)
    monkeypatch.setenv("TMPDIR", str(folder := tmp_path_factory.mktemp("scratch")))
    monkeypatch.chdir(folder)
    yield folder
    assert not list(folder.iterdir())


@pytest.mark.parametrize("workers", [1, 2])
def test_it_asks_for_a_checkpoint_at_the_first_job(make_pool, scratch, workers):
    pool = make_pool(workers, options=["--pch", f"--pch-dir={scratch}", "--pch-verbose=true"])
    jobs = [Job(COSTLY + tiny(n), name=f"k{n}.cu") for n in range(3)]
    first = "checkpoint" if workers == 1 else "plain"
    assert methods(check(pool, jobs, run=one_by_one)) == [first, "checkpoint", "checkpoint"]
    assert pool.compile(jobs[0]).cached


@pytest.mark.parametrize("flag", ["-G", "-dlto"])
def test_it_asks_for_one_under_flags_that_allow_no_sweep_too(make_pool, flag):
    jobs = [Job(COSTLY + tiny(n), options=["--pch", flag]) for n in range(2)]
    assert methods(check(make_pool(), jobs, run=one_by_one)) == ["checkpoint"] * 2


@pytest.mark.release
@pytest.mark.parametrize("flag", ["--split-compile=1", "-G"])
def test_jobs_that_cannot_share_a_checkpoint_keep_their_own_names_and_logs(make_pool, flag):
    header = """#warning from a header
        static __device__ int total(int x) { static int sum; return sum += x; }
        __global__ void reduce(int *p) { *p = total(*p); }"""
    source = '#include "a.h"\nstatic __device__ int calls;\n' + STORE % "calls++"
    jobs = [Job(source, name=f"k{n}.cu", headers={"a.h": header}, options=["--pch", flag]) for n in range(3)]
    binaries = check(make_pool(), jobs, run=one_by_one)
    assert all("from a header" in each.log for each in binaries)


def test_a_probe_beside_the_source_is_made_in_each_folder(make_pool, tmp_path):
    for folder in "ab":
        (tmp_path / folder).mkdir()
    (tmp_path / "a/tuning.h").touch()
    source = '#include "a.h"\n#if TUNED\n#define N 1\n#else\n#define N 2\n#endif\n#include "b.h"\n' + STORE % "N"
    fields = {"headers": {"a.h": '#define TUNED __has_include("tuning.h")', "b.h": ""}, "options": ["--pch"]}
    check(make_pool(), [Job(source, name=f"{tmp_path}/{folder}/k.cu", **fields) for folder in "ab"], run=one_by_one)


def test_a_lost_checkpoint_is_made_again(make_pool, tmp_path):
    pool = make_pool(options=["--pch"], include_dirs=[tmp_path])
    jobs = [Job("#include <own.h>\n" + STORE % "OWN + N", defines={"N": n}) for n in range(4)]
    for value in range(2):
        (tmp_path / "own.h").write_text(f"{COSTLY}#define OWN {value}00")
        assert methods(one_by_one(pool, jobs))[-1] == "checkpoint"
