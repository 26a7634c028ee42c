"""What a compile's log comes to, in words that are equal for equal causes."""

import os
import re

from .. import CompileOutOfMemory, CompilerCrash, CompileTimeout, Job
from .._model.errors import diagnostics

_LONGEST = 400


def warnings_in(log: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(each.strip()[:_LONGEST] for each in diagnostics(log, "warning")))


def cause_of(error: Exception | None, job: Job) -> str:
    if isinstance(error, CompilerCrash) and error.signal:
        return f"NVRTC was killed by {error.signal.name}"
    if isinstance(error, CompileTimeout):
        return "it ran past the time-out"
    if isinstance(error, CompileOutOfMemory):
        return "it ran out of memory"
    log = getattr(error, "log", "")
    if name := _macro_in_template_head(job, log):
        return f"the macro {name} replaces a template's parameter of that name: give it with --template"
    return (diagnostics(log) or str(error).split("\n"))[0].strip()[:_LONGEST]


def _macro_in_template_head(job: Job, log: str) -> str | None:
    """The log quotes the lines at fault, which may be a header's, or only a part of the template's head."""
    heads = " ".join(re.findall(r"\btemplate\s*<[^;{(]*", f"{os.fsdecode(job.source)};{log}"))
    for name in job.defines:
        declared = rf"[<,]\s*[\w:]+(?:\s+[\w:]+)*\s+{re.escape(name)}\s*[,>=]"
        if re.search(declared, heads) and re.search(rf"\b{re.escape(name)}\b", log):
            return name
    return None
