"""What a pool can do besides compiling, if its workers are on this machine."""

from __future__ import annotations

import dataclasses
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from nvrtcpool_worker.common.wire import Hello

from .._base.records import FrozenMap
from .._model.binary import Binary
from .._model.job import AnyOptions
from .._resolve.backend import BackendWithWorkers
from .._resolve.link import LinkInput, checked_inputs, resolve_link
from .base import BasePool

B = TypeVar("B", bound=BackendWithWorkers)


class NvrtcInfo:
    """The library in use. Asking for `version` or `architectures` starts a worker if none has run yet."""

    def __init__(self, path: str, ask: Callable[[], Hello]) -> None:
        self._path, self._ask = path, ask

    @property
    def path(self) -> str:
        return self._path

    @property
    def version(self) -> tuple[int, int]:
        return self._ask().version

    @property
    def architectures(self) -> tuple[str, ...]:
        return tuple(f"sm_{number}" for number in self._ask().architectures)

    def __repr__(self) -> str:
        return f"NvrtcInfo(path={self._path!r})"


class PoolWithWorkers(BasePool[B]):
    def link(self, inputs: Iterable[LinkInput], *, arch: str | int | None = None, options: AnyOptions = ()) -> Binary:
        """Links PTX, cubins, LTO IR, fatbins, objects and archives into one cubin. One PTX input is just assembled."""
        items = checked_inputs(inputs)
        linked = self._wait_for(None, resolve_link(self._resolver, items, arch, options))
        names = (name for item in items if isinstance(item, Binary) for name in item.lowered_names.items())
        return dataclasses.replace(linked, lowered_names=FrozenMap(names))

    @contextmanager
    def paused(self) -> Iterator[None]:
        """No worker uses the CPU inside this block, and time-outs stand still. Blocks may overlap, on any threads."""
        delivery, process, thread, token = self._delivery(), os.getpid(), threading.get_ident(), object()
        delivery.in_flight.pauses.append(thread)
        try:
            delivery.backend.pause(token)
            yield
        finally:
            if os.getpid() == process:
                delivery.in_flight.pauses.remove(thread)
                delivery.backend.resume(token)

    def warm(self) -> None:
        """Starts all workers now, and waits until they are ready."""
        self._warm(self._delivery().backend.width)

    @property
    def nvrtc(self) -> NvrtcInfo:
        return NvrtcInfo(self._resolver.toolkit.library, lambda: self._deliveries.get().backend.hello or self._warm(1))

    def _warm(self, count: int) -> Hello:
        delivery = self._delivery()
        ready = delivery.backend.ready(count)
        if ready is None:
            delivery.in_flight.check_can_wait()
            ready = delivery.backend.warm(count)
        return ready
