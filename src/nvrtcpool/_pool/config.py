"""A pool's arguments, checked once, for every kind of pool."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .._base.numbers import whole_number
from .._cache import Table, open_table
from .._cuda.toolkit import Toolkit, find_toolkit
from .._model.job import AnyOptions, Job, StrPath
from .._resolve.fallbacks import Fallbacks, checked_fallbacks
from .._resolve.memory import MemoryLimit
from .._resolve.resolver import Ladder
from .._workers import with_room


@dataclass(frozen=True, kw_only=True)
class PoolConfig:
    workers: int | None
    defaults: Job  # the arguments that apply to every job
    limit: MemoryLimit
    table: Table | None
    accelerate: bool
    fallbacks: Ladder
    toolkit: Toolkit
    arguments: Mapping[str, Any]  # all but `workers`, for a like pool in another process

    @classmethod
    def checked(
        cls,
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
        fallbacks: Fallbacks = (),
        *,
        clients_bring_nvrtc: bool = False,
    ) -> PoolConfig:
        workers = None if workers is None else whole_number(workers, "workers", 1)
        limit = MemoryLimit.parse(memory_limit)
        toolkit = with_room(lambda: find_toolkit(nvrtc, optional=clients_bring_nvrtc))
        table = open_table(cache, cache_key)
        if table and not clients_bring_nvrtc:
            table.salt(toolkit)
        job = Job(
            "",
            arch=arch,
            options=options,
            include_dirs=include_dirs,
            headers=headers or {},
            timeout=timeout,
            std_headers=std_headers,
        )
        ladder = checked_fallbacks(fallbacks)
        arguments = {
            **{name: getattr(job, name) for name in ("arch", "options", "include_dirs", "headers", "timeout")},
            "memory_limit": memory_limit,
            "cache": table.store.folder if table else False,
            "cache_key": cache_key,
            "accelerate": accelerate,
            "nvrtc": toolkit.library,
            "std_headers": bool(std_headers),
            "fallbacks": ladder,
        }
        return cls(
            workers=workers,
            defaults=job,
            limit=limit,
            table=table,
            accelerate=bool(accelerate),
            fallbacks=ladder,
            toolkit=toolkit,
            arguments=arguments,
        )
