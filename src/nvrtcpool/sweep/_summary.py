"""What a sweep came to, in memory that does not grow with it."""

import dataclasses
from collections import Counter

from ._row import Row
from ._scratch import Scratch

_MAX_CAUSES = 200
_OTHER = "other causes"


class Summary:
    """Feed it each row with `add`.

    Attributes:
        counts: Rows by status.
        failures: Failed rows by cause.
        best: For each architecture, the `keep` best distinct binaries that can launch: by occupancy, then by spills
            (or by stack, which holds them, where spills are not known), then by registers.
        duplicates: Rows with the same machine code as an earlier one.
    """

    def __init__(self, keep: int = 5) -> None:
        self.counts: Counter[str] = Counter()
        self.failures: Counter[str] = Counter()
        self.best: dict[str, list[Row]] = {}
        self.duplicates = 0
        self._keep = keep
        self._digests = Scratch()

    def add(self, row: Row) -> None:
        self.counts[row.status] += 1
        if row.status != "ok":
            cause = f"{row.status}: {row.message}"
            self.failures[cause if cause in self.failures or len(self.failures) < _MAX_CAUSES else _OTHER] += 1
        elif row.code_digest:
            self.duplicates += not self._digests.add(f"{row.arch} {row.code_digest}")
            best = self.best.setdefault(row.arch, [])
            launch = row.code_digest, row.block_threads, row.occupancy
            if row.occupancy != 0 and all(launch != (b.code_digest, b.block_threads, b.occupancy) for b in best):
                best[:] = sorted([*best, dataclasses.replace(row, binary=None)], key=_rank)[: self._keep]


def _rank(row: Row) -> tuple[float, int, int]:
    spills = row.stack_bytes if row.spill_bytes is None else row.spill_bytes
    return -(row.occupancy or 0), spills or 0, row.registers or 0
