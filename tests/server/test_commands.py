"""`compile` and `sweep` with `--server`."""

import json
import shutil
import subprocess
import sys

import pytest

from command import invoke
from support import COSTLY, CRASH, HANG, direct, environment, lines_in, tiny

MAKEFILE = """
all: k0.cubin k1.cubin k2.cubin k3.cubin
%.cubin: %.cu
\t$(NVRTCPOOL) compile $< -arch=sm_90 -o $@ --depfile $*.d --server $(SERVER) --log jobs.log
-include *.d
"""


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_a_parallel_make_shares_one_limit_and_one_checkpoint(serve, tmp_path):
    def make():
        variables = environment(NVRTCPOOL=f"{sys.executable} -m nvrtcpool", SERVER=server.path, MAKEFLAGS="")
        subprocess.run(["make", "-j4"], cwd=tmp_path, env=variables, check=True)
        return lines_in(tmp_path / "jobs.log")

    server = serve("-j", 1)
    (tmp_path / "Makefile").write_text(MAKEFILE)
    (tmp_path / "late.h").touch()
    for n in range(4):
        (tmp_path / f"k{n}.cu").write_text(COSTLY + tiny(n) + '#include "late.h"\n' * (n == 3))
    lines = make()
    assert {line["worker"] for line in lines} == {0} and len({line["pid"] for line in lines}) == 4
    assert [line["method"] for line in lines].count("checkpoint") >= 2
    for source in tmp_path.glob("*.cu"):
        assert source.with_suffix(".cubin").read_bytes() == direct(source.read_text(), name=str(source)).cubin
    (tmp_path / "late.h").write_text("// edited")
    assert [line["miss"] for line in make()[4:]] == [f"{tmp_path}/late.h has changed, appeared or gone"]


def test_a_jobs_own_options_win_and_the_others_are_the_servers(serve, tmp_path, needs):
    def status(source, *options):
        (tmp_path / "k.cu").write_text(source)
        words = tmp_path / "k.cu", "--arch", "sm_90", "--out", tmp_path, "--json", "--server", server.path, *options
        return json.loads(invoke("compile", *words).stdout)

    needs(12, 4)
    server = serve("--std-headers", "--timeout", 2)
    assert status("#include <stdint.h>\n__device__ uint8_t x;")["status"] == "ok"
    assert "of 2 s" in status(HANG)["message"] and "of 0.2 s" in status(HANG, "--timeout", 0.2)["message"]
    assert "No fallback helped" in status(CRASH, "--fallback")["message"] and (tmp_path / "k.failure.zip").exists()


def test_a_sweep_reports_the_same_rows_as_without_a_server(serve, tmp_path, needs):
    def rows(*options):
        words = tmp_path / "k.cu", "--arch", "sm_90", "--param", "A=1..3", "--report", tmp_path / "rows.jsonl"
        assert invoke("sweep", *words, *options).returncode == 0
        found = [row for row in lines_in(tmp_path / "rows.jsonl") if "status" in row]
        return sorted((row["status"], row["registers"] or 0, row["message"] or "") for row in found)

    needs(12, 4)
    (tmp_path / "k.cu").write_text(f"#if A == 2\n{CRASH}\n#else\n{tiny('A')}\n#endif")
    server = serve("--fallback")
    assert rows("--server", server.path) == rows("--no-cache")
    counts = json.loads(invoke("status", "--json", "--server", server.path).stdout)
    assert (counts["compiled"], counts["crashes"]) == (2, 1)


@pytest.mark.parametrize("command", [["compile"], ["sweep", "--param", "A=1"]])
def test_options_that_a_server_cannot_follow_are_refused(folder, command):
    (folder / "k.cu").write_text(tiny(0))
    for options, message in (
        (["-j", 2], "-j is for the server"),
        (["--no-cache"], "--no-cache is for the server"),
        (["--ray", "local"], "--server and --ray"),
        ([], "no server answers"),
    ):
        done = invoke(*command, folder / "k.cu", "--arch", "sm_90", "--server", folder / "none", *options)
        assert done.returncode == 2 and message in done.stderr
