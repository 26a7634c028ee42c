"""`nvrtcpool doctor`."""

import json
from typing import Annotated

import typer

from .._triage.doctor import Examination
from . import common
from .terminal import BROKEN, say


def doctor(
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
    nvrtc: common.Nvrtc = None,
) -> None:
    """Show what was found and why, try a compile and a crash, and say how to fix what is wrong."""
    exam = Examination()
    exam.run(nvrtc)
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
