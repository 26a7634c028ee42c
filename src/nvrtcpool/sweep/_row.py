"""One configuration's line in a report."""

import dataclasses
import itertools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from .. import Binary
from .._model.errors import Status


@dataclass(frozen=True, kw_only=True)
class Row:
    """The resources describe one kernel, and are None where there is no cubin."""

    params: Mapping[str, str]
    arch: str
    status: Status
    registers: int | None = None
    shared_bytes: int | None = None
    stack_bytes: int | None = None
    spill_bytes: int | None = None
    block_threads: int | None = None
    blocks_per_sm: int | None = None
    occupancy: float | None = None
    limited_by: str | None = None
    seconds: float = 0.0
    cached: bool = False
    kernel: str | None = None
    code_digest: str | None = None
    file: str | None = None  # the binary, bundle or log, within the sweep's `out`
    message: str | None = None  # the cause of a failure, or why the launch would fail
    warnings: tuple[str, ...] = ()
    fingerprint: str | None = None  # in a report, of all that a failure could depend on
    dynamic_shared_bytes: int | None = None
    resumed: bool = field(default=False, compare=False)  # whether it is a failure from the earlier report
    binary: Binary | None = field(default=None, repr=False, compare=False)


COLUMNS = tuple(each.name for each in dataclasses.fields(Row) if each.name not in ("params", "resumed", "binary"))
_LATER_COLUMNS = set(COLUMNS[COLUMNS.index("warnings") :])  # which the first release lacked


def column_of(parameter: str) -> str:
    return f"param.{parameter}" if parameter in COLUMNS else parameter


def as_record(row: Row) -> dict[str, object]:
    params = {column_of(name): value for name, value in row.params.items()}
    results = {column: getattr(row, column) for column in COLUMNS}
    return params | results | {"warnings": " | ".join(row.warnings) or None}


def is_report(columns: Collection[str]) -> bool:
    return {"arch", "status", "registers"} <= set(columns)


def parameter_columns(columns: Collection[str]) -> dict[str, str]:
    """Each of a report's columns that holds a parameter, and its name.

    A report from before a column existed may have a parameter of that name, which then stands before `arch`.
    """
    rest = list(itertools.dropwhile(lambda column: column != "arch", columns))
    is_in_order = tuple(rest[:3]) == COLUMNS[:3]
    before = _LATER_COLUMNS - set(rest) if is_in_order else set()
    return {column: column.removeprefix("param.") for column in columns if column in before or column not in COLUMNS}
