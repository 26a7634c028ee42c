"""A digest of what all of a sweep's jobs share, by which resuming knows whether an old failure still stands."""

import dataclasses
import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from nvrtcpool_worker.common import scanner

from .. import Job

_FOLDER = re.compile(r"(?:-I|--include-path=)\s*([^\s,'\"]+)")
_CHANGE_NO_RESULT = ("cache", "accelerate")


def fingerprint(job: Job, options: str | None, templates: tuple[str, ...], pool: object) -> str:
    fields = {
        each.name: getattr(job, each.name) for each in dataclasses.fields(job) if each.name not in ("arch", "tag")
    }
    fields["defines"] = sorted(job.defines.items())
    defaults = {name: value for name, value in getattr(pool, "arguments", {}).items() if name not in _CHANGE_NO_RESULT}
    described = ascii((fields, options or "", sorted(templates), defaults))
    folders = [*job.include_dirs, *defaults.get("include_dirs", ()), *_FOLDER.findall(described)]
    digest = hashlib.sha256(described.encode())
    for text in _headers(job, list(map(Path, folders))):
        digest.update(hashlib.sha256(text).digest())
    return f"f{digest.hexdigest()[:11]}"  # a spreadsheet could take bare digits for a number


def _headers(job: Job, folders: list[Path]) -> Iterator[bytes]:
    """Every file that an include could mean, in whichever branch it stands."""
    waiting = [(Path(job.name).parent, os.fsencode(text)) for text in (job.source, *job.headers.values())]
    seen = set()
    while waiting:
        beside, text = waiting.pop()
        for operand in scanner.plain_operands(text):
            for path in (folder / operand[1:] for folder in (beside, *folders)):
                with suppress(OSError, ValueError):
                    if path.is_file() and path.resolve() not in seen:
                        seen.add(path.resolve())
                        waiting.append((path.parent, path.read_bytes()))
                        yield waiting[-1][1]
