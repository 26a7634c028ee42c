import codecs
import os
from pathlib import Path

import pytest

from nvrtcpool import CompileError, ConfigError, Job, Options
from nvrtcpool._cuda import devices
from support import direct, outputs, tiny

CLEAN = """// café
#define TWO \\
  2
__device__ char text[] = R"(é
)";
extern "C" __global__ void k(int *o) { *o = text[*o] * TWO; }
"""
SAVED = {
    "BOM": codecs.BOM_UTF8 + CLEAN.encode(),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 BE": codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
    "UTF-16 without a mark": CLEAN.encode("utf-16-le"),
    "UTF-32": CLEAN.encode("utf-32"),
    "UTF-16 BE without a mark": CLEAN.encode("utf-16-be"),
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "CR": CLEAN.replace("\n", "\r").encode(),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_source_saved_in_any_way_gives_the_clean_files_result(pool, tmp_path, how):
    path = tmp_path / "mes noyaux" / "é t.cu"
    path.parent.mkdir()
    path.write_bytes(SAVED[how])
    expected = outputs(direct(CLEAN))
    assert outputs(pool.compile(Job.from_file(path))) == outputs(direct(CLEAN, name=str(path)))
    assert outputs(pool.compile(SAVED[how])) == expected
    assert outputs(pool.compile('#include "a.h"', headers={"a.h": SAVED[how]})) == expected


@pytest.mark.release
def test_bytes_that_are_not_utf_8_reach_nvrtc_unchanged(pool, tmp_path):
    data = b'// caf\xe9\nstatic_assert(sizeof("\xc3\xa9") == 3, "");\n__device__ char text[] = "\xe9";'
    (tmp_path / "k.cu").write_bytes(data)
    expected = outputs(direct(data))
    assert expected[0] and outputs(pool.compile(data)) == expected
    assert outputs(pool.compile(Job.from_file(tmp_path / "k.cu", name="kernel.cu"))) == expected
    assert outputs(pool.compile('#include "a.h"', headers={"a.h": data})) == expected


def test_a_file_finds_includes_beside_it_before_those_in_the_working_directory(pool, tmp_path, monkeypatch):
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    folder.mkdir()
    (folder / "k.cu").write_text('#include "a.h"\nBESIDE')
    (folder / "a.h").write_text("#define BESIDE\n")
    monkeypatch.chdir(tmp_path)
    assert pool.compile(Job.from_file(f"{folder.name}/k.cu", name="other.cu")).log == ""
    (tmp_path / "a.h").write_text("#error the wrong one\n")
    job = Job.from_file(f"{folder.name}/k.cu")
    monkeypatch.chdir("/")
    assert pool.compile(job).log == ""


@pytest.mark.parametrize("fields", [{"include_dirs": ["inc"]}, {"options": ["-Iinc"]}, {"options": ["-I", "inc"]}])
def test_relative_paths_follow_the_directory_at_submission(make_pool, tmp_path, monkeypatch, fields):
    pool, futures = make_pool(), []
    with pool.paused():
        for number in range(2):
            (tmp_path / f"{number}/inc").mkdir(parents=True)
            (tmp_path / f"{number}/inc/a.h").write_text(tiny(number))
            monkeypatch.chdir(tmp_path / str(number))
            futures.append(pool.submit("#include <a.h>", **fields))
        monkeypatch.chdir("/")
    assert [list(future.result().kernels) for future in futures] == [["k0"], ["k1"]]


def test_a_log_that_is_not_utf_8_stays_readable(pool, tmp_path):
    (tmp_path / "old.h").write_bytes("nonsense; // café\n".encode("latin-1"))
    with pytest.raises(CompileError, match=r"(?s)// café.*// naïve"):
        pool.compile("#include <old.h>\nmore nonsense; // naïve", include_dirs=[tmp_path])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"source": "int a;\n\0"}, "NUL on line 2"),
        ({"headers": {"a.h": b"\0"}}, "'a.h' has a NUL"),
        ({"headers": {"a\0.h": ""}}, "NUL"),
        ({"options": ["-DA\0"]}, "NUL"),
        ({"defines": {"A": "\0"}}, "NUL"),
        ({"name": "a\0"}, "NUL"),
        ({"name_expressions": ["\0"]}, "NUL"),
        ({"include_dirs": ["\0"]}, "NUL"),
        ({"source": "\ud800"}, "not valid Unicode"),
        ({"options": ["-DA=\ud800"]}, "not valid Unicode"),
        ({"source": Path("k.cu")}, "Job.from_file"),
        ({"options": Options}, "must be a sequence"),
        ({"options": "-G -w"}, r"not one string.*\['-G', '-w'\]"),
        ({"name_expressions": "k<1>"}, "must be a sequence"),
        ({"defines": ["A=1"]}, "must be a mapping"),
        ({"defines": {"A=1": 2}}, "not a macro's name"),
        ({"arch": "sm_20"}, "cannot compile for sm_20. It has .*sm_80, .*sm_90"),
        ({"arch": "ampere"}, "not an architecture"),
        ({"arch": 80, "options": ["-arch", "sm_90"]}, "sm_80 and sm_90 disagree"),
        ({"options": ["-arch=sm_80", "--gpu-architecture=compute_80"]}, "disagree"),
        ({"timeout": -1}, "positive"),
        ({"define": {}}, "no field 'define'"),
    ],
)
def test_a_bad_job_is_told_its_cause(pool, fields, message):
    fields = dict(fields)
    with pytest.raises(ConfigError, match=message):
        pool.compile(fields.pop("source", tiny(0)), **fields)


@pytest.mark.parametrize("arch", [80, "8.0", "80", "SM_80", "sm80", " sm_80 "])
def test_spellings_of_an_architecture(pool, arch):
    assert pool.compile("", arch=arch, options=["-arch=sm_80"]).arch == "sm_80"


def test_no_architecture_and_no_gpu(make_pool, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(ConfigError, match=r"no GPU.*arch='sm_90'"):
        make_pool(arch=None).compile(tiny(0))
    assert devices.driver() is devices.driver()


@pytest.mark.release
def test_obscure_compile_errors_get_a_hint(pool, tmp_path):
    (tmp_path / "marked.h").write_bytes(codecs.BOM_UTF8 + b"#pragma once\n")
    for source, fields, hint in (
        ("#include <stdint.h>", {}, "<stdint.h> is a standard header.*std_headers=True"),
        ("#include <iostream>", {}, "no stand-in"),
        ("#include <b.h>", {"headers": {"lib/b.h": ""}}, "'lib/b.h' is meant"),
        ("int f() { return 1; }", {}, "add the flag -default-device"),
        ("#include <marked.h>", {"include_dirs": [tmp_path]}, "byte-order mark"),
        ("", {"options": ["-G -w"]}, "for one flag"),
    ):
        with pytest.raises(CompileError, match=hint):
            pool.compile(source, **fields)


def test_headers_of_another_major_version_are_named(pool, tmp_path):
    (tmp_path / "cuda_runtime_api.h").write_text("#define CUDART_VERSION 14020\n")
    (tmp_path / "cuda_fp8.h").write_text("__a_builtin_from_the_future x;\n")
    with pytest.raises(ConfigError, match=r"from CUDA 14\.2, but the library is NVRTC 1[23]"):
        pool.compile("#include <cuda_fp8.h>", include_dirs=[tmp_path])
