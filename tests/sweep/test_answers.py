"""A sweep describes the right kernel, and says what would make its ranking mislead."""

import csv
import json
from dataclasses import replace
from pathlib import Path

import pytest

from command import invoke
from nvrtcpool import Job
from nvrtcpool.sweep import Space, Summary, sweep

BODY = "float a[{0}]; for (int i = 0; i < {0}; i++) a[i] = o[i * 99]; __syncthreads();"
BODY += "for (int i = 0; i < {0}; i++) o[i] = a[i];"
TWO = f"__global__ void reference(float *o) {{ {BODY.format(16)} }}\n"
TWO += f"__global__ void tuned(ELEM *o) {{ {BODY.format('N')} }}"
TEMPLATE = f"template <class T,\n int N> __global__ void scale(T *o) {{ {BODY.format('N')} }}"


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(source, arguments):
    Path("k.cu").write_text(source)
    return invoke("sweep", "k.cu", "--arch", 90, *arguments.split())


def test_one_kernel_stands_for_the_whole_sweep(pool):
    space = Space({"N": "1,64", "ELEM": "float,int"})
    for wanted, name in ((None, "tuned"), ("reference", "reference")):
        assert [row.binary.kernels[row.kernel].name for row in sweep(pool, TWO, space, kernel=wanted)] == [name] * 4
    assert "Kernel: tuned (--kernel chooses another: reference)" in run(TWO, "--param N=1,2 -DELEM=int").stdout


def test_warnings_and_idle_parameters_are_told():
    done = run(f"#define N 4\n{TWO}", "--param N=1..3 --param ELEM=float,double --kernel tuned --report r.csv")
    assert '6  incompatible redefinition of macro "N"' in done.stdout and "changed nothing: N\n" in done.stdout
    assert all("redefinition" in row["warnings"] for row in csv.DictReader(Path("r.csv").read_text().splitlines()))


def test_a_parameter_that_matters_only_sometimes_is_not_idle(pool):
    summary, source = Summary(), "__global__ void k(int *o) { *o = A * B; }"
    for row in sweep(pool, source, Space({"A": "0,1", "B": "1,2", "IDLE": "1,2", "BX": "32,64"}), block="BX"):
        summary.add(row)
    assert summary.without_effect == ("IDLE",)


def test_templates():
    assert "there is no kernel: a template needs" in run(TEMPLATE, "--param X=1").stdout
    arguments = "N=1,2 --name-expression scale<float,{N}>"
    assert "the macro N replaces a template's parameter" in run(TEMPLATE, f"--param {arguments}").stdout
    assert "2 ok\nKernel: scale\n" in run(TEMPLATE, f"--template {arguments} --report r.csv").stdout
    assert "2 ok" in run(TEMPLATE, "--configs r.csv --template N --name-expression scale<int,{N}>").stdout


def test_counting_and_sampling():
    space = "--param N=1..1000000000 --param M=1..8 --where M<=LIMIT -DLIMIT=3"
    assert run("nonsense", f"{space} --count").stdout == "3000000000\n"
    assert (
        "3 configurations: 3 ok" in run("__global__ void k(int *o) { *o = N; }", f"{space} --sample 3 --seed 5").stdout
    )


@pytest.mark.parametrize("report", ["r.csv", "r.jsonl", "r.html"])
def test_a_shortlist_goes_on_to_the_next_step(pool, report):
    space, rejected = Space({"N": "0,1,2,64", "ELEM": "float", "status": ["=x"]}), []
    arguments = {"archs": [80, 90], "kernel": "tuned", "out": "out", "on_rejected": rejected.append}
    kept = list(sweep(pool, TWO, space, keep="registers <= 32 and stack_bytes == 0", report=report, **arguments))
    assert (len(kept), len(rejected)) == (4, 4)
    assert sorted(Space(configs=report), key=str) == [{"N": n, "ELEM": "float", "status": "=x"} for n in "12"]
    for row in rejected:
        assert row.file is None if row.status == "ok" else "greater than zero" in Path("out", row.file).read_text()


def test_a_bare_carriage_return_stays_in_its_cell():
    Path("c.json").write_text(json.dumps([{"P": "a\r=1+1"}]))
    run("", "--configs c.json --report r.csv")
    with open("r.csv", newline="") as file:
        assert [row[0] for row in csv.reader(file)] == ["P", "a\r=1+1"]


@pytest.mark.parametrize("change", ["nothing", "source", "header", "macro", "options", "pool"])
def test_resuming_notices_what_has_changed(make_pool, change):
    Path("h.h").write_text("")
    job, pool, options = Job('#include "h.h"\n#error always'), make_pool(), None
    list(sweep(pool, job, Space({"N": "1"}), archs=[90], report="r.csv"))
    Path("h.h").write_text("//" * (change == "header"))
    job = replace(job, source=job.source + " " * (change == "source"), defines={"M": 1} if change == "macro" else {})
    pool = make_pool(options=["-DM"] if change == "pool" else ())
    options = "ftz" if change == "options" else None
    (row,) = sweep(pool, job, Space({"N": "1"}), archs=[90], options=options, report="r.csv", resume=True)
    assert (row.status, pool.stats().spawned > 0) == ("error", change != "nothing")
