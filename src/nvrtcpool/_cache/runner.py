"""Serves tasks from the cache, and lets equal ones share a compile.

Look-ups run on the submitting thread and stores on a thread of their own, so the disk never holds up the workers. A
result is stored before it is delivered: once a caller has a binary, the cache has it too.
"""

import dataclasses
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue

from nvrtcpool_worker import files, wire

from .._errors import CompileError, Error, WorkerStartError
from .._resolve import Plan
from .._task import Backend, Ending, Hit, Stats, Task
from .table import Table

_Identity = tuple[str, float, str]  # the cache key, the time-out, and the working directory


@dataclass(eq=False)
class _Flight:
    """One compile, and the tasks that wait for it."""

    identity: _Identity
    task: Task = field(init=False)
    passengers: dict[Task, bool] = field(default_factory=dict)  # whether each joined after the compile had begun


class CachedRunner:
    def __init__(self, table: Table, backend: Backend) -> None:
        self._table, self._backend = table, backend
        self._lock = threading.RLock()  # guards all below, and is never held across a disk access
        self._flights: dict[_Identity, _Flight] = {}
        self._flight_of: dict[Task, _Flight] = {}
        self._hits = 0
        self._to_store: SimpleQueue[tuple[_Flight, wire.Result] | None] = SimpleQueue()
        self._storer: threading.Thread | None = None

    def look_up(self, plan: Plan) -> Hit | None:
        if not plan.settings.cacheable:
            return None
        key = plan.cache_key = self._table.key(plan)
        identity = _identity(key, plan)
        in_flight = identity in self._flights
        result = self._table.get(key, plan)
        if result is None and in_flight and identity not in self._flights:  # it has landed, and was stored first
            result = self._table.get(key, plan)
        if result is None:
            return None
        with self._lock:
            self._hits += 1
        return Hit(result)

    def submit(self, task: Task) -> None:
        """For a task whose plan `look_up` did not find."""
        plan = task.plan
        if plan.cache_key is None:
            self._backend.submit(task)
            return
        with self._lock:
            self._board(task, _identity(plan.cache_key, plan))

    def cancel(self, task: Task) -> None:
        with self._lock:
            flight = self._flight_of.pop(task, None)
            if flight is None:
                self._backend.cancel(task)
                return
            flight.passengers.pop(task, None)
            if self._flights.get(flight.identity) is not flight:
                return
            if not flight.passengers:
                del self._flights[flight.identity]
                self._backend.cancel(flight.task)
            elif task.priority == flight.task.priority:
                self._set_priority(flight, max(each.priority for each in flight.passengers))

    def stats(self) -> Stats:
        return dataclasses.replace(self._backend.stats(), cache_hits=self._hits)

    def stop(self) -> None:
        self._to_store.put(None)

    def join(self) -> None:
        self._backend.join()
        if self._storer:
            self._storer.join()

    def _board(self, task: Task, identity: _Identity) -> None:
        if flight := self._flights.get(identity):
            self._flight_of[task] = flight
            flight.passengers[task] = flight.task.dispatched
            self._set_priority(flight, max(task.priority, flight.task.priority))
            return
        self._start_storer()
        flight = _Flight(identity, {task: False})
        flight.task = Task(task.plan, task.priority, partial(self._land, flight))
        self._flight_of[task] = self._flights[identity] = flight
        self._backend.submit(flight.task)

    def _set_priority(self, flight: _Flight, priority: int) -> None:
        if priority != flight.task.priority:
            flight.task.priority = priority
            self._backend.promote(flight.task, priority)

    def _land(self, flight: _Flight, ending: Ending) -> None:
        if isinstance(ending, wire.Result) and ending.dependencies is not None:
            self._to_store.put((flight, ending))
        else:
            self._disembark(flight, ending)

    def _disembark(self, flight: _Flight, ending: Ending) -> None:
        with self._lock:
            if self._flights.get(flight.identity) is flight:
                del self._flights[flight.identity]
            passengers, flight.passengers = flight.passengers, {}
        # A task that joined late may have been submitted after a header was edited.
        stale = any(passengers.values()) and not _still_holds(flight.task.plan, ending)
        del flight.task  # it refers back to the flight
        for task, late in passengers.items():
            with self._lock:
                if self._flight_of.pop(task, None) is None:
                    continue
                if late and stale:
                    self._board(task, flight.identity)
                    continue
            task.deliver(ending)

    def _start_storer(self) -> None:
        if self._storer is None:
            self._storer = threading.Thread(target=self._store_results, name="nvrtcpool-cache", daemon=True)
            try:
                self._storer.start()
            except RuntimeError as error:
                self._storer = None
                raise WorkerStartError(f"cannot start the pool's thread: {error}") from None

    def _store_results(self) -> None:
        while self._store_next():
            pass
        self._backend.join()  # its last results may have come after the request to stop
        while not self._to_store.empty():
            self._store_next()

    def _store_next(self) -> bool:
        if (item := self._to_store.get()) is None:
            return False
        flight, result = item
        if result.status is None:
            with suppress(MemoryError):  # the store has seen to the disk's faults, and this thread must not die
                self._table.put(flight.identity[0], result)
        self._disembark(flight, result)
        return True


def _identity(key: str, plan: Plan) -> _Identity:
    return key, plan.timeout, plan.directory


def _still_holds(plan: Plan, ending: Ending) -> bool:
    request = plan.request
    if isinstance(ending, wire.Result) and ending.dependencies is not None:
        return files.unchanged(ending.dependencies, plan.directory)
    if isinstance(request, wire.Link) or (isinstance(ending, Error) and not isinstance(ending, CompileError)):
        return True
    return b"include" not in request.source and not any("-include" in flag for flag in request.flags)
