"""Reads configurations from CSV, JSON, JSON Lines or a report, a piece at a time. Values stay as they were typed."""

import csv
import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from statistics import mode
from typing import Any, TextIO, get_args

from .. import ConfigError
from .._base.text import macro_text
from .._model.errors import Status
from . import _report
from ._row import is_report, parameter_columns
from ._scratch import Scratch
from ._text import INVISIBLE, as_in_cpp, open_text

NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)

_DELIMITERS = ",;\t|"
_HEAD_ROWS = 50  # in which the header must be
_CHUNK = 1 << 16
_LONGEST_OBJECT = 1 << 20
# The surrogates here and below are a no-break space and an apostrophe as Windows saves them.
# What a spreadsheet makes of 1.5 or 1024 in many languages. A compiler would see two expressions, and take the last.
_LOCAL_NUMBER = re.compile(
    r"[-+]?\d+(?:[.,]\d+)*(?:[,\s\u2019\udca0\udc92]\d+)+(?:[.,]\d+)*(?:[eE][-+]?\d+)?f?|\d+(?:\.\d{3}){2,}"
)

_LOCAL_TRUTH = ("WAHR", "FALSCH", "VRAI", "FAUX", "VERDADERO", "VERDADEIRO", "VERO", "FALSO", "WAAR", "ONWAAR")
_LITERAL = re.compile(r"[-+.]*\d[\w.,+-]*|true|false", re.IGNORECASE)
_TYPE = re.compile(r"(?:(?:unsigned|signed|short|long|bool|char|int|float|double|half)\b ?)+")

Numbered = Iterator[tuple[int, dict[str, str], bool]]  # a line, its configuration, and whether it is a report's row


def read_configs(path: Path) -> Iterator[dict[str, str]]:
    """Every configuration has the same names. A fault is a `ConfigError` that names its line."""
    names, seen = None, Scratch()
    try:
        with open_text(path, "" if path.suffix.lower() == ".csv" else None) as file:
            start = file.read(_CHUNK).lstrip()[:1]
            file.seek(0)
            is_json = path.suffix.lower() in (".json", ".jsonl", ".ndjson") or start in ("[", "{")
            rows = _page(path) if path.suffix.lower() == ".html" else _json(file) if is_json else _csv(file)
            for line, config, from_report in rows:
                names = names or list(config)
                if config.keys() != set(names):
                    raise _Fault(
                        line, f"it has {', '.join(config)}, but the first configuration has {', '.join(names)}"
                    )
                # A report has a configuration once for each architecture.
                if not from_report or seen.add(json.dumps(config, sort_keys=True)):
                    yield {name: config[name] for name in names}
    except _Fault as fault:
        raise ConfigError(f"{path}, line {fault.args[0]}: {fault.args[1]}") from None
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    if names is None:
        raise ConfigError(f"{path} holds no configurations")


class _Fault(Exception):
    """A line's number, and what is wrong with it."""


def _rows(file: TextIO, delimiter: str, from_report: bool = False) -> Iterator[tuple[int, list[str]]]:
    """In a report, an apostrophe marks a cell that is meant just as it stands."""
    file.seek(0)
    reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell if from_report and cell[:1] == "'" else _trimmed(cell) for cell in row]
            if any(cells) and not re.match(r"#(\s|$)|sep=", cells[0]):
                yield reader.line_num, cells
    except csv.Error as error:
        raise _Fault(reader.line_num, f"this is not CSV ({error}): save it as CSV, JSON or JSON Lines") from None


def _trimmed(cell: str) -> str:
    return cell.strip().strip(INVISIBLE)


def _csv(file: TextIO) -> Numbered:
    heads = {delimiter: list(islice(_rows(file, delimiter), _HEAD_ROWS)) for delimiter in _DELIMITERS}
    if not heads[","]:
        return
    headers = {delimiter: _header(head) for delimiter, head in heads.items()}
    # The right delimiter gives the widest row of names; failing that, the widest row, for the sake of the message.
    delimiter = max(headers, key=lambda each: (_are_names(headers[each][1]), _width(headers[each][1])))
    first, names = headers[delimiter]
    wanted = parameter_columns(names) if (from_report := is_report(names)) else {name: name for name in names}
    wanted.pop("", None)
    if not from_report:
        _check_header(first, names, [row for row in heads[delimiter] if row[0] > first and row[1] != names])

    for line, cells in _rows(file, delimiter, from_report):
        if line <= first or cells == names:  # the header is repeated where files have been joined
            continue
        if any(cell for index, cell in enumerate(cells) if index >= len(names) or not names[index]):
            raise _Fault(line, f"it has a value in a column that line {first} gives no name")
        row = dict(zip(names, cells, strict=False))
        config = {name: row.get(column, "") for column, name in wanted.items()}
        if not (from_report and delimiter == "," and _is_as_written(row)):
            for name, value in config.items():
                _check_value(line, name, value)
        mark = "'" * from_report
        yield line, {name: as_in_cpp(each).removeprefix(mark) for name, each in config.items()}, from_report


