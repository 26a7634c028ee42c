"""Results by request.

The key covers all that is known before compiling. Which files a compile reads is known only afterwards, so an entry
lists them, and serves only while they are unchanged. One key can thus have several entries: the newest lies under the
key itself, and names the earlier ones.
"""

import os
from collections.abc import Iterator
from typing import NamedTuple

from nvrtcpool_worker import files, wire
from nvrtcpool_worker.nvrtc import identity

from .._base.errors import ConfigError
from .._base.machine import absolute, cache_folder, parse_size
from .._resolve.resolver import ResolvedJob
from .store import Store

_DEFAULT_SIZE = 4 << 30
_MAX_EARLIER = 32


class _Entry(NamedTuple):
    key: str
    earlier: tuple[str, ...]
    dependencies: tuple[wire.Dependency, ...]
    log: str
    outputs: dict[str, bytes]
    lowered_names: dict[str, str]
    seconds: float
    method: wire.Method = "plain"
    explanation: str = ""

    @property
    def variant(self) -> str:
        return files.digest_of(wire.pack([each[:2] for each in self.dependencies]))[:8].hex()


class Table:
    def __init__(self, store: Store, name: str, salt: object) -> None:
        """`salt` stands for all that results depend on besides the job."""
        import hashlib  # it loads OpenSSL, which a pool without a cache need not wait for

        self.store = store
        self._salted = hashlib.sha256(wire.pack((name, salt)))

    def key(self, job: ResolvedJob) -> str:
        request, digest = job.request, self._salted.copy()
        if isinstance(request, wire.Link):
            digest.update(wire.pack(("link", _identity_or_none(request.library), request.flags, request.inputs)))
        else:
            directory = request.directory if job.settings.records_paths else None
            headers = sorted(request.headers.items())
            words = request.name, request.name_expressions, request.flags, request.toolkit_dirs
            digest.update(wire.pack(("compile", words, headers, directory)))
            digest.update(request.source)
        return digest.hexdigest()

    def get(self, key: str, job: ResolvedJob) -> wire.Result | None:
        any_method = isinstance(job.request, wire.Link) or job.request.accelerate
        for entry in self._entries(key):
            if (any_method or entry.method == "plain") and files.unchanged(entry.dependencies, job.directory):
                made = entry.log, entry.outputs, entry.lowered_names, entry.seconds
                return wire.Result(None, *made, None, entry.method, entry.explanation)
        return None

    def put(self, key: str, result: wire.Result) -> None:
        assert result.status is None and result.dependencies is not None
        made = result.log, result.outputs, result.lowered_names, result.seconds
        entry = _Entry(key, (), result.dependencies, *made, result.method, result.explanation)
        if entry.dependencies and (newest := self._read(key, key)):
            if newest.variant != entry.variant:
                self.store.write(f"{key}-{newest.variant}", wire.pack(newest))
            earlier = [each for each in dict.fromkeys((newest.variant, *newest.earlier)) if each != entry.variant]
            entry = entry._replace(earlier=tuple(earlier[:_MAX_EARLIER]))
        self.store.write(key, wire.pack(entry))

    def _entries(self, key: str) -> Iterator[_Entry]:
        if newest := self._read(key, key):
            yield newest
            yield from filter(None, (self._read(f"{key}-{variant}", key) for variant in newest.earlier))

    def _read(self, name: str, key: str) -> _Entry | None:
        if (payload := self.store.read(name)) is None:
            return None
        try:
            entry = _Entry(*wire.unpack(payload))
        except (ValueError, TypeError):
            return None
        return entry if entry.key == key else None


def open_store(cache: object = True) -> Store:
    if cache is not True and not (isinstance(cache, (str, os.PathLike)) and os.fspath(cache)):
        raise ConfigError(f"cache must be True, False or a folder's path, not {cache!r}")
    size = os.environ.get("NVRTCPOOL_CACHE_SIZE")
    limit = parse_size(size, "NVRTCPOOL_CACHE_SIZE") if size else _DEFAULT_SIZE
    return Store(absolute(cache) if isinstance(cache, (str, os.PathLike)) else cache_folder(), limit)


def open_table(cache: object, name: object, salt: object) -> Table | None:
    if not isinstance(name, str):
        raise ConfigError(f"cache_key must be a string, not {name!r}")
    return None if cache is False or cache is None else Table(open_store(cache), name, salt)


def _identity_or_none(library: str) -> tuple[int, ...] | None:
    try:
        return identity(library)
    except OSError:  # then the link will fail, and say why
        return None
