"""`nvrtcpool pack --list`."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .._base.numbers import format_size
from .._cuda.symbols import plain_name
from .._pack.jobs import PackedJob
from .terminal import count_of, duration, say, say_json, show_table

_COLUMNS = "job", "kernel", "arch", "headers", "size", "time", "only at"


def list_packs(packs: Mapping[Path, list[PackedJob]], *, as_json: bool) -> None:
    """Prints each pack's size, the libraries that made it, and its jobs."""
    records = [_pack_record(path, jobs) for path, jobs in packs.items()]
    if as_json:
        say_json({"packs": records})
        return
    for record in records:
        jobs, made_with = record["jobs"], ", ".join(record["made_with"])
        title = f"{record['path']}: {count_of(len(jobs), 'job')}, {format_size(record['size'])}"
        say(f"{title}, made with {made_with}" if jobs else title)
        if jobs:
            show_table(_COLUMNS, map(_cells, jobs))


def _pack_record(path: Path, jobs: list[PackedJob]) -> dict[str, Any]:
    return {
        "path": str(path),
        "size": os.path.getsize(path),
        "made_with": sorted({job.made_with for job in jobs}),
        "jobs": sorted(map(_job_record, jobs), key=lambda job: [str(job[name]) for name in ("name", "kernel", "arch")]),
    }


def _job_record(job: PackedJob) -> dict[str, Any]:
    return {
        "name": os.path.basename(job.request.name),
        "kind": "link" if job.inputs else "compile",
        "kernel": plain_name(job.kernel) or None,
        "fails": job.fails,
        "arch": job.arch,
        "headers": len(job.tree.files) + len(job.request.headers),
        "size": job.size,
        "seconds": job.seconds or None,
        "only_at": job.pinned,
    }


def _cells(job: dict[str, Any]) -> list[object]:
    """One line of a pack's table."""
    kernel, seconds = "(does not compile)" if job["fails"] else job["kernel"], job["seconds"]
    figures = job["headers"], format_size(job["size"]), seconds and duration(seconds)
    return [job["name"], kernel, job["arch"], *figures, ", ".join(job["only_at"]) or None]
