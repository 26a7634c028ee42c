"""Compiles each entry once among the processes that share a cache. Only the delivery thread calls it.

A backend asks when it has a place for a compile, and not before, so processes with the same jobs divide them. If
another process holds the entry, the compile leaves the backend and waits here. It goes back if the holder ends without
a result or shows no sign of life. After two such holders, or as long as its own time-out, it stops waiting for others.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass

from .._cache import Locks, Slot, Table
from .._resolve.backend import Backend
from .in_flight import InFlight, SharedCompile

_BEAT_SECONDS = 0.2
_STALLED_SECONDS = 1.0
_LOOK_SECONDS = 0.002, 0.1  # a wait is looked at after a tenth of its length, within these bounds
_MAX_FAILED_HOLDERS = 2


@dataclass
class _Wait:
    since: float
    beats: int
    heard: float
    due: float


class Claims:
    def __init__(
        self, table: Table, backend: Backend, in_flight: InFlight, find: Callable[[SharedCompile], bool]
    ) -> None:
        """`find` looks in the cache, and says whether that has ended the compile."""
        self._backend, self._in_flight, self._find = backend, in_flight, find
        self._locks = Locks(table.store.entries)
        self._held: dict[SharedCompile, int] = {}  # with the beats of each
        self._waits: dict[SharedCompile, _Wait] = {}
        self._next_beat = self._next_look = 0.0

    @property
    def due(self) -> float | None:
        times = [self._next_beat] * bool(self._held) + [self._next_look] * bool(self._waits)
        return min(times, default=None)

    def ask(self, compile: SharedCompile) -> None:
        if self._locks.take(_slot(compile)):
            self._held[compile] = 1
            if self._find(compile):  # it was made while this one waited for a worker
                self._backend.cancel(compile)
            else:
                self._backend.proceed(compile)
        else:
            self._backend.cancel(compile)
            now = time.monotonic()
            self._waits[compile] = _Wait(now, 0, now, now)
            self._next_look = min(self._next_look, now + _LOOK_SECONDS[0])

    def release(self, compile: SharedCompile) -> None:
        if self._held.pop(compile, None):
            self._locks.release(_slot(compile))

    def tick(self) -> None:
        now = time.monotonic()
        if now >= self._next_beat:
            self._next_beat = now + _BEAT_SECONDS
            for compile in list(self._held):
                if not compile.waiters:  # cancelled
                    self.release(compile)
                elif not self._in_flight.pauses:
                    self._held[compile] += 1
                    self._locks.take(_slot(compile), self._held[compile])
        if now >= self._next_look:
            for compile, wait in list(self._waits.items()):
                if now >= wait.due and (not compile.waiters or self._is_over(compile, wait, now)):
                    del self._waits[compile]
                    self._resume(compile)
            self._next_look = min((wait.due for wait in self._waits.values()), default=now + _LOOK_SECONDS[1])

    def close(self) -> list[SharedCompile]:
        """Returns those that were waiting."""
        waiting = list(self._waits)
        self._waits.clear()
        self._held.clear()
        self._locks.close()
        return waiting

    def _is_over(self, compile: SharedCompile, wait: _Wait, now: float) -> bool:
        beats = self._locks.beats(_slot(compile))
        if beats != wait.beats:
            wait.beats, wait.heard = beats, now
        wait.due = now + min(max((now - wait.since) / 10, _LOOK_SECONDS[0]), _LOOK_SECONDS[1])
        if not beats:
            compile.holders_ended += 1
        elif now - wait.heard > _STALLED_SECONDS:
            compile.turn += 1
        elif now - wait.since < compile.timeout:
            return False
        if compile.holders_ended >= _MAX_FAILED_HOLDERS or now - wait.since >= compile.timeout:
            compile.ask = None
        return True

    def _resume(self, compile: SharedCompile) -> None:
        if compile.waiters and not self._find(compile):
            self._in_flight.resubmit(compile)


def _slot(compile: SharedCompile) -> Slot:
    assert compile.key is not None
    return Slot(compile.key, compile.turn)
