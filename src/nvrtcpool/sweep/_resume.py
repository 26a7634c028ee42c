"""What one run of a sweep leaves for the next: its report, and the failures that `keep` left out of the report."""

import json
import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from .. import ConfigError
from .._base.output import Output
from . import _report
from ._row import COLUMNS, Row, as_record, column_of, parameter_columns
from ._scratch import Scratch

_FAILED = ("error", "crash", "timeout", "memory")


class Records(ExitStack):
    """Writes a sweep's rows. An earlier report stays as it is until `publish` is called."""

    def __init__(self, report: Path, title: str, names: Sequence[str]) -> None:
        super().__init__()
        self._report, self._title, self._params = report, title, list(map(column_of, names))
        self._writers: dict[Path, _report.Writer] = {}
        self._outputs: list[Output] = []
        self._is_published = False
        # A read-only file is best heard of at the first row.
        self._may_be_a_header = os.access(report, os.W_OK) and _report.holds_something_else(report)
        report.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as undo:
            undo.push(self)
            self._open(report)
            if not report.is_file():  # there is nothing to lose
                self.publish()
            undo.pop_all()

    def write(self, row: Row, *, is_kept: bool) -> None:
        if is_kept or row.status in _FAILED:
            path = self._report if is_kept else left_out_of(self._report)
            (self._writers.get(path) or self._open(path))(as_record(row))

    def publish(self) -> None:
        """Replaces the earlier files. From then on, each row is in its file as soon as it is written."""
        if not self._is_published:
            for output in self._outputs:
                output.publish()
            if left_out_of(self._report) not in self._writers:
                left_out_of(self._report).unlink(missing_ok=True)
            self._is_published = True

    def publish_early(self) -> None:
        """Publishes before every job has been compiled, unless one of the rest may read the file as a header."""
        if not self._may_be_a_header:
            self.publish()

    def _open(self, path: Path) -> _report.Writer:
        self._outputs.append(output := self.enter_context(Output(path)))
        writing = _report.writing(output, _report.format_of(path), self._title, self._params, COLUMNS)
        self._writers[path] = self.enter_context(writing)
        if self._is_published:
            output.publish()
        return self._writers[path]


class EarlierFailures:
    def __init__(self, report: Path, names: Collection[str]) -> None:
        self._records = Scratch()
        for path in filter(Path.exists, (report, left_out_of(report))):
            for record in _report.read(path):
                columns = parameter_columns(record)
                if set(columns.values()) != set(names):
                    raise ConfigError(
                        f"{path} is not a report of these parameters, so it cannot be resumed: name another"
                    )
                config = {name: record.pop(column) for column, name in columns.items()}
                if record.get("status") in _FAILED:
                    self._records.add(key_of(config, record.get("arch")), json.dumps(record))

    def find(self, config: Mapping[str, str], arch: str) -> Row | None:
        """Its fingerprint is None only if the report is of the first release, which had none."""
        if (found := self._records.get(key_of(config, arch))) is None:
            return None
        record = json.loads(found)
        return Row(
            params=config,
            arch=arch,
            status=record["status"],
            seconds=float(record.get("seconds") or 0),
            file=record.get("file") or None,
            message=record.get("message"),
            warnings=tuple(filter(None, (record.get("warnings") or "").split(" | "))),
            fingerprint=(record["fingerprint"] or "") if "fingerprint" in record else None,
            resumed=True,
        )


def left_out_of(report: Path) -> Path:
    return report.with_name(f"{report.name}.failures.jsonl")


def key_of(config: Mapping[str, str], arch: object) -> str:
    return json.dumps([arch, sorted(config.items())])
