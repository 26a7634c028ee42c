"""The commands that look at this machine: `doctor`, `targets` and `cache`."""

import json
import os
from argparse import Namespace
from typing import Annotated

import typer
from typer import Option

from .. import Target
from .._base.numbers import format_size, parse_size
from .._cache import open_folder
from .._cuda.hardware import MULTIPROCESSORS
from .._joblog import writer
from .._triage.doctor import Examination
from . import shared
from .terminal import BROKEN, say, show_table


@shared.takes("nvrtc")
def doctor(
    given: Namespace, as_json: Annotated[bool, Option("--json", help="Print the findings as JSON.")] = False
) -> None:
    """Show what was found and why, try a compile and a crash, and say how to fix what is wrong."""
    os.environ.pop(writer.VARIABLE, None)  # its deliberate crash is none of the user's jobs
    exam = Examination()
    exam.run(given.nvrtc)
    if as_json:
        print(json.dumps({**exam.facts, "problems": exam.problems}, indent=2))
    else:
        for topic, facts in exam.facts.items():
            say(topic)
            for name, fact in facts.items() or [("none", "")]:
                shown = ", ".join(map(str, fact)) if isinstance(fact, (list, tuple)) else fact
                label = name.replace("_", " ") if name.islower() else name
                say(f"  {label:<18} {'none' if shown is None else shown}".rstrip())
        for problem in exam.problems:
            say(f"\n{problem['severity']}: {problem['message']}\n  fix: {problem['fix']}")
        if not exam.problems:
            say("\nNo problems found.")
    raise typer.Exit(BROKEN if any(problem["severity"] == "error" for problem in exam.problems) else 0)


def targets() -> None:
    """Print each architecture's limits."""
    rows = []
    for number, sm in MULTIPROCESSORS.items():
        target = Target.of(number)
        rows.append(
            (
                " ".join(f"sm_{number}{suffix}" for suffix in ("", *sm.suffixes)),
                target.generation,
                f"{target.shared_max >> 10} / {target.shared_max_optin >> 10}",
                sm.threads,
                sm.blocks,
                target.upcast_max,
                " ".join(dict.fromkeys(core.input_type for core in target.tensor_cores)) or None,
            )
        )
    columns = "architecture", "generation", "shared KiB (opt-in)", "threads/SM", "blocks/SM", "vector floats"
    show_table([*columns, "tensor cores"], rows)


def info() -> None:
    """Show where the cache is, and how full."""
    store = open_folder()
    usage = store.usage()
    say(f"folder:  {store.folder}\nentries: {usage.entries:,}")
    say(f"size:    {format_size(usage.size)} of {format_size(store.limit)}")


def prune(
    size: Annotated[
        str | None, Option("--size", metavar="SIZE", help="Such as 500MiB. Default: NVRTCPOOL_CACHE_SIZE.")
    ] = None,
) -> None:
    """Remove the least recently used entries until the cache fits its size."""
    store = open_folder()
    removed = store.prune(store.limit if size is None else parse_size(size, "--size"))
    say(f"Removed {removed.entries:,} entries ({format_size(removed.size)})")


def clear() -> None:
    """Remove every entry. Files that nvrtcpool did not write stay."""
    removed = open_folder().clear()
    say(f"Removed {removed.entries:,} entries ({format_size(removed.size)})")
