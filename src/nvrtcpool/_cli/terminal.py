"""All that the commands print: lines, tables, progress and errors, and the exit statuses that go with errors.

Compiler messages and parameter values may hold anything, so no text is ever read as markup or as an escape sequence.
"""

import os
import re
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from .. import Error

JOB_FAILED, BROKEN, INTERRUPTED = 1, 2, 130

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_LINE_SECONDS = 5


def plain(text: object) -> str:
    """The text with its control characters spelled out, so that it cannot steer a terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(text))


def say(text: str = "") -> None:
    """Prints a line on standard output."""
    print(plain(text))


def say_json(record: object) -> None:
    """Prints a line of JSON. It takes one write, since a job log may be appended to the same file at any moment."""
    import json  # few commands need it, and every command would wait for it

    print(f"{json.dumps(record)}\n", end="", flush=True)


def note(text: str) -> None:
    """Prints a line on standard error, or nothing if standard error is closed or has hung up."""
    with suppress(OSError):
        if sys.stderr:
            print(plain(text), file=sys.stderr)


def complain(text: str) -> None:
    """Prints an error or a warning on standard error, after the command's name."""
    note(f"nvrtcpool: {text}")


@contextmanager
def without_tracebacks() -> Iterator[None]:
    """Turns an expected error, or Ctrl-C, into a one-line message and an exit status."""
    try:
        yield
    except BrokenPipeError:  # the reader has gone, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        sys.exit(JOB_FAILED)
    except (Error, OSError) as error:
        complain(str(error))
        sys.exit(BROKEN)
    except KeyboardInterrupt:
        complain("interrupted")
        sys.exit(INTERRUPTED)


def show_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints rows in aligned columns, with - for None. Long cells are folded only on a terminal."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, header_style="bold")
    for column in columns:
        table.add_column(Text(plain(column)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(plain("-" if cell is None else cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 1000, highlight=False).print(table)


def show_section(title: str, columns: Sequence[str], rows: Sequence[Sequence[object]], more: int = 0) -> None:
    """Prints a table under a title, or nothing if there are no rows. `more` counts the rows that were left out."""
    if rows:
        say(f"\n{title}" + (f" ({more:,} more not shown)" if more > 0 else ""))
        show_table(columns, rows)


def duration(seconds: float) -> str:
    """A time for people to read: in seconds, or from ten minutes on as H:MM:SS."""
    return f"{seconds:.2f} s" if seconds < 10 else f"{seconds:.1f} s" if seconds < 600 else clock(seconds)


def clock(seconds: float) -> str:
    """A time as H:MM:SS."""
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


def count_of(count: int, noun: str) -> str:
    """A number with its noun, as in "1 job" and "2 jobs"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def counts_text(stats: Mapping[str, Any], *, has_packs: bool = False) -> str:
    """A pool's counts of compiles, hits, crashes and timeouts, in one line."""
    form = "{compiled:,} compiled, {cache_hits:,} from the cache, {crashes:,} crashed, {timeouts:,} timed out"
    return form.format_map(stats) + from_packs(stats["pack_hits"], has_packs=has_packs)


def from_packs(pack_hits: int, *, has_packs: bool = False) -> str:
    """The end of a line of counts, if packs served any job or were meant to."""
    return f"; {pack_hits:,} of the hits came from packs" if pack_hits or has_packs else ""


def tally(counts: Counter[str]) -> str:
    """Counts by status, as in "7 ok, 1 crash". The successes come first."""
    return ", ".join(
        f"{count:,} {status}" for status, count in sorted(counts.items(), key=lambda item: item[0] != "ok")
    )


@contextmanager
def progress(total: int | None) -> Iterator[Callable[[str], None]]:
    """Shows progress on standard error: a bar on a terminal, and elsewhere a line every few seconds.

    It yields a function to call with each job's status. Nothing is shown for a single job.
    """
    counts: Counter[str] = Counter()
    if sys.stderr.isatty() and total != 1:
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

        columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn()
        with Progress(*columns, console=Console(stderr=True), redirect_stdout=sys.stdout.isatty()) as bar:
            task = bar.add_task("", total=total)

            def draw(status: str) -> None:
                counts[status] += 1
                bar.update(task, advance=1, description=tally(counts))

            yield draw
        return

    began = printed = time.monotonic()

    def print_line(status: str) -> None:
        nonlocal printed
        counts[status] += 1
        if (now := time.monotonic()) - printed >= _LINE_SECONDS and total != 1:
            printed, done = now, counts.total()
            left = f", {clock((now - began) * (total - done) / done)} left" if total else ""
            note(f"{done:,} of {f'{total:,}' if total else 'many'}: {tally(counts)}{left}")

    yield print_line
