"""The pool on this machine."""

from __future__ import annotations

import dataclasses
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from nvrtcpool_worker.wire import Hello

from .._base.frozen import FrozenMap
from .._base.machine import usable_cpus
from .._base.public import public
from .._model.binary import Binary
from .._model.job import AnyOptions, Job, StrPath
from .._resolve.link import checked_inputs, resolve_link
from .._workers import Manager, Program
from .base import BasePool
from .config import PoolConfig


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


class Pool(BasePool[Manager]):
    """Compiles in long-lived worker processes, which start as jobs need them. Safe from any thread.

    Args:
        workers: The most compiles at once. By default, the CPUs that affinity and cgroup quota allow.
        arch: For jobs that name none. By default, that of the first visible GPU.
        options, include_dirs, headers: For every job. Where they differ from a job's own, the job's win.
        timeout: Seconds of compiling, waiting not counted; None for no limit.
        memory_limit: Resident bytes a worker, or a size such as "4GiB"; None for no limit. "auto" holds all workers
            together to half of the machine's or cgroup's memory.
        cache: True for the default folder, a path, or False.
        cache_key: Names a separate table in the cache.
        accelerate: Whether to use the speed-ups that leave results unchanged.
        nvrtc: The library's path. By default NVRTC_PATH, or else it is found.
    """

    def __init__(
        self,
        workers: int | None = None,
        *,
        arch: str | int | None = None,
        options: AnyOptions = (),
        include_dirs: Sequence[StrPath] = (),
        headers: Mapping[str, str | bytes] | None = None,
        timeout: float | None = 300,
        memory_limit: int | str | None = "auto",
        cache: bool | StrPath = True,
        cache_key: str = "cuda",
        accelerate: bool = True,
        nvrtc: StrPath | None = None,
    ) -> None:
        config = PoolConfig.checked(
            workers, arch, options, include_dirs, headers, timeout, memory_limit, cache, cache_key, accelerate, nvrtc
        )
        width, program = config.workers or usable_cpus(), Program(config.table.store.folder if config.table else None)
        super().__init__(config, partial(Manager, width, config.toolkit.library, config.limit, program))

    @property
    def arguments(self) -> dict[str, Any]:
        """The keyword arguments, all but `workers`, for a pool like this one in another process."""
        return dict(self._config.arguments)

    def link(
        self, inputs: Iterable[Binary | bytes], *, arch: str | int | None = None, options: AnyOptions = ()
    ) -> Binary:
        """Links PTX, relocatable cubins or LTO IR into one cubin, in a worker. One PTX input is just assembled."""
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


_default: dict[str, Pool] = {}


def default_pool() -> Pool:
    # Threads that race here each make a pool, which starts nothing, and all get the same one.
    return _default.get("pool") or _default.setdefault("pool", Pool())


@public
def compile(source_or_job: str | bytes | Job, **fields: Any) -> Binary:
    """Compiles one job in a process-wide pool that is made on first use."""
    return default_pool().compile(source_or_job, **fields)
