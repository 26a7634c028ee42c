"""Decides whether a worker should precompile the includes of the job that it has just finished."""

import os
from collections.abc import Sequence

from nvrtcpool_worker import wire

from .._machine import temporary_folder, usable_memory
from .memory import MemoryLimit
from .worker import Assignment, Worker

_MAX_BYTES = 8 << 30
_TYPICAL_BYTES = 320 << 20  # CUB's; the size is known only afterwards
# Making one takes more memory than a plain compile, and a speed-up must not be what brings a job to its limit.
_LEAST_MEMORY_LIMIT = 2 << 30


class Precompiling:
    def __init__(self, width: int, limit: MemoryLimit) -> None:
        self._width = width
        self._allowed = (limit.each or limit.together or _LEAST_MEMORY_LIMIT) >= _LEAST_MEMORY_LIMIT
        self._budget: int | None = None

    def after(self, job: Assignment, result: wire.Result, waiting: int, workers: Sequence[Worker]) -> Assignment | None:
        """`waiting` is the number of queued jobs of the same family."""
        if result.offer is None or not self._allowed:
            return None
        payback, repeats, general = result.offer
        # A run that has lasted so far will probably last as long again.
        expected = repeats + (waiting / self._width if general else 0)
        if expected < payback or (folder := self._folder_with_room(workers)) is None:
            return None
        timeout = 30 + 10 * result.seconds
        return Assignment(None, wire.Precompile(folder), timeout, job.lane)

    def _folder_with_room(self, workers: Sequence[Worker]) -> str | None:
        # A worker keeps a copy of one in memory, so the files count against both memory and disk.
        self._budget = self._budget or min(_MAX_BYTES, usable_memory() // 8)
        making = sum(worker.assignment is not None and worker.assignment.task is None for worker in workers)
        held = sum(size for worker in workers for size in worker.holds.values())
        wanted = (making + 1) * _TYPICAL_BYTES
        try:
            disk = os.statvfs(folder := temporary_folder())
        except OSError:
            return None
        free = disk.f_bavail * disk.f_frsize
        return folder if held + wanted <= min(self._budget, (held + free) // 2) else None
