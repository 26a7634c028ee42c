"""`nvrtcpool doctor`."""

import json
import os
from collections.abc import Sequence

from .._pool.features import LOG_VARIABLE
from .._triage.doctor import Examination
from . import shared
from .parser import Parser
from .terminal import BROKEN, say


def doctor(parser: Parser, words: Sequence[str]) -> int:
    """Checks the installation, and prints the findings. It fails for an error, but not for a warning."""
    parser.switch("--json", "Print the findings as JSON.")
    shared.add_options(parser, "nvrtc")
    given = parser.read(words)
    os.environ.pop(LOG_VARIABLE, None)  # its deliberate crash is none of the user's jobs
    shared.without_packs_of_environment()
    exam = Examination()
    exam.run(given.nvrtc)
    if given.json:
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
    return BROKEN if any(problem["severity"] == "error" for problem in exam.problems) else 0
