"""Which remainders a fork refuses, by their text alone. test_checkpoint_bytes.py shows the same on NVRTC."""

import os

import pytest

from nvrtcpool._resolve.outline import Outline, outline_of
from nvrtcpool_worker.common import remainder, wire
from support import COSTLY, direct


def request(text="", name="k.cu", flags=()):
    return wire.Compile(os.fsencode(f'#include "a.h"\n{text}'), name, {}, (), tuple(flags), (), "/")


@pytest.mark.parametrize(
    ("job", "why"),
    [
        (request("int a = __INCLUDE_LEVEL__;"), "reads __INCLUDE_LEVEL__"),
        (request("int a;\n%:include H\n"), "line 3 has a digraph"),
        (request('\n# 1 "b.h" 1\nint a;\n'), "line 3 has a line marker"),
        (request("f(\n#include H\n);"), "line 3 has an include whose file is not written out"),
        (request('#if __has_include("beside.h")\n#endif\n'), "line 2 has a __has_include without angle brackets"),
        (request("int a;\n// \\"), "line 3 has a backslash at the very end"),
        (request("(3)\nint a;"), "line 2 has an opening parenthesis"),
        (request("// \udcff\nint lost;\n"), "line 2 has the byte 0xFF"),
        (request(flags=["--diag-error=177"]), "makes errors of the warnings"),
        (request(flags=["-Werror=all-warnings"]), "makes errors of the warnings"),
        (request(name='a"b\\c.cu'), "cannot be written in a #line"),
    ],
)
def test_a_job_that_could_tell_gets_no_checkpoint(job, why):
    assert isinstance(reason := outline_of(job, "library"), str) and why in reason


def test_an_ordinary_job_gets_one():
    job = request("#if __has_include(<b.h>)\nint a = f(3);\n#endif\n", flags=["--diag-error=9"])
    assert isinstance(outline_of(job, "library"), Outline)


@pytest.mark.parametrize(
    ("text", "why"),
    [
        (b"#define LEVEL __INCLUDE_LEVEL__", "a.h reads __INCLUDE_LEVEL__"),
        (b'#define HAS __has_include("beside.h")', "a.h has a macro that looks for a file beside the source"),
        (b"#pragma nv_diag_error 177", "a.h may make errors of the warnings that a checkpoint lacks"),
        (b'#pragma nv_diag_suppress 177\n#if __has_include("beside.h")\n#endif', None),
    ],
)
def test_a_header_that_could_tell_is_named(text, why):
    assert remainder.header_obstacle({"a.h": text}) == why


@pytest.mark.parametrize(
    ("source", "differs"),
    [("#if 0\n", True), ("/* ", True), (f"{COSTLY.strip()} more", True), ("nonsense", False), ("#warning only", False)],
)
def test_a_log_that_tells_of_an_open_end_or_quotes_a_full_path_is_not_trusted(source, differs):
    assert remainder.log_differs(direct(source).log) == differs


@pytest.mark.parametrize(
    ("text", "is_readable"),
    [
        ('#include "cfg.h"', True),
        ('# /* tuned */ include "cfg.h"', True),
        ('# \\\n include "cfg.h"', True),
        ('#\finclude "cfg.h"', False),
        ('#include "cfg.h" more', True),  # the log's warning then quotes that path
        ('#include <cfg.h>\n__device__ char s[] = R\\\n"(\n#include "cfg.h"\n)";', False),
    ],
)
def test_a_header_beside_the_source_gets_its_full_path(tmp_path, text, is_readable):
    def anchored(name, *flags):
        return remainder.anchored(request(name=f"{tmp_path}/{name}", flags=flags), whole)

    (tmp_path / "cfg.h").touch()
    whole = f"#if 1\n{text}\n#endif\n".encode()
    assert anchored("k.cu") == (whole.replace(b"cfg.h", bytes(tmp_path / "cfg.h")) if is_readable else None)
    assert anchored("k.cu", "--no-source-include") == anchored("elsewhere/k.cu") == whole
    assert anchored("/k.cu") is None
