"""What a sweep came to, in memory that does not grow with it."""

import dataclasses
import json
from collections import Counter
from collections.abc import Mapping

from ._row import Row
from ._scratch import Scratch

_MAX_CAUSES = 200
_OTHER = "other causes"


class Summary:
    """Feed it each row with `add`.

    Attributes:
        counts: Rows by status.
        failures: Failed rows by cause.
        warnings: Rows by warning.
        remarks: Rows that compiled, but have no kernel to describe or cannot launch, by cause.
        best: For each architecture, the `keep` best distinct binaries that can launch: by occupancy, then by spills
            (or by stack, which holds them, where spills are not known), then by registers.
        duplicates: Rows with the same machine code as an earlier row.
        resumed: Failures that were taken from an earlier report.
    """

    def __init__(self, keep: int = 5) -> None:
        self.counts: Counter[str] = Counter()
        self.failures: Counter[str] = Counter()
        self.warnings: Counter[str] = Counter()
        self.remarks: Counter[str] = Counter()
        self.best: dict[str, list[Row]] = {}
        self.duplicates = self.resumed = 0
        self._keep = keep
        self._digests = Scratch()
        self._effects = _Effects()

    @property
    def without_effect(self) -> tuple[str, ...]:
        """The parameters that changed neither the kernel nor its launch, wherever they alone differed."""
        return self._effects.none()

    def add(self, row: Row, *, ranked: bool = True) -> None:
        self.counts[row.status] += 1
        self.resumed += row.resumed
        self._effects.add(row)
        for warning in row.warnings:
            _count(self.warnings, warning)
        if row.status != "ok":
            _count(self.failures, f"{row.status}: {row.message}")
        elif row.message:
            _count(self.remarks, row.message)
        if row.code_digest:
            self.duplicates += not self._digests.add(f"{row.arch} {row.code_digest}")
        if row.code_digest and ranked:
            best = self.best.setdefault(row.arch, [])
            launch = row.code_digest, row.block_threads, row.occupancy
            if row.occupancy != 0 and all(launch != (b.code_digest, b.block_threads, b.occupancy) for b in best):
                best[:] = sorted([*best, dataclasses.replace(row, binary=None)], key=_rank)[: self._keep]


class _Effects:
    """Compares each row with an earlier row that differs in one parameter."""

    def __init__(self) -> None:
        self._earlier = Scratch()
        self._matters: dict[str, bool] = {}
        self._first: dict[str, tuple[Mapping[str, str], str]] = {}  # of each architecture
        self._varied: dict[str, None] = {}
        self._all_alike = True

    def add(self, row: Row) -> None:
        launch = row.shared_bytes, row.dynamic_shared_bytes, row.block_threads, row.occupancy
        result = ascii((row.status, row.code_digest, launch, row.message))
        params, first_result = self._first.setdefault(row.arch, (row.params, result))
        self._all_alike &= result == first_result and row.code_digest is not None
        self._varied |= dict.fromkeys(name for name, value in row.params.items() if value != params.get(name))
        for name, value in row.params.items():
            if self._matters.get(name):
                continue
            key = ascii((row.arch, name, sorted({**row.params, name: ""}.items())))
            if not self._earlier.add(key, json.dumps([value, result])):
                earlier_value, earlier_result = json.loads(self._earlier.get(key) or "")
                if result != earlier_result or (row.code_digest and value != earlier_value):
                    self._matters[name] = result != earlier_result

    def none(self) -> tuple[str, ...]:
        return tuple(sorted(name for name in self._varied if self._all_alike or self._matters.get(name) is False))


def _count(causes: Counter[str], cause: str) -> None:
    causes[cause if cause in causes or len(causes) < _MAX_CAUSES else _OTHER] += 1


def _rank(row: Row) -> tuple[float, int, int]:
    spills = row.stack_bytes if row.spill_bytes is None else row.spill_bytes
    return -(row.occupancy or 0), spills or 0, row.registers or 0
