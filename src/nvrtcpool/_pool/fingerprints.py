"""Digests of all that a job's failure could depend on, by which a sweep knows whether an old failure still stands."""

import hashlib
import os
from collections.abc import Callable, Collection
from functools import lru_cache
from typing import NamedTuple

from nvrtcpool_worker.common import printed, wire

from .._base.errors import ConfigError
from .._bundle import snapshot
from .._bundle.reproducer import Reproducer
from .._model.errors import CompileError
from .._model.job import Job
from .config import PoolConfig

_SEARCHES_KEPT = 16


class _Headers(NamedTuple):
    digest: bytes
    paths: Collection[str]  # all that were looked at, whether or not a file is there


class Fingerprints:
    """For one sweep. A job that the pool would refuse has no fingerprint."""

    def __init__(self, config: PoolConfig) -> None:
        self._config = config
        self._first_seen = lru_cache(_SEARCHES_KEPT)(_look)

    def of(self, job: Job) -> str | None:
        """With its headers as they were when this sweep first looked."""
        return self._of(job, self._first_seen)[0]

    def after(self, job: Job, error: CompileError) -> str | None:
        """With its headers as they are now. None if the compile looked for a header that the search for them misses."""
        fingerprint, paths = self._of(job, _look)
        missing = printed.missing_header(error.log)
        if missing and not any(f"/{path}".endswith(os.path.normpath(f"/{missing}")) for path in paths):
            return None
        return fingerprint if all(os.path.normpath(path) in paths for path in _files_read(error)) else None

    def _of(self, job: Job, look: Callable[[snapshot.Search], _Headers]) -> tuple[str | None, Collection[str]]:
        try:
            resolved = self._config.resolver.resolve(job)
            request, nvrtc = resolved.request, resolved.toolkit.nvrtc
            assert isinstance(request, wire.Compile)
            headers = look(snapshot.Search.of(request))
        except (ConfigError, OSError):
            return None, ()
        parts = (
            (request.source, request.name, sorted(request.headers.items()), request.name_expressions, request.flags),
            (resolved.timeout, resolved.memory_limit, resolved.fallbacks, resolved.settings.ptx_version),
            (self._config.keys.digests(nvrtc) if nvrtc.path else None, headers.digest),
        )
        digest = hashlib.sha256(wire.pack(parts)).hexdigest()
        # A spreadsheet could take bare digits for a number.
        return f"f{digest[:15]}", headers.paths


def _look(search: snapshot.Search) -> _Headers:
    looked_at = snapshot.take(search).looked_at
    return _Headers(
        hashlib.sha256(wire.pack(sorted(looked_at.items()))).digest(), set(map(os.path.normpath, looked_at))
    )


def _files_read(error: CompileError) -> list[str]:
    if not (isinstance(known := error._reproducer, Reproducer) and isinstance(known.request, wire.Compile)):
        return []
    return [path for path in known.read or () if path not in known.request.headers]
