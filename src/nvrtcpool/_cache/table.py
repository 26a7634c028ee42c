"""The cache's entries by key.

One key can have several entries, for several versions of the headers. The newest lies under the key itself, and names
the earlier entries. docs/cache.md describes the format.
"""

import os
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from nvrtcpool_worker.common import wire

from .._base.errors import ConfigError
from .._base.numbers import parse_size
from .._resolve.resolver import ResolvedJob
from .._system.machine import absolute, cache_folder
from .entries import Entry, first_to_serve, keys_to_try, why_no_entry
from .keys import Keys
from .spoiled import doubt_about
from .store import Store

_DEFAULT_SIZE = 4 << 30
_MAX_EARLIER = 32


class Miss(NamedTuple):
    key: str
    reason: str
    inodes: dict[str, int]  # of the entries under each of the job's keys, just before they were read


class Table:
    def __init__(self, store: Store, name: object) -> None:
        self.store, self.keys = store, Keys(name, store.folder)

    def get(self, key: str, job: ResolvedJob) -> wire.Result | Miss:
        keys = keys_to_try(key, job)
        if isinstance(found := self._find(keys, job), str):
            inodes = {each: self.store.inode(each) for each in keys}
            # An entry that was written before we took its inode would not make the miss stale, so we look again.
            if not any(inodes.values()) or isinstance(found := self._find(keys, job), str):
                return Miss(key, found, inodes)
        return found

    def is_stale(self, miss: Miss) -> bool:
        """Whether an entry that could serve the job has been written since."""
        return any(self.store.inode(key) not in (0, inode) for key, inode in miss.inodes.items())

    def put(self, key: str, job: ResolvedJob, result: wire.Result) -> None:
        entry = Entry.of(key, job, result)
        if (result.dependencies or any(entry.pins)) and (newest := self._read(entry.key, entry.key)):
            if newest.variant != entry.variant:
                self.store.write(f"{entry.key}-{newest.variant}", wire.pack(newest))
            earlier = [each for each in dict.fromkeys((newest.variant, *newest.earlier)) if each != entry.variant]
            entry = entry._replace(earlier=tuple(earlier[:_MAX_EARLIER]))
        self.store.write(entry.key, wire.pack(entry))

    def _find(self, keys: tuple[str, ...], job: ResolvedJob) -> wire.Result | str:
        entries = chain.from_iterable(map(self._entries, keys))
        return first_to_serve(entries, keys[0], job, doubt_about) or why_no_entry(job)

    def _entries(self, key: str) -> Iterator[Entry]:
        if newest := self._read(key, key):
            yield newest
            yield from filter(None, (self._read(f"{key}-{variant}", key) for variant in newest.earlier))

    def _read(self, name: str, key: str) -> Entry | None:
        if (payload := self.store.read(name)) is None:
            return None
        try:
            entry = Entry(*wire.unpack(payload))
        except (ValueError, TypeError):
            return None
        return entry if entry.key == key else None


def open_store(cache: object = True) -> Store:
    if cache is not True and not (isinstance(cache, (str, os.PathLike)) and os.fspath(cache)):
        raise ConfigError(f"cache must be True, False or a folder's path, not {cache!r}")
    size = os.environ.get("NVRTCPOOL_CACHE_SIZE")
    limit = parse_size(size, "NVRTCPOOL_CACHE_SIZE") if size else _DEFAULT_SIZE
    return Store(absolute(cache) if isinstance(cache, (str, os.PathLike)) else cache_folder(), limit)


def open_table(cache: object, name: object) -> Table | None:
    return None if cache is False or cache is None else Table(open_store(cache), name)
