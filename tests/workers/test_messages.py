"""The reader of logs, on texts that no compiler need have written. tests/pool/test_diagnostics.py has real logs."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nvrtcpool import Binary, CompileError, Diagnostic
from nvrtcpool_worker.common import messages

PIECES = [
    *("k.cu(1): error: wrong", "a (b).h(2): warning #177-D: unused", "k.cu(3): note #1-D: see", "  int x;", "      ^"),
    *("          detected during:", '            instantiation of "f"', "", " ", "ptxas info    : 0 bytes gmem"),
    *("ptxas application ptx input, line 9; error   : bad", "ptxas fatal   : Ptx assembly aborted due to errors"),
    *("error   : Undefined", "ERROR 9: finish"),
    *("nvJitLink time: 1.1", "INFO: made", '1 error detected in the compilation of "k.cu".'),
    *("__nv_name_map(1): error: no", f"k.cu({'9' * 5000}): error: far", "k.cu(\N{ARABIC-INDIC DIGIT ONE}): error: x"),
]
ANY_LINE = st.sampled_from(PIECES) | st.text(st.characters(exclude_characters="\n"), max_size=12)


def diagnostics(log):
    return CompileError("failed", log=log).diagnostics


@settings(max_examples=500, deadline=None, database=None, derandomize=True)
@given(st.lists(ANY_LINE, max_size=8), st.lists(ANY_LINE, max_size=8))
def test_a_line_that_is_not_understood_is_kept_wherever_it_stands(before, after):
    found = diagnostics("\n".join([*before, "Something new happened", *after]))
    assert any("Something new happened" in text for each in found for text in (each.message, *each.notes))


def test_such_a_line_is_a_remark_of_the_stage_before_it():
    assert Binary(arch="sm_90", log="Hello\nptxas warning : careful\nGoodbye\n").diagnostics == (
        Diagnostic(severity="remark", stage="frontend", message="Hello"),
        Diagnostic(severity="warning", stage="assembler", message="careful"),
        Diagnostic(severity="remark", stage="assembler", message="Goodbye"),
    )
    assert diagnostics("") == diagnostics("\n \n") == ()


@pytest.mark.parametrize(
    "piece", ["(1", "(1): ", "1 error and ", "ptxas <", " ", "a: link ", "k.cu(1): error: x\n", "  x\n  ^\n", "error "]
)
def test_a_log_of_the_largest_size_is_read_in_the_time_of_a_test(piece):
    """A reader whose time grew as the square would take hours."""
    assert len(diagnostics(f"k.cu(1): error: first\n\nremark: {piece * (2**19 // len(piece))}")) >= 2
    assert diagnostics(f"1 error and {piece * (2**19 // len(piece))}")


@pytest.mark.parametrize(
    ("log", "is_ordinary"),
    [
        ('k.cu(1): error: identifier "x" is undefined', True),
        ('At end of source: error: expected a "}"', True),
        ('k.cu(1): catastrophic error: cannot open source file "a.h"', True),
        ("ptxas error   : Entry function 'k' uses too much shared data", True),
        ("", False),
        ("k.cu(1): warning #177-D: unused", False),
        ('k.cu(1): catastrophic error: cannot open source file "a.h": Too many open files', False),
        ("k.cu(1): catastrophic error: out of memory", False),
        ("k.cu(1): error: wrong\nk.cu(2): internal error: assertion failed", False),
        ("LLVM ERROR: out of memory", False),
        ("ptxas fatal   : Memory allocation failure", False),
        ("Command-line error: invalid option", False),
    ],
)
def test_only_a_fault_of_the_code_is_an_ordinary_failure(log, is_ordinary):
    assert messages.is_ordinary_failure(log) == is_ordinary
