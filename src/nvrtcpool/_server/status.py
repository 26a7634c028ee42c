"""A live server's state, as `nvrtcpool status --json` prints it. docs/reference/server.md lists the fields."""

import dataclasses
import json
import os
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from .._base.errors import WorkerStartError
from .._resolve.resolver import ResolvedJob
from .._workers.manager import Manager
from .._workers.submission import DEFERRED, HELD, QUEUED, RESERVED
from . import messages
from .activity import activity_of
from .dial import ask, greeted
from .frames import ProtocolError

_WAITS_FOR = {
    QUEUED: "a free worker",
    DEFERRED: "another process",
    HELD: "a checkpoint",
    RESERVED: "a worker to start",
}


class Peer(NamedTuple):
    """One connection. A program under `run` has a connection for each compile."""

    pid: int
    jobs: int
    has_paused: bool


def details(manager: Manager, sharing: Iterable[ResolvedJob], peers: Iterable[Peer]) -> str:
    """Describes the server's workers, jobs, checkpoints and clients as JSON. This runs in the server."""
    activity = activity_of(manager)
    now, memory = time.time(), {worker.pid: worker.rss for worker in activity.workers}

    def describe(job: ResolvedJob) -> dict[str, Any]:
        return {"name": job.name, "arch": job.arch, "client": job.client, "age": round(now - job.submitted, 3)}

    running = {
        pid: describe(job) | {"seconds": round(now - span.began, 3), "worker": span.worker}
        for pid, (job, span) in activity.running.items()
    }
    waiting = [(job, _WAITS_FOR[state]) for job, state in activity.waiting] + [(job, "an equal job") for job in sharing]
    waiting.sort(key=lambda pair: pair[0].submitted)
    return json.dumps(
        {
            "paused": activity.paused,
            "workers": [dataclasses.asdict(worker) | {"job": running.get(worker.pid)} for worker in activity.workers],
            "waiting": [describe(job) | {"waits_for": reason} for job, reason in waiting],
            "checkpoints": [
                checkpoint._asdict() | {"rss": memory.get(checkpoint.pid or 0, 0)}
                for checkpoint in activity.checkpoints
            ],
            "clients": _clients(list(peers)),
        }
    )


def status_of_server(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Asks a server for its state, and returns all that `status` shows. This runs in the client."""
    with greeted(path := os.path.abspath(path)) as (connection, hello):
        try:
            reply = ask(connection, "stats", [("details", 1)])
        except (OSError, ProtocolError) as error:
            raise WorkerStartError(f"the server on {path} does not answer ({error}): start it again") from None
        server = {"server": path, "pid": connection.peer_pid, "width": hello.number("workers", int)}
    stats = dataclasses.asdict(messages.read_stats(reply))
    rest: dict[str, Any] = json.loads(reply.text("details"))
    return server | {"nvrtc": hello.text("library") or None} | stats | rest


def _clients(peers: list[Peer]) -> list[dict[str, Any]]:
    """Sums up the connections by process."""
    jobs: Counter[int] = Counter()
    for peer in peers:
        jobs[peer.pid] += peer.jobs
    pausing = {peer.pid for peer in peers if peer.has_paused}
    return [{"pid": pid, "program": _program(pid), "jobs": jobs[pid], "paused": pid in pausing} for pid in sorted(jobs)]


def _program(pid: int) -> str | None:
    """The name of the program with this process id, if it can be found."""
    import psutil  # which would delay the start of every server

    with suppress(psutil.Error, OSError):
        return psutil.Process(pid).name()
    return None
