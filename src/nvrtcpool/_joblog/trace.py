"""A job log as a timeline in the Chrome trace format. Each pool is a process there, and each worker a thread."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import TextIO

from .reader import Line, other_work
from .summary import label

_FACTS = "name", "arch", "pid", "status", "detail", "miss", "method", "explanation", "fallback", "waited", "seconds"
_NO_WORKER = "without a worker"


class Timeline:
    """Writes the events of a timeline to a file, one job at a time."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._separator = file, ""
        self._pools: dict[str, int] = {}
        self._tracks: dict[tuple[str, int], int] = {}
        self._ids = count(1)  # as in a real system, no two processes or threads have one id

    def add(self, line: Line) -> None:
        """Draws a job: a slice for each span on a worker, and a mark if it had no compile of its own."""
        name, began = label(line), line.time + line.waited
        facts = {field: value for field in _FACTS if (value := getattr(line, field))}
        for work in other_work(line):
            title = f"{'checkpoint for' if work.what == 'checkpoint' else 'attempt at'} {name}"
            self._slice(work.pool, work.worker, work.time, work.seconds, name=title, cat=work.what)
        if line.worker is None:
            kind = "hit" if line.cached else "shared" if line.shared else line.status
            track = self._track(_NO_WORKER, 0, "hits, shared compiles and cancels")
            self._write(ph="i", s="t", ts=round(began * 1e6), name=name, cat=kind, args=facts, **track)
        else:
            kind = line.method or "plain" if line.status == "ok" else line.status
            self._slice(line.pool or str(line.pid), line.worker, began, line.seconds, name=name, cat=kind, args=facts)

    def _slice(self, pool: str, worker: int, began: float, seconds: float, **fields: object) -> None:
        track = self._track(f"pool {pool}", worker, f"worker {worker}")
        self._write(ph="X", ts=round(began * 1e6), dur=int(seconds * 1e6), **track, **fields)

    def _track(self, pool: str, worker: int, name: str) -> dict[str, int]:
        """The ids of a worker's track. On first use, it also writes the events that name the pool and the worker."""
        if pool not in self._pools:
            self._pools[pool] = next(self._ids)
            self._write(ph="M", name="process_name", pid=self._pools[pool], args={"name": pool})
        if is_new := (pool, worker) not in self._tracks:
            self._tracks[pool, worker] = next(self._ids)
        track = {"pid": self._pools[pool], "tid": self._tracks[pool, worker]}
        if is_new:
            self._write(ph="M", name="thread_name", args={"name": name}, **track)
            self._write(ph="M", name="thread_sort_index", args={"sort_index": worker}, **track)
        return track

    def _write(self, **event: object) -> None:
        self._file.write(self._separator + json.dumps(event))
        self._separator = ",\n"


@contextmanager
def tracing(file: TextIO) -> Iterator[Timeline]:
    """Yields a timeline that writes to the file, and puts the JSON that opens and closes it around the block."""
    file.write('{"displayTimeUnit": "ms", "traceEvents": [\n')
    yield Timeline(file)
    file.write("\n]}\n")
