"""The cache's entries by key.

One key can have several entries, for several versions of the headers. The newest lies under the key itself, and names
the earlier entries. docs/internals/formats.md describes the format.
"""

import os
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from nvrtcpool_worker.common import wire
from nvrtcpool_worker.common.reasons import WhyMissed

from .._base.errors import ConfigError
from .._base.files import cache_folder
from .._base.numbers import parse_size
from .._base.paths import absolute
from .._resolve.resolver import ResolvedJob
from .entries import Entry, Rules, first_to_serve, keys_to_try, why_no_entry, why_not_exact
from .folder import CacheFolder
from .keys import Keys
from .spoiled import doubt_about

_DEFAULT_SIZE = 4 << 30
_MAX_EARLIER = 32
_RULES = Rules("cache", why_not_exact, doubt_about, WhyMissed.OUTDATED)


class Absence(NamedTuple):
    """What a look-up saw when no entry served the job."""

    key: str
    reason: wire.Reason
    inodes: dict[str, int]  # of the entries under each of the job's keys, just before they were read


class Table:
    """Reads and writes the entries that have one `cache_key`, in a cache's folder."""

    def __init__(self, folder: CacheFolder, name: str) -> None:
        self.folder, self.keys = folder, Keys(name, folder.path)

    def get(self, key: str, job: ResolvedJob) -> wire.Result | Absence:
        """Returns the stored result that serves the job, or else an `Absence` that says why none does."""
        keys = keys_to_try(key, job, self.keys.for_any_digest(job))
        if isinstance(found := self._find(keys, job), wire.Reason):
            inodes = {name: self.folder.inode(name) for name in keys}
            # An entry that was written before we took its inode would go unnoticed by `is_stale`, so we look again.
            if not any(inodes.values()) or isinstance(found := self._find(keys, job), wire.Reason):
                return Absence(key, found, inodes)
        return found

    def is_stale(self, absence: Absence) -> bool:
        """Whether an entry that could serve the job has been written since the look-up that missed."""
        return any(self.folder.inode(key) not in (0, inode) for key, inode in absence.inodes.items())

    def put(self, key: str, job: ResolvedJob, result: wire.Result) -> None:
        """Stores a result as its key's newest entry. An entry for other headers or paths is kept as an earlier one."""
        entry = Entry.of(key, self.keys.for_any_digest(job), job, result)
        if (result.dependencies or any(entry.pins)) and (newest := self._read(entry.key, entry.key)):
            if newest.variant != entry.variant:
                self.folder.write(f"{entry.key}-{newest.variant}", wire.pack(newest))
            earlier = [
                variant for variant in dict.fromkeys((newest.variant, *newest.earlier)) if variant != entry.variant
            ]
            entry = entry._replace(earlier=tuple(earlier[:_MAX_EARLIER]))
        self.folder.write(entry.key, wire.pack(entry))

    def _find(self, keys: tuple[str, ...], job: ResolvedJob) -> wire.Result | wire.Reason:
        entries = chain.from_iterable(map(self._entries, keys))
        return first_to_serve(entries, keys[0], job, _RULES) or why_no_entry(job, WhyMissed.NO_ENTRY)

    def _entries(self, key: str) -> Iterator[Entry]:
        """Yields the entries of one key, the newest first."""
        if newest := self._read(key, key):
            yield newest
            yield from filter(None, (self._read(f"{key}-{variant}", key) for variant in newest.earlier))

    def _read(self, name: str, key: str) -> Entry | None:
        """Reads the entry with this file name. Returns None if it is missing or damaged, or has another key."""
        if (payload := self.folder.read(name)) is None:
            return None
        try:
            entry = Entry(*wire.unpack(payload))
        except (ValueError, TypeError):
            return None
        return entry if entry.key == key else None


def open_folder(cache: object = True) -> CacheFolder:
    """The folder that the `cache` argument and the environment name."""
    if cache is not True and not (isinstance(cache, (str, os.PathLike)) and os.fspath(cache)):
        raise ConfigError(f"cache must be True, False or a folder's path, not {cache!r}")
    size = os.environ.get("NVRTCPOOL_CACHE_SIZE")
    limit = parse_size(size, "NVRTCPOOL_CACHE_SIZE") if size else _DEFAULT_SIZE
    return CacheFolder(absolute(cache) if isinstance(cache, (str, os.PathLike)) else cache_folder(), limit)
