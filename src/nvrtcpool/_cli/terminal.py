"""Output. Compiler messages and parameter values may hold anything, so they are never read as markup or escapes."""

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
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(text))


def say(text: str = "") -> None:
    print(plain(text))


def say_json(record: object) -> None:
    """One line in one write, since a job log may be appended to the same file at any moment."""
    import json  # few commands need it, and every command would wait for it

    print(f"{json.dumps(record)}\n", end="", flush=True)


def note(text: str) -> None:
    """If standard error is closed or has hung up, there is nobody to tell."""
    with suppress(OSError):
        if sys.stderr:
            print(plain(text), file=sys.stderr)


def complain(text: str) -> None:
    note(f"nvrtcpool: {text}")


@contextmanager
def without_tracebacks() -> Iterator[None]:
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
    """Nothing, if there are no rows."""
    if rows:
        say(f"\n{title}" + f" ({more:,} more not shown)" * (more > 0))
        show_table(columns, rows)


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds < 10 else f"{seconds:.1f} s" if seconds < 600 else clock(seconds)


def clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


def count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def counts_text(stats: Mapping[str, Any]) -> str:
    form = "{compiled:,} compiled, {cache_hits:,} from the cache, {crashes:,} crashed, {timeouts:,} timed out"
    return form.format_map(stats)


def tally(counts: Counter[str]) -> str:
    return ", ".join(
        f"{count:,} {status}" for status, count in sorted(counts.items(), key=lambda item: item[0] != "ok")
    )


@contextmanager
def progress(total: int | None) -> Iterator[Callable[[str], None]]:
    """Yields a function to call with each job's status. It draws a bar on a terminal, or else prints lines."""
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
