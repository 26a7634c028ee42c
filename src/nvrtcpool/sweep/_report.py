"""Reports, written a row at a time and read back for resuming."""

import csv
import html
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TextIO

from .. import ConfigError
from .._base.output import Output
from ._row import is_report
from ._text import INVISIBLE, open_text

Record = dict[str, Any]
Writer = Callable[[Record], None]

_FORMATS = (".csv", ".jsonl", ".html")
_ROWS_BEGIN = '<script id="rows" type="application/x-ndjson">\n'
# A spreadsheet takes these for the start of a formula, unless an apostrophe comes first.
_FORMULA = re.compile(r"\s*[=+\-@]|['\t\r]")
# The apostrophe also tells our own reader that this is no comment, stray space, or spreadsheet's way to write true.
_FRAGILE = re.compile(rf"[\s{INVISIBLE}#]|sep=|.*[\s{INVISIBLE}]\Z|(?!true|false)(?i:true|false)\Z", re.DOTALL)
_UNWRITABLE = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")  # nor could NVRTC be given them
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def format_of(path: Path) -> str:
    if path.suffix.lower() not in _FORMATS:
        raise ConfigError(f"the report's name must end in {', '.join(_FORMATS)}, and {path} does not")
    return path.suffix.lower()


@contextmanager
def writing(output: Output, form: str, title: str, params: Sequence[str], columns: Sequence[str]) -> Iterator[Writer]:
    """Writes a report's head, and yields a function that adds a row. The text is valid however the block is left."""
    write, names = output.write, [*params, *columns]
    if form == ".csv":
        # The module quotes only the line breaks that its terminator has, so it is given both.
        writer = csv.writer(SimpleNamespace(write=lambda line: write(line.removesuffix("\r\n") + "\n")))
        writer.writerow(names)
        yield lambda record: writer.writerow(_cell(record[name]) for name in names)
    elif form == ".jsonl":
        yield lambda record: write(_json_line(record))
    else:
        # The rows come last, so that even a page whose writer was killed has all its code.
        page = Path(__file__).with_name("report.html").read_text("utf-8")
        write(page.replace("{title}", html.escape(title.encode(errors="replace").decode())) + _ROWS_BEGIN)
        write(_json_line({"params": params, "columns": columns}))
        try:
            yield lambda record: write(_json_line([record[name] for name in names]))
        finally:
            write("</script>\n")


def read(path: Path) -> Iterator[Record]:
    """A line that was cut short is passed over."""
    form = format_of(path)
    with open_text(path, "" if form == ".csv" else None) as file:
        if form == ".csv":
            for row in csv.DictReader(file):
                if None not in row and None not in row.values():
                    yield {name: cell.removeprefix("'") for name, cell in row.items()}
        elif form == ".jsonl":
            yield from (value for value in _json_lines(file) if isinstance(value, dict))
        elif _ROWS_BEGIN in file:  # which leaves the file just after that line
            values = _json_lines(file)
            head: Record = next(values, {"params": [], "columns": []})
            yield from (dict(zip(head["params"] + head["columns"], cells, strict=False)) for cells in values)


def holds_something_else(path: Path) -> bool:
    """Whether the file in a report's place is neither empty nor a report. A spreadsheet's copy is a report too."""
    if not (path.is_file() and path.stat().st_size):
        return False
    with suppress(UnicodeError), open_text(path) as file:  # it need not even be text
        return not any(line == _ROWS_BEGIN or is_report(re.split(r'[,;\t"\n]', line)) for line in file)
    return True


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str):
        return value
    is_marked = _FRAGILE.match(value) or (_FORMULA.match(value) and not _NUMBER.fullmatch(value))
    return "'" * bool(is_marked) + _UNWRITABLE.sub("?", value)


def _json_line(value: object) -> str:
    return json.dumps(value).replace("<", "\\u003c") + "\n"  # so that no text can end the page's script


def _json_lines(file: TextIO) -> Iterator[Any]:
    for line in file:
        try:
            yield json.loads(line)
        except ValueError:
            continue
