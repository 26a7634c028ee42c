"""A pool's arguments, checked once, for every kind of pool."""

import os
import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from .._base.errors import NvrtcUnavailable
from .._base.numbers import whole_number
from .._base.room import with_room
from .._base.threads import log
from .._cache import Keys, open_table
from .._checkpoints.checkpoint_set import POOL_KEEPS_SECONDS
from .._cuda.toolkit import INSTALL_NVRTC, find_toolkit
from .._joblog import writer
from .._model.job import AnyOptions, Job, StrPath
from .._resolve.memory import MemoryLimit
from .._resolve.resolver import Resolver
from .._system.machine import process_cpus, usable_cpus
from .._workers.manager import Manager
from .fallbacks import FallbackOptions, checked_fallbacks

if TYPE_CHECKING:
    from .._pack.lookup import Packs
    from .._pack.recorder import Recorder

_has_warned_of_affinity = threading.Lock()  # the first thread to take it warns, and keeps it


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
        packs: Sequence[StrPath] = (),
        *,
        clients_bring_nvrtc: bool = False,
        record: StrPath | None = None,
    ) -> None:
        self.workers = None if workers is None else whole_number(workers, "workers", 1)
        self._width, limit = self.workers or usable_cpus(), MemoryLimit.parse(memory_limit)
        self.table = open_table(cache, cache_key)
        self.keys = self.table.keys if self.table else Keys(cache_key, None)
        self.packs = _open_packs(packs, self.keys)
        toolkit = with_room(lambda: find_toolkit(nvrtc, optional=clients_bring_nvrtc or bool(self.packs)))
        log_files = (log_file,) if (log_file := writer.configured_log()) else ()
        if toolkit.library and not clients_bring_nvrtc:
            if self.table or self.packs:
                self.keys.digests(toolkit.nvrtc)
            if log_files:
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
            "nvrtc": toolkit.library or None,
            "std_headers": bool(std_headers),
            "fallbacks": checked,
            "packs": self.packs.paths if self.packs else (),
        }
        self.recorder = _open_recorder(record, self.keys)  # last, since it writes a file

    def require_nvrtc(self, what_fails: str) -> None:
        if not self.resolver.toolkit.library:
            raise no_nvrtc(what_fails)

    def local_backend(self, keep_seconds: float = POOL_KEEPS_SECONDS) -> Manager:
        if self.workers:
            _warn_if_confined(self.workers)
        return Manager(self._width, self.resolver.toolkit.nvrtc, self.resolver.limit, self.table, keep_seconds)


def no_nvrtc(what_fails: str) -> NvrtcUnavailable:
    return NvrtcUnavailable(f"{what_fails}. NVRTC was not found: {INSTALL_NVRTC}, or set NVRTC_PATH to the library")


def _warn_if_confined(workers: int) -> None:
    """Says once that the process's affinity makes workers share CPUs, although the machine has more."""
    cpus, of_machine = len(process_cpus()), os.cpu_count() or 0
    if cpus < min(workers, of_machine) and _has_warned_of_affinity.acquire(blocking=False):
        log.warning(
            "nvrtcpool's %d workers must share %d of this machine's %d CPUs, since the process's affinity allows no "
            "more: ask for fewer workers, or widen the affinity (taskset, a cpuset or OMP_PROC_BIND may have set it)",
            *(workers, cpus, of_machine),
        )


def _open_packs(paths: Sequence[StrPath] | None, keys: Keys) -> "Packs | None":
    if paths in (None, (), []):
        return None
    from .._pack.lookup import Packs  # it brings zipfile and json, which few programs need

    packs = Packs(paths, keys)
    return packs if packs.paths else None


def _open_recorder(path: StrPath | None, keys: Keys) -> "Recorder | None":
    if path is None:
        return None
    from .._pack.recorder import Recorder

    return Recorder(path, keys)
