import enum
import itertools
import json
import tracemalloc

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from nvrtcpool import ConfigError
from nvrtcpool._base.text import macro_text
from nvrtcpool.sweep import Row, Space
from nvrtcpool.sweep._resume import EarlierFailures, Records
from nvrtcpool.sweep._row import COLUMNS

CLEAN = "TILE,SCALE,T\n16,1.0f,float\n007,-2e3,unsigned int\n"
EXPECTED = [{"TILE": "16", "SCALE": "1.0f", "T": "float"}, {"TILE": "007", "SCALE": "-2e3", "T": "unsigned int"}]


def configs(tmp_path, contents, name="configs.csv"):
    (tmp_path / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
    return list(Space(configs=tmp_path / name))


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("16, 1.0f,007", ["16", "1.0f", "007"]),
        ("1..3,8", ["1", "2", "3", "8"]),
        ("32..100:32", ["32", "64", "96"]),
        ("16..128*2", ["16", "32", "64", "128"]),
        ("pair<int,float>,f(1,2),1<<4", ["pair<int,float>", "f(1,2)", "1<<4"]),
        ([True, 2.5], ["1", "2.5"]),
    ],
)
def test_lists_and_ranges(text, values):
    assert [config["N"] for config in Space({"N": text})] == values


@pytest.mark.parametrize(
    "params", [{"N": "1,,2"}, {"N": "8..1"}, {"N": "0..8*2"}, {"N": "1:8"}, {"N": []}, {"a-b": "1"}]
)
def test_bad_parameters(params):
    with pytest.raises(ConfigError):
        Space(params)


def test_a_huge_space_is_never_unrolled():
    space = Space({"A": "1..1000000000000", "B": range(10**12)}, configs=[{"C": 1}], where="B % 2")
    assert list(itertools.islice(space, 2)) == [{"C": "1", "A": "1", "B": "1"}, {"C": "1", "A": "1", "B": "3"}]


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ("N * 2 <= 16", "1.5f 010"),
        ("2 < N <= 16 and T == 'float'", "010 0x10"),
        ("N > 8 && !(N == 32) || N < 2", "1.5f 0x10"),
        ("max(N, 16) in (32, 64)", "32u"),
        ("N != 1.5 and N & (1 << 4)", "0x10"),
    ],
)
def test_where_reads_values_as_the_compiler_does(where, kept):
    assert [config["N"] for config in Space({"N": "1.5f,010,0x10,32u", "T": "float"}, where=where)] == kept.split()


@pytest.mark.parametrize(
    "where",
    [
        "__import__('os')",
        "N.real",
        "[x for x in (1,)]",
        "M > 1",
        "N >",
        "~N",
        "!N in (1, 2)",
        "N / 0",
        "9 ** 9 ** 9",
        "1 << 10 ** 9",
        "T * 10 ** 9",
        "(" * 500,
    ],
)
def test_where_runs_no_code_and_explains_itself(where):
    with pytest.raises(ConfigError, match="the condition"):
        list(Space({"N": "1", "T": "float"}, where=where))


SAVED = {
    "BOM": "\ufeff" + CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs in UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "empty rows": "\n,,\n" + CLEAN.replace("\n", "\n,,\n\n"),
    "spaces": CLEAN.replace(",", " , ").replace("\n", "\xa0\n"),
    "a title": "Tuning, second try\n" + CLEAN,
    "a padded title of one word": "Configurations;;\n;;\n" + CLEAN.replace(",", ";"),
    "a title in Latin-1": ("Réglages\n" + CLEAN).encode("latin-1"),
    "no-break spaces in Latin-1": CLEAN.replace("\n", "\xa0\n").encode("latin-1"),
    "a separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "quotes": "\n".join(",".join(f'"{cell}"' for cell in line.split(",")) for line in CLEAN.splitlines()),
    "empty columns": "\n".join(f",{line}," for line in CLEAN.splitlines()),
}


@pytest.mark.parametrize("how", SAVED)
def test_csv_as_spreadsheets_save_it(tmp_path, how):
    assert configs(tmp_path, SAVED[how]) == EXPECTED


