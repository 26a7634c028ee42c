"""A sweep describes the right kernel, and says what would make its ranking mislead."""

import csv
import json
import re
from pathlib import Path

import pytest

from command import invoke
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


SIZED = """struct Storage { float tile[N][256]; };
namespace config { __constant__ int smem = sizeof(Storage); __constant__ dim3 shape = {32, N / 10, 1}; }
__constant__ char text[5];
__constant__ float ratio = 1.5f;
__constant__ int less = -1;
__global__ void k(float *x) { extern __shared__ Storage s[]; s->tile[0][threadIdx.x] = *x; }"""


def test_a_launch_may_be_sized_by_the_sources_constants(pool):
    rows = sweep(pool, SIZED, Space({"N": "20,70,300"}), block="shape", dynamic_shared="smem + N", archs=[90])
    assert sorted((row.dynamic_shared_bytes, row.block_threads, row.blocks_per_sm) for row in rows) == [
        (20_500, 64, 10),
        (71_750, 224, 3),
        (307_500, 960, 0),
    ]
    done = run(SIZED, "--param N=20,70 --dynamic-shared smem --keep dynamic_shared_bytes>50000 --block 128")
    assert "1 are kept" in done.stdout and re.search(r"70 +19% +shared\w* +\d+ +71,?680", done.stdout)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--block smen", "uses smen, which is not a parameter (N), and there is no constant 'smen'; there are: "),
        ("--block text", "uses text, which has 5 bytes"),
        ("--dynamic-shared ratio", "uses ratio, which has 4 bytes that are no size"),
        ("--block less", "uses less, which has 4 bytes that are no size"),
        ("--kernel kk", "there is no kernel 'kk'"),
        ("--dynamic-shared shape", "it must be one number"),
        ("--where smem>1", "uses smem, which is not a parameter"),
    ],
)
@pytest.mark.parametrize("resume", ["", "--resume"])
def test_a_name_that_gives_no_size_is_refused_and_costs_no_report(arguments, message, resume):
    assert run(SIZED, "--param N=0,20 --report r.csv --block shape").returncode == 0
    before = Path("r.csv").read_text()
    done = run(SIZED, f"--param N=0,20 --report r.csv {arguments} {resume}")
    assert done.returncode == 2 and message in done.stderr
    assert Path("r.csv").read_text() == before and not list(Path().glob("*.partial"))
    run(SIZED, f"--param N=0 --report r.csv --block shape {resume}")
    assert list(Space(configs="r.csv")) == [{"N": "0"}]


@pytest.mark.parametrize("option", ["--where", "--keep"])
def test_a_comma_does_not_join_conditions(option):
    done = run("", f"--param A=1..8 {option} A>1 {option} A<=4,A>1")
    assert done.returncode == 2 and "is neither true nor false" in done.stderr


def test_a_row_without_warnings_has_an_empty_text_for_them(pool):
    source = "__global__ void k() {\n#if N\nint idle;\n#endif\n}"
    assert [row.params for row in sweep(pool, source, Space({"N": "0,1"}), keep="warnings == ''")] == [{"N": "0"}]


def test_a_space_too_sparse_to_estimate_gets_a_bound():
    space = "--param A=1..1000 --param B=1..1000 --param C=1..1000 --count --where"
    assert run("", f"{space} A==B==C").stdout == "probably at most 70000\n"
    assert re.fullmatch(r"about (49|50)\d{7}\n", run("", f"{space} A+B+C>1501").stdout)
