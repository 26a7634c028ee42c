"""`nvrtcpool log`."""

import gc
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TextIO, cast

from .._base.output import Output
from .._base.places import Places
from .._joblog.reader import Line, LogReader
from .._joblog.summary import LogSummary, Reasons, label
from .._joblog.trace import tracing
from .parser import Parser
from .terminal import duration, say, show_section, tally

_SHOWN = 4
_MAX_NAME = 48


def log(parser: Parser, words: Sequence[str]) -> int:
    """Prints the summary of a job log, and with --trace writes its timeline."""
    parser.operand("file", "FILE", "As --log or NVRTCPOOL_LOG wrote it.")
    parser.option("--trace", "FILE", "Also write a timeline, for Perfetto.", type=Path)
    given = parser.read(words)
    file, trace = given.file, given.trace
    places = Places()
    places.reads("the log", file)
    places.writes("the trace", trace)
    reader, summary = LogReader(file), LogSummary()
    gc.disable()  # the lines make no cycles, and looking for some takes a seventh of the time
    try:
        for line in _traced(iter(reader), trace) if trace else reader:
            summary.add(line)
    finally:
        gc.enable()
    if summary.statuses:
        _show_totals(summary)
        _show_tables(summary)
    else:
        say("The log has no jobs.")
    if reader.passed_over:
        say(f"\nLines passed over, since they are cut short or are no job's: {reader.passed_over:,}")
    if trace:
        say(f"\nThe timeline is in {trace}. Open it in Perfetto, or in chrome://tracing.")
    return 0


def _traced(lines: Iterator[Line], path: Path) -> Iterator[Line]:
    """Yields the lines, and writes each to the timeline at `path` on the way."""
    with Output(path) as output, tracing(cast(TextIO, output)) as trace:
        for line in lines:
            trace.add(line)
            yield line


def _show_totals(summary: LogSummary) -> None:
    """Prints the log's period, its counts of jobs and hits, and the time spent and saved."""
    jobs = summary.statuses.total()
    first, last = (
        time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment)) for moment in (summary.first, summary.last)
    )
    shared = f", and {summary.shared:,} shared the compile of an equal job" if summary.shared else ""
    fallbacks = f"; {summary.fallbacks:,} with a fallback" if summary.fallbacks else ""
    spent, saved = summary.spent_on_checkpoints, summary.saved_by_checkpoints
    spent_on_checkpoints = f", {duration(spent)} of it on checkpoints" if spent else ""
    saved_by_checkpoints = f", {duration(saved)} of it by checkpoints" if saved else ""
    say(f"From      {first} to {last}")
    say(f"Jobs      {jobs:,}: {tally(summary.statuses)}")
    say(f"Hit rate  {summary.hits / jobs:.1%}: {summary.hits:,} from the cache{shared}")
    say(f"Spent     {duration(summary.spent)} compiling{spent_on_checkpoints}")
    say(f"Saved     {duration(summary.saved_by_cache + saved)}{saved_by_checkpoints}")
    say(f"Waited    {duration(summary.waited)}, all compiled jobs together")
    if summary.methods:
        say(f"Methods   {tally(Counter(dict(summary.methods.most_common())))}{fallbacks}")


def _show_tables(summary: LogSummary) -> None:
    """Prints the slowest jobs, the failures, and the reasons for misses and for plain compiles."""
    rows = [_slow_job(seconds, line) for seconds, line in summary.slowest]
    show_section("Slowest", ["time", "kernel", "source", "arch", "status", "method"], rows)

    failures = summary.failures.counts
    rows = [[f"{count:,}", _clipped(name), *rest] for (name, *rest), count in failures.most_common(_SHOWN)]
    show_section("Failures", ["jobs", "kernel", "status", "detail"], rows, len(failures) - _SHOWN)

    _show_reasons("Why the cache missed", summary.misses)
    changes = summary.changes.found.counts
    rows = [[f"{count:,}", _clipped(name), what] for (name, what), count in changes.most_common(_SHOWN)]
    show_section("Kernels that missed again", ["jobs", "kernel", "what had changed"], rows, len(changes) - _SHOWN)
    _show_reasons("Why jobs were compiled plainly", summary.plain)


def _show_reasons(title: str, counted: Reasons) -> None:
    """Prints the commonest reasons, with what to do about each."""
    reasons = counted.most_common()
    rows = [
        [f"{reason.jobs:,}", f"{reason.example} (and others)" if reason.has_others else reason.example, reason.cure]
        for reason in reasons[:_SHOWN]
    ]
    show_section(title, ["jobs", "reason", "what to do"], rows, len(reasons) - _SHOWN)


def _slow_job(seconds: float, line: Line) -> list[object]:
    """One line of the table of the slowest jobs."""
    source = (line.key or {}).get("source")
    return [duration(seconds), _clipped(label(line)), source, line.arch, line.status, line.method]


def _clipped(name: str) -> str:
    """Shortens a kernel's name to fit a table. The middle is cut, since a template's instances differ at their ends."""
    return name if len(name) <= _MAX_NAME else f"{name[: _MAX_NAME // 2]}...{name[-_MAX_NAME // 2 :]}"
