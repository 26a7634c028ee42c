"""`nvrtcpool status`."""

import json
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .. import ConfigError
from .._base.numbers import format_size
from .._server.status import status_of_server
from .parser import Parser
from .terminal import counts_text, duration, say, show_section

_SHOWN = 8


def status(parser: Parser, words: Sequence[str]) -> int:
    """Asks a server for its state, and prints that as tables or as JSON."""
    parser.option("--server", "PATH", "Its socket. Default: NVRTCPOOL_SERVER.", type=Path)
    parser.switch("--json", "Print one JSON object.")
    given = parser.read(words)
    if not (path := given.server or os.environ.get("NVRTCPOOL_SERVER")):
        raise ConfigError("status needs the path of the server's socket, in --server or NVRTCPOOL_SERVER")
    state = status_of_server(path)
    if given.json:
        print(json.dumps(state, indent=2))
        return 0
    workers = state["workers"]
    say(f"The server on {state['server']} (pid {state['pid']}){' is paused' if state['paused'] else ''}")
    busy = sum(worker["busy"] for worker in workers)
    say(f"{busy} of {state['width']} workers busy, {state['spawned']:,} started in all")
    say(counts_text(state))
    _show_jobs(state)
    _show_checkpoints(state["checkpoints"])
    _show_clients(state["clients"])
    return 0


def _show_jobs(state: dict[str, Any]) -> None:
    """Prints the running jobs, and the first of the waiting jobs with what they wait for."""
    programs = {client["pid"]: client["program"] for client in state["clients"]}

    def cells(job: dict[str, Any]) -> list[object]:
        client = f"{job['client']} {programs.get(job['client']) or ''}"
        return [job["name"], job["arch"], client, duration(job["age"])]

    running = [(worker["job"], worker["rss"]) for worker in state["workers"] if worker["job"]]
    running.sort(key=lambda pair: -pair[0]["age"])
    rows = [[*cells(job), duration(job["seconds"]), format_size(memory)] for job, memory in running]
    show_section("Running", ["job", "arch", "client", "age", "compiling", "memory"], rows)
    waiting = state["waiting"]
    reasons = Counter(job["waits_for"] for job in waiting).most_common()
    title = "Waiting: " + ", ".join(f"{count:,} for {reason}" for reason, count in reasons)
    rows = [[*cells(job), job["waits_for"]] for job in waiting[:_SHOWN]]
    show_section(title, ["job", "arch", "client", "age", "waits for"], rows, len(waiting) - _SHOWN)


def _show_checkpoints(checkpoints: list[dict[str, Any]]) -> None:
    """Prints each checkpoint, with the memory that it takes and the time that it has saved."""
    rows = [
        [
            checkpoint["name"],
            checkpoint["includes"][-1] if checkpoint["includes"] else None,
            checkpoint["state"],
            format_size(checkpoint["rss"]),
            checkpoint["served"],
            duration(checkpoint["saved"]),
            duration(checkpoint["idle"]),
        ]
        for checkpoint in checkpoints
    ]
    show_section("Checkpoints", ["made for", "last include", "state", "memory", "jobs", "saved", "idle"], rows)


def _show_clients(clients: list[dict[str, Any]]) -> None:
    """Prints the clients that hold a pause, and then the clients with the most jobs."""
    busiest = sorted(clients, key=lambda client: (not client["paused"], -client["jobs"]))[:_SHOWN]
    rows = [
        [client["pid"], client["program"], client["jobs"], "holds a pause" if client["paused"] else ""]
        for client in busiest
    ]
    show_section("Clients", ["pid", "program", "jobs", ""], rows, len(clients) - _SHOWN)
