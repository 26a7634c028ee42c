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
from .terminal import duration, from_packs, say, say_json, show_section, tally

_SHOWN = 4
_MAX_NAME = 48
_SLOW_COLUMNS = "kernel", "source", "arch", "status", "method"


def log(parser: Parser, words: Sequence[str]) -> int:
    """Prints the summary of a job log, and with --trace writes its timeline."""
    parser.operand("file", "FILE", "As --log or NVRTCPOOL_LOG wrote it.")
    parser.option("--trace", "FILE", "Also write a timeline, for Perfetto.", type=Path)
    parser.switch("--json", "Print one JSON object.")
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
    if given.json:
        say_json(_record(summary) | {"passed_over": reader.passed_over})
        return 0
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


def _record(summary: LogSummary) -> dict[str, object]:
    """The object that --json prints. It has all that the text shows, and the rows that its tables leave out."""

    def reasons(counted: Reasons) -> list[dict[str, object]]:
        return [
            {"jobs": row.jobs, "code": row.code, "reason": row.example, "cure": row.cure}
            for row in counted.most_common()
        ]

    def slow_job(seconds: float, line: Line) -> dict[str, object]:
        return dict(zip(("seconds", *_SLOW_COLUMNS), (seconds, label(line), *_about(line)), strict=True))

    jobs, failures, changes = summary.statuses.total(), summary.failures.counts, summary.changes.found.counts
    return {
        "first": summary.first if jobs else None,
        "last": summary.last if jobs else None,
        "jobs": jobs,
        "statuses": summary.statuses,
        "compiled": jobs - summary.hits - summary.shared,
        "cache_hits": summary.hits,
        **{name: getattr(summary, name) for name in ("pack_hits", "shared", "methods", "fallbacks")},
        **{name: getattr(summary, name) for name in ("spent", "spent_on_checkpoints", "waited")},
        "saved": summary.saved_by_cache + summary.saved_by_checkpoints,
        "saved_by_checkpoints": summary.saved_by_checkpoints,
        "slowest": [slow_job(seconds, line) for seconds, line in summary.slowest],
        "failures": [
            {"jobs": count, "kernel": name, "status": status, "detail": detail}
            for (name, status, detail), count in failures.most_common()
        ],
        "misses": reasons(summary.misses),
        "missed_again": [
            {"jobs": count, "kernel": name, "changed": what} for (name, what), count in changes.most_common()
        ],
        "plain": reasons(summary.plain),
    }


def _show_totals(summary: LogSummary) -> None:
    """Prints the log's period, its counts of jobs and hits, and the time spent and saved."""
    jobs = summary.statuses.total()
    first, last = (
        time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment)) for moment in (summary.first, summary.last)
    )
    shared = f", and {summary.shared:,} shared the compile of an equal job" if summary.shared else ""
    packs = from_packs(summary.pack_hits)
    fallbacks = f"; {summary.fallbacks:,} with a fallback" if summary.fallbacks else ""
    spent, saved = summary.spent_on_checkpoints, summary.saved_by_checkpoints
    spent_on_checkpoints = f", {duration(spent)} of it on checkpoints" if spent else ""
    saved_by_checkpoints = f", {duration(saved)} of it by checkpoints" if saved else ""
    say(f"From      {first} to {last}")
    say(f"Jobs      {jobs:,}: {tally(summary.statuses)}")
    say(f"Hit rate  {summary.hits / jobs:.1%}: {summary.hits:,} from the cache{shared}{packs}")
    say(f"Spent     {duration(summary.spent)} compiling{spent_on_checkpoints}")
    say(f"Saved     {duration(summary.saved_by_cache + saved)}{saved_by_checkpoints}")
    say(f"Waited    {duration(summary.waited)}, all compiled jobs together")
    if summary.methods:
        say(f"Methods   {tally(Counter(dict(summary.methods.most_common())))}{fallbacks}")


def _show_tables(summary: LogSummary) -> None:
    """Prints the slowest jobs, the failures, and the reasons for misses and for plain compiles."""
    rows = [[duration(seconds), _clipped(label(line)), *_about(line)] for seconds, line in summary.slowest]
    show_section("Slowest", ["time", *_SLOW_COLUMNS], rows)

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


def _about(line: Line) -> list[object]:
    """What the table of the slowest jobs says of a job, after its time and its kernel."""
    return [(line.key or {}).get("source"), line.arch, line.status, line.method]


def _clipped(name: str) -> str:
    """Shortens a kernel's name to fit a table. The middle is cut, since a template's instances differ at their ends."""
    return name if len(name) <= _MAX_NAME else f"{name[: _MAX_NAME // 2]}...{name[-_MAX_NAME // 2 :]}"
