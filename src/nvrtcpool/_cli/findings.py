"""The summary that `nvrtcpool sweep` prints at its end."""

from collections import Counter
from pathlib import Path

from ..sweep import Row, Space, Summary
from ..sweep._report import holds_something_else
from .terminal import count_of, say, show_table, tally

_CAUSES_SHOWN = 10
_METHODS_SHOWN = 3


class Findings:
    """Collects a sweep's rows as they come, and prints their summary."""

    def __init__(self) -> None:
        self.summary = Summary()
        self.is_whole = False  # the sweep has run to its end
        self._methods: Counter[tuple[str, str]] = Counter()
        self._kernel = ""
        self._rejected = 0

    def add(self, row: Row, kept: bool) -> None:
        """Counts a row. `kept` says whether it passed --keep, without which it is not ranked."""
        self.summary.add(row, ranked=kept)
        self._rejected += not kept
        if row.binary and not row.cached:
            self._methods[row.binary.method, row.binary.explanation] += 1
        if row.binary and row.kernel and not self._kernel:
            name = row.binary.kernels[row.kernel].name
            others = sorted({kernel.name for kernel in row.binary.kernels.values()} - {name})
            hint = f" (--kernel chooses another: {', '.join(others[:_CAUSES_SHOWN])})" if others else ""
            self._kernel = name + hint

    def show(self, space: Space, report: Path | None) -> None:
        """Prints the counts, the causes of failures and warnings, the best configurations, and the report's path."""
        summary, methods = self.summary, self._methods
        say(f"{summary.counts.total():,} configurations: {tally(+summary.counts)}")
        if summary.resumed:
            say(f"Not compiled again: {count_of(summary.resumed, 'old failure')} from {report}")
        if self._rejected:
            say(f"{summary.counts.total() - self._rejected:,} are kept")
        if self._kernel:
            say(f"Kernel: {self._kernel}")
        if methods:
            ways = (f"{count:,} {method} ({why})" for (method, why), count in methods.most_common(_METHODS_SHOWN))
            say(f"Methods: {'; '.join(ways)}{'; and others' if len(methods) > _METHODS_SHOWN else ''}")
        _show_causes("Failures", summary.failures)
        _show_causes("Warnings", summary.warnings)
        _show_causes("Compiled, but not ranked", summary.remarks)
        if summary.without_effect:
            say(f"\nThese parameters changed nothing: {', '.join(summary.without_effect)}")
        if best := [row for _, rows in sorted(summary.best.items()) for row in rows]:
            say("\nBest by occupancy and spills")
            columns = ["arch", *space.names, "occupancy", "limited by", "registers", "shared", "stack", "spills"]
            show_table(columns, map(_cells, best))
        if summary.duplicates:
            say(f"\n{summary.duplicates:,} of {summary.counts['ok']:,} binaries are duplicates of another")
        if report and not self.is_whole and holds_something_else(report):
            say(f"\nThe sweep was cut short, and {report} is not a report, so it was left as it was")
        elif report:
            say(f"\nThe report is in {report}")


def _show_causes(title: str, causes: Counter[str]) -> None:
    """Prints the commonest causes under a title, or nothing if there are none."""
    if causes:
        say(f"\n{title}")
    for cause, count in causes.most_common(_CAUSES_SHOWN):
        say(f"{count:>7,}  {cause}")
    if (more := len(causes) - _CAUSES_SHOWN) > 0:
        say(f"         and {more} more causes")


def _cells(row: Row) -> list[object]:
    """One line of the table of the best configurations."""
    occupancy = None if row.occupancy is None else f"{row.occupancy:.0%}"
    shared = (row.shared_bytes or 0) + (row.dynamic_shared_bytes or 0)
    resources = row.limited_by, row.registers, shared, row.stack_bytes, row.spill_bytes
    return [row.arch, *row.params.values(), occupancy, *resources]
