"""The features that a pool has switched on. They attach to the core here, and one that is off is not imported.

| feature     | attaches as                                              |
| ----------- | -------------------------------------------------------- |
| packs       | the engine's first store                                 |
| the cache   | the engine's last store, and the manager's gate          |
| the log     | an observer of the engine                                |
| checkpoints | the manager's router                                     |
"""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from .._base.errors import ConfigError
from .._cuda.toolkit import Library
from .._model.job import StrPath
from .._system import per_process
from .._workers.gate import Gate
from .._workers.jobs import Jobs
from .._workers.router import Parts, Router
from .attachments import Observer, Store

if TYPE_CHECKING:
    from .._cache import Keys, Table
    from .._pack.lookup import Packs

LOG_VARIABLE = "NVRTCPOOL_LOG"


class Features:
    def __init__(self, cache: bool | StrPath, cache_key: str, packs: Sequence[StrPath], accelerate: bool) -> None:
        """Loads and opens the stores now, so that no job meets a bad argument or a failing import."""
        if not isinstance(cache_key, str):
            raise ConfigError(f"cache_key must be a string, not {cache_key!r}")
        self._cache_key, self._accelerate = cache_key, accelerate
        self.table = None if cache is False or cache is None else _open_cache(cache, cache_key)
        self._keys = self.table.keys if self.table else None
        self.packs = None if packs in (None, (), []) else _open_packs(packs, self.keys)
        self.log_files = _log_files() if os.environ.get(LOG_VARIABLE) else ()

    @property
    def keys(self) -> "Keys":
        """The `Keys` that compute the keys of this pool's jobs, made on first use if the cache is off."""
        with per_process.importing:
            from .._cache import Keys
        self._keys = self._keys or Keys(self._cache_key, None)
        return self._keys

    def prepare(self, nvrtc: Library) -> None:
        """Computes the library's digests now, since they would otherwise delay the first job."""
        if self.table or self.packs:
            self.keys.digests(nvrtc)
        if self.log_files:
            with per_process.importing:
                from .._joblog.line import nvrtc_digest
            nvrtc_digest(nvrtc, self.table)

    def stores(self) -> list[Store]:
        stores: list[Store] = [self.packs] if self.packs else []
        if not self.table:
            return [*stores, Store()]
        from .._cache import CacheStore

        return [*stores, CacheStore(self.table)]

    def observers(self) -> list[Observer]:
        if not self.log_files:
            return []
        from .._joblog.writer import JobLog

        return [JobLog(self.table)]

    def router(self) -> Callable[[Parts], Router]:
        if not self._accelerate:
            return Router
        with per_process.importing:
            from .._checkpoints.router import CheckpointRouter
        return CheckpointRouter

    def gate(self) -> Callable[[Jobs], Gate]:
        if not self.table:
            return Gate
        from .._cache import ClaimGate

        return partial(ClaimGate, table=self.table)


def _open_cache(cache: bool | StrPath, cache_key: str) -> "Table":
    with per_process.importing:
        from .._cache import Table, open_folder
    return Table(open_folder(cache), cache_key)


def _open_packs(paths: Sequence[StrPath], keys: "Keys") -> "Packs | None":
    with per_process.importing:
        from .._pack.lookup import Packs
    packs = Packs(paths, keys)
    return packs if packs.paths else None


def _log_files() -> tuple[str, ...]:
    with per_process.importing:
        from .._joblog.writer import configured_log
    return tuple(filter(None, [configured_log()]))
