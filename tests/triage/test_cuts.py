"""What the shrinker tries to cut out of a source. test_shrink.py has whole searches."""

import pytest

from nvrtcpool._triage import cuts


def pieces(text, found):
    return [" ".join(text[start:end].strip() for start, end in cut) for cut in found]


def results(text, found):
    return [cuts.squeezed(cuts.without(text, [cut])).strip() for cut in found]


def test_tidying_drops_comments_and_empty_lines_but_spares_literals():
    literals = """s = "// a"; c = '"'; n = 1'000; r = R"x(" /* b */)x";"""
    text = f"\ufeff// gone\r\n\r\n#define A \\\n1\nint/* gone\n*/a;\n{literals} // gone"
    assert cuts.tidied(text) == f"#define A 1\nint a;\n{literals}\n"


def test_cuts_may_overlap_and_never_join_two_words():
    assert cuts.without("one(two)three\nfour\nfive", [((3, 6), (14, 18)), ((4, 8),)]) == "one  three\nfive\n"


@pytest.mark.parametrize(
    ("text", "depth", "expected"),
    [
        (
            "#include <a>\nstruct S { int a; };\nvoid f() { g(); }",
            0,
            ["#include <a>", "struct S { int a; };", "void f() { g(); }"],
        ),
        ("void f() { if (a) { b; } else { c; } for (;;) d; }", 1, ["if (a) { b; } else { c; }", "for (;;) d;"]),
        ("void f() { if (a) { b; } else { c; } }", 2, ["b;", "c;"]),
        ("void f() { a; }", 2, []),
        ("#ifdef A\nint a;\n#else\nint b;\n#endif\nint c;", 0, ["#ifdef A\nint a;\n#else\nint b;\n#endif", "int c;"]),
        ("#ifdef A\nint a;\n#else\nint b;\n#endif\nint c;", 1, ["int a;", "#else", "int b;"]),
        ("""f("; }", ';'); last""", 0, ["""f("; }", ';');""", "last"]),
        ("} a; ) b;", 0, ["} a;", ") b;"]),
    ],
)
def test_statements_at_each_depth(text, depth, expected):
    assert pieces(text, cuts.statements(text, depth)) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a; namespace n { b; }", ["a; b;"]),
        ("x = f(g(y));", ["x = g(y);", "x = f( y);"]),
        ("#if A\nb;\n#endif\n", ["b;"]),
        ("a = b;", []),
    ],
)
def test_a_wrapper_goes_and_its_contents_stay(text, expected):
    assert results(text, cuts.wrappers(text)) == expected


@pytest.mark.parametrize(
    ("text", "length", "expected"),
    [
        ("static int a;", 1, ["static", "int", "a"]),
        ("a = b + 1.5e-3f;", 1, []),
        ("a = b + 1.5e-3f;", 2, ["a =", "= b", "b +", "+ 1.5e-3f"]),
        ("f(a, b);", 2, ["f(a, b)", "a,", ", b"]),
        ("a; b;", 2, []),
    ],
)
def test_a_run_of_tokens_leaves_no_operator_without_its_operands(text, length, expected):
    assert pieces(text, cuts.runs(text, length)) == expected