@pytest.mark.parametrize("layout", ["[{}, {}]", "{}\n\n{}\n", "\ufeff[\r\n{},\r\n{}\r\n]"])
def test_json_keeps_numbers_as_typed(tmp_path, layout):
    text = layout.format('{"A": 1.50, "B": true}', '{"B": "007", "A": 1e3}')
    assert configs(tmp_path, text, "configs.json") == [{"A": "1.50", "B": "1"}, {"A": "1e3", "B": "007"}]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("A;B\n1;2\n1;0,5\n", "line 3: B is '0,5'"),
        ('A,B\n"1,024",2\n', "line 2: A is '1,024'"),
        (b"A;B\n1\xa0024;2\n", "line 2: A is .*write numbers as C does"),
        ("A,B\n1,2\n3\n", "line 3: it has no value for B"),
        ("A,B\n1,2\n1,2,3\n", "line 3: it has a value in a column"),
        ("1,2\n3,4\n", "line 1: '1' cannot be a macro's name"),
        ("1,2\nfloat,half\n", "line 1: '1' cannot be a macro's name"),
        ("Tile size,B\n1,2\n", "line 1: 'Tile size'"),
        ("A,A\n1,2\n", "line 1: two columns"),
        ("Title\nTILE\n16\n32\n", "line 1: either this line or line 2"),
        ("Sweep,Notes\nTILE,FAST\n16,1\n32,0\n", "line 1: either this line or line 2"),
        ("Sweep,Notes\nIN,OUT\nfloat,int\n", "line 1: either this line or line 2"),
        ("IN TYPE,OUT TYPE\nfloat,int\ndouble,int\n", "line 1: 'IN TYPE' cannot"),
        ("float,int\ndouble,int\n", "line 1: 'float' cannot"),
        ("FAST\nWAHR\nFALSCH\n", "line 2: FAST is WAHR"),
        ('A,B\n1,"2\n3,4\n', "line 3: .*quote left open"),
        ("A,B\n", "no configurations"),
        ('{"A": 1}\n{"B": 1}\n', "line 2: it has B, but the first"),
        ('[{"A": 1},\n {"A": null}]', "line 2: the value of A"),
        ('[{"A": 1},\n {"A": 007}]', "line 2: this is not JSON"),
        ('[{"A": 1},\n', "line 2: the array is not closed"),
    ],
)
def test_what_is_unclear_names_its_line(tmp_path, text, message):
    with pytest.raises(ConfigError, match=message):
        configs(tmp_path, text)


def test_a_long_file_is_read_a_piece_at_a_time(tmp_path):
    (tmp_path / "many.json").write_text(json.dumps([{"N": n, "PADDING": "x" * 10_000} for n in range(3000)]))
    tracemalloc.start()
    try:
        assert sum(int(config["N"]) for config in Space(configs=tmp_path / "many.json")) == sum(range(3000))
        assert tracemalloc.get_traced_memory()[1] < (tmp_path / "many.json").stat().st_size / 2
    finally:
        tracemalloc.stop()


def test_values_become_the_text_that_defines_would_give():
    values = [True, b"float", 1.5, enum.IntEnum("Tile", {"SMALL": 16}).SMALL]
    texts = [config["N"] for config in Space({"N": values})]
    assert texts == ["1", "float", "1.5", "16"] == list(map(macro_text, values))


@pytest.mark.parametrize("words", ["true false", "TRUE FALSE", "True False"])
def test_truth_in_any_letter_case(tmp_path, words):
    expected = [{"FAST": "true"}, {"FAST": "false"}]
    assert configs(tmp_path, "\n".join(["FAST", *words.split()])) == expected
    assert configs(tmp_path, json.dumps([{"FAST": word} for word in words.split()])) == expected
    assert list(Space({"FAST": words.replace(" ", ",")})) == expected


@pytest.mark.parametrize("values", [["float", "unsigned int"], ["Pixel", "float", "pair<int>"], ["ROWS", "COLUMNS"]])
def test_one_column_of_words(tmp_path, values):
    assert configs(tmp_path, "\n".join(["ELEM", *values])) == [{"ELEM": value} for value in values]


def test_counting_tries_only_what_the_condition_uses():
    space = Space(
        {"A": range(10**20), "B": "1..10"}, configs=[{"C": 1}, {"C": 2}], where="B * C <= N", constants={"N": 4}
    )
    assert (space.count(), space.count(effort=19)) == (6 * 10**20, None)
    assert space.estimate(10_000) == pytest.approx(6e20, rel=0.1)


def test_a_sample_is_even_repeatable_and_within_the_space():
    huge = Space({"A": range(10**15), "B": "1,2,8..9"}, templates={"T": "float"}, where="A % 7 == 0")
    drawn = list(huge.sample(400, seed=1))
    assert drawn == list(huge.sample(400, seed=1)) != list(huge.sample(400, seed=2))
    assert len({config["A"] for config in drawn if int(config["A"]) % 7 == 0}) == 400
    assert all(60 < sum(config["B"] == value for config in drawn) < 140 for value in "1289")
    assert huge.sample(1).templates == ("T",)
    assert sorted(config["N"] for config in Space({"N": "1..9"}, where="N > 6").sample(5)) == ["7", "8", "9"]


