"""A pool's arguments, checked once, for every kind of pool."""

from collections.abc import Mapping, Sequence
from typing import Any

from .._base.machine import usable_cpus
from .._base.numbers import whole_number
from .._base.room import with_room
from .._cache import open_table
from .._cuda.toolkit import find_toolkit
from .._joblog import writer
from .._model.job import AnyOptions, Job, StrPath
from .._resolve.memory import MemoryLimit
from .._resolve.resolver import Resolver
from .._workers.checkpoint_set import POOL_KEEPS_SECONDS
from .._workers.manager import Manager
from .fallbacks import FallbackOptions, checked_fallbacks


class PoolConfig:
    def __init__(
        self,
        workers: int | None = None,
        arch: str | int | None = None,
        options: AnyOptions = (),
        include_dirs: Sequence[StrPath] = (),
        headers: Mapping[str, str | bytes] | None = None,
        timeout: float | None = None,
        memory_limit: int | str | None = "auto",
        cache: bool | StrPath = True,
        cache_key: str = "cuda",
        accelerate: bool = True,
        nvrtc: StrPath | None = None,
        std_headers: bool = False,
        fallbacks: FallbackOptions = (),
        *,
        clients_bring_nvrtc: bool = False,
    ) -> None:
        self.workers = None if workers is None else whole_number(workers, "workers", 1)
        self._width, limit = self.workers or usable_cpus(), MemoryLimit.parse(memory_limit)
        toolkit = with_room(lambda: find_toolkit(nvrtc, optional=clients_bring_nvrtc))
        self.table = open_table(cache, cache_key)
        if self.table and not clients_bring_nvrtc:
            self.table.salt(toolkit.nvrtc)
        log_files = (log,) if (log := writer.configured_log()) else ()
        if log_files and not clients_bring_nvrtc:
            writer.prepare(toolkit.nvrtc, self.table)
        fields: dict[str, Any] = {"arch": arch, "options": options, "include_dirs": include_dirs, "timeout": timeout}
        job, checked = Job("", headers=headers or {}, std_headers=std_headers, **fields), checked_fallbacks(fallbacks)
        self.resolver = Resolver(
            job, toolkit, limit, accelerate=accelerate, track=bool(self.table), fallbacks=checked, log_files=log_files
        )
        # All but `workers`, for a like pool in another process.
        self.arguments: dict[str, Any] = {
            **{name: getattr(job, name) for name in ("arch", "options", "include_dirs", "headers", "timeout")},
            "memory_limit": memory_limit,
            "cache": self.table.store.folder if self.table else False,
            "cache_key": cache_key,
            "accelerate": accelerate,
            "nvrtc": toolkit.library,
            "std_headers": bool(std_headers),
            "fallbacks": checked,
        }

    def local_backend(self, keep_seconds: float = POOL_KEEPS_SECONDS) -> Manager:
        return Manager(self._width, self.resolver.toolkit.nvrtc, self.resolver.limit, self.table, keep_seconds)