def _is_as_written(row: dict[str, str]) -> bool:
    """Whether a report's row has the values that a sweep was given, and no spreadsheet's decimal commas."""
    return row.get("status") in get_args(Status) and "," not in row.get("seconds", "")


def _check_value(line: int, name: str, value: str) -> None:
    if not value:
        raise _Fault(line, f"it has no value for {name}")
    if re.search("[\r\n\0]", value):
        raise _Fault(line, f"the value of {name} spans lines or holds a NUL: is a quote left open?")
    if _LOCAL_NUMBER.fullmatch(value):
        raise _Fault(line, f"{name} is {value!r}: write numbers as C does, such as 1.5 or 1024")
    if value in _LOCAL_TRUTH:
        raise _Fault(line, f"{name} is {value}, a spreadsheet's word for true or false: write 1 or 0")


def _header(head: list[tuple[int, list[str]]]) -> tuple[int, list[str]]:
    """The first row that is as wide as most rows after the first. Narrower rows above it are titles."""
    widths = [_width(cells) for _, cells in head]
    table = mode(widths[1:] or widths or [0])
    return next((row for row in head if _width(row[1]) >= table), (1, []))


def _check_header(line: int, names: list[str], below: list[tuple[int, list[str]]]) -> None:
    for name in filter(None, names):
        if not NAME.fullmatch(name) or _TYPE.fullmatch(name) or _LITERAL.fullmatch(name):
            cure = "the first row must name the parameters, and a title must go or begin with '# '"
            raise _Fault(line, f"{name!r:.60} cannot be a macro's name: {cure}")
        if names.count(name) > 1:
            raise _Fault(line, f"two columns are named {name}")
    if len(below) < 2 or not _are_names(below[0][1]):
        return
    # A title can look just like a header. The sign of it is a second row of names, above values of another sort.
    for name, *values in zip(*(cells for _, cells in below), strict=False):
        sort = _TYPE if name.isupper() and all(map(_TYPE.fullmatch, values)) else _LITERAL
        if not sort.fullmatch(name) and all(map(sort.fullmatch, values)):
            cure = "remove the title or, if there is none, move that line further down"
            raise _Fault(line, f"either this line or line {below[0][0]} could name the parameters: {cure}")


def _width(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _are_names(cells: list[str]) -> bool:
    return any(cells) and all(NAME.fullmatch(cell.removeprefix("param.")) for cell in cells if cell)


def _json(file: TextIO) -> Numbered:
    """Objects one after another, whether in an array or on lines of their own."""
    decoder = json.JSONDecoder(parse_float=str, parse_int=str, object_pairs_hook=list)
    gap = re.compile(r"[\s,\[\]\ufeff]*")
    text, position, line, depth = "", 0, 1, 0
    while True:
        if len(text) - position < _LONGEST_OBJECT:
            more = file.read(2 * _LONGEST_OBJECT)
            text, position = (text[position:] + more, 0) if more else (text, position)
        between = gap.match(text, position)[0]  # type: ignore[index]
        line, depth = line + between.count("\n"), depth + between.count("[") - between.count("]")
        if (position := position + len(between)) == len(text):
            if more:
                continue
            if depth:
                raise _Fault(line, "the array is not closed: is the file cut short?")
            return
        if text[position] != "{":
            raise _Fault(line, 'each configuration must be an object, such as {"TILE": 16}')
        try:
            pairs, end = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise _Fault(line + text.count("\n", position, error.pos), f"this is not JSON ({error.msg})") from None
        if is_report(record := dict(pairs)):
            yield line, _parameters_in(record), True
        else:
            yield line, _config(line, pairs), False
        line, position = line + text.count("\n", position, end), end


def _page(path: Path) -> Numbered:
    for number, record in enumerate(_report.read(path), 1):
        yield number, _parameters_in(record), True


def _parameters_in(record: _report.Record) -> dict[str, str]:
    return {name: macro_text(record[column]) for column, name in parameter_columns(record).items()}


def _config(line: int, pairs: list[tuple[str, Any]]) -> dict[str, str]:
    config = {}
    for name, value in pairs:
        if not NAME.fullmatch(name) or name in config:
            raise _Fault(line, f"{name!r} is there twice, or cannot be a macro's name")
        if not isinstance(value, (str, bool)):
            raise _Fault(line, f"the value of {name} must be a number, a string, true or false")
        config[name] = str(int(value)) if isinstance(value, bool) else as_in_cpp(value)
    if not config:
        raise _Fault(line, "the configuration is empty")
    return config