@pytest.mark.parametrize(
    "where",
    [
        "A <= 4, A > 1",
        "A == 1,2",
        "A > 2,5",
        "A in 1,2",
        "A > 1,",
        "[A > 1]",
        "A > 1 and (A < 3, A < 4)",
        "not (A, 1)",
        "A == 1 or 2",
        "A == 2 or 1",
        "T == 'int' or 'float'",
        "T",
        "A > 1 && !T",
        "A == (1, 2)",
        "[1, 2] != A",
    ],
)
def test_a_condition_that_is_no_truth_value_is_refused(where):
    with pytest.raises(ConfigError, match=r"neither true nor false|one value with a list"):
        list(Space({"A": "1..8", "T": "int"}, where=where))


@pytest.mark.parametrize(
    ("where", "count"), [("A % 2", 4), ("!(A & 3) || 0", 2), ("1", 8), ("A in (1, 2)", 2), ("(A, T) == (1, 'int')", 1)]
)
def test_a_number_is_a_truth_value_as_in_c(where, count):
    assert Space({"A": "1..8", "T": "int"}, where=where).count() == count


@pytest.mark.parametrize(
    ("where", "in_c"),
    [
        ("!A == B", lambda a, b: (not a) == b),
        ("!(A == B)", lambda a, b: a != b),
        ("A == !B", lambda a, b: a == (not b)),
        ("!A + B > 1", lambda a, b: (not a) + b > 1),
        ("!!A != B && !B", lambda a, b: bool(a) != b and not b),
        ("not A == B", lambda a, b: a != b),
    ],
)
def test_the_exclamation_mark_binds_as_in_c(where, in_c):
    kept = [(int(config["A"]), int(config["B"])) for config in Space({"A": "0..2", "B": "0..1"}, where=where)]
    assert kept == [(a, b) for a in range(3) for b in range(2) if in_c(a, b)]


AWKWARD = ["32,4", "1 024", "1.000.000", "", "# x", "#", "sep=;", "TRUE", "true", "WAHR", "=1", "-1", "'a'", '"', "A"]
PIECES = st.sampled_from([*AWKWARD, *" \t\r\n,;|\ufeff\u200b\xa0\x1c\u2028"]) | st.characters(
    min_codepoint=1, codec="utf-8"
)
NAMES = st.lists(st.sampled_from(["A", "maxntid", "int", "true", "resumed", *COLUMNS]), unique=True, max_size=4)
VALUES = st.lists(PIECES, max_size=3).map("".join)


@pytest.mark.parametrize("name", ["r.csv", "r.jsonl", "r.html"])
@settings(deadline=None, database=None)
@given(
    configs=NAMES.flatmap(
        lambda names: st.lists(
            st.fixed_dictionaries(dict.fromkeys(names, VALUES)),
            min_size=1,
            unique_by=lambda config: frozenset(config.items()),
        )
    ),
    message=VALUES,
)
@example(configs=[{"maxntid": value} for value in (*AWKWARD, "caf\udce9", "a\rb", "\udca0")], message="long" * 50_000)
def test_whatever_a_report_holds_is_read_back(tmp_path_factory, name, configs, message):
    report, names = tmp_path_factory.getbasetemp() / name, list(configs[0])
    with Records(report, "k.cu", names) as records:
        for config, arch in itertools.product(configs, ["sm_80", "sm_90"]):
            records.write(Row(params=config, arch=arch, status="error", seconds=0.5, message=message), is_kept=True)
    assert list(Space(configs=report)) == configs
    earlier = EarlierFailures(report, names)
    assert all(earlier.find(config, "sm_90").message == message for config in configs)


@pytest.mark.parametrize("line", ['"1,5",sm_90,ok,8,"0,25"', "1,5;sm_90;ok;8;0"])
def test_a_report_that_a_spreadsheet_saved_with_decimal_commas_is_refused(tmp_path, line):
    header = ["A", "arch", "status", "registers", "seconds"]
    (tmp_path / "r.csv").write_text(f"{(';' if ';' in line else ',').join(header)}\n{line}\n")
    with pytest.raises(ConfigError, match="write numbers as C does"):
        Space(configs=tmp_path / "r.csv")


def test_a_report_may_have_its_columns_in_another_order_but_no_row_of_another_kind(tmp_path):
    report = tmp_path / "r.csv"
    report.write_text("fingerprint,warnings,registers,status,arch,B,A\nf1,,8,ok,sm_90,2,1\n")
    assert list(Space(configs=report)) == [{"A": "1", "B": "2"}]
    report.write_text("A,B,arch,status,registers\nbytes,,,,\n1,2,sm_90,ok,8\n")
    with pytest.raises(ConfigError, match="line 2: it has no value for B"):
        Space(configs=report)
