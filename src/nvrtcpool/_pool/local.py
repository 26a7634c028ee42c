"""The pool on this machine."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from .._base.machine import usable_cpus
from .._base.records import public
from .._model.binary import Binary
from .._model.job import AnyOptions, Job, StrPath
from .._resolve.fallbacks import Fallbacks
from .._workers import Manager, Program
from .config import PoolConfig
from .with_workers import PoolWithWorkers


class Pool(PoolWithWorkers[Manager]):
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
        std_headers: Whether to supply stand-ins for the C and C++ standard headers, to jobs that do not say.
        fallbacks: Options to try in turn when NVRTC dies on a job, or "auto" for lower optimisation.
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
        std_headers: bool = False,
        fallbacks: Fallbacks = (),
    ) -> None:
        config = PoolConfig.checked(
            *(workers, arch, options, include_dirs, headers, timeout, memory_limit),
            *(cache, cache_key, accelerate, nvrtc, std_headers, fallbacks),
        )
        width, program = config.workers or usable_cpus(), Program(config.table.store.folder if config.table else None)
        super().__init__(config, partial(Manager, width, config.toolkit.library, config.limit, program))


_default: dict[str, Pool] = {}


def default_pool() -> Pool:
    # Threads that race here each make a pool, which starts nothing, and all get the same one.
    return _default.get("pool") or _default.setdefault("pool", Pool())


@public
def compile(source_or_job: str | bytes | Job, **fields: Any) -> Binary:
    """Compiles one job in a process-wide pool that is made on first use."""
    return default_pool().compile(source_or_job, **fields)
