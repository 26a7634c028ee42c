"""A job's key covers all that is known of its result before compiling. The cache and packs use the same keys."""

import resource
from pathlib import Path

from nvrtcpool_worker.common import files, wire
from nvrtcpool_worker.common.files import identity, library_files

from .._base.errors import ConfigError, NvrtcUnavailable
from .._cuda.toolkit import Library
from .._resolve.resolver import ResolvedJob
from .libraries import digest_of_settings, digests_of
from .roots import folders_of

# Shipped packs have this in their keys, so it stays. To make old entries miss, raise `entries.REVISION`.
RESULTS_VERSION = 2

FAILED = "NVRTC_ERROR_COMPILATION"
DEFAULT_NAME = "cuda"
_INHERITED_LIMITS = resource.RLIMIT_AS, resource.RLIMIT_DATA, resource.RLIMIT_STACK

Digests = tuple[bytes, ...]  # of an NVRTC's files, and of any variables that change its outputs


class Keys:
    def __init__(self, name: object, cache: Path | None) -> None:
        """`name` is the pool's `cache_key`. The libraries' digests are remembered in the folder `cache`."""
        if not isinstance(name, str):
            raise ConfigError(f"cache_key must be a string, not {name!r}")
        self.name, self.cache = name, cache
        self._digests: dict[Library, Digests] = {}

    def digests(self, nvrtc: Library) -> Digests:
        if nvrtc not in self._digests:
            import hashlib  # noqa: F401  it loads OpenSSL, which should not delay the first job

            try:
                paths = library_files(nvrtc.path, nvrtc.builtins)
                digests = (*digests_of(paths, self.cache), *digest_of_settings(nvrtc))
                if identity(*paths) != nvrtc.identity:
                    raise OSError("it is being replaced")
            except OSError as error:
                raise NvrtcUnavailable(f"cannot read NVRTC at {nvrtc.path} ({error}): try again") from None
            self._digests[nvrtc] = digests
        return self._digests[nvrtc]

    def of(self, job: ResolvedJob, nvrtc: Digests = (), name: str | None = None) -> str:
        """By default, for the job's own NVRTC and our name. What is added here belongs in `key_parts` too."""
        import hashlib

        request, nvrtc = job.request, nvrtc or self.digests(job.toolkit.nvrtc)
        digest = hashlib.sha256(wire.pack((self.name if name is None else name, nvrtc, RESULTS_VERSION)))
        if isinstance(request, wire.Link):
            digest.update(wire.pack(("link", self._linker(request.library), request.flags, request.inputs)))
        else:
            directory = request.directory if job.settings.records_paths else None
            words = folders_of(job).layout, request.name.rpartition("/")[1:], request.name_expressions
            kind = "compile with --pch" if request.pch else "compile"  # shipped packs have both
            digest.update(wire.pack((kind, words, sorted(request.headers.items()), directory, request.verbatim)))
            digest.update(request.source)
        return digest.hexdigest()

    def _linker(self, library: str) -> list[bytes] | None:
        try:
            return digests_of([library], self.cache)
        except OSError:  # then the link will fail, and say why
            return None


def key_parts(job: ResolvedJob, name: str) -> dict[str, object]:
    """All that a key covers but the library, in parts that a user would recognise."""
    parts: dict[str, object]
    if isinstance(request := job.request, wire.Link):
        parts = {"source": request.inputs, "headers": [], "flags": request.flags, "names": ()}
    else:
        parts = {"source": request.source, "headers": sorted(request.headers.items())}
        parts["flags"] = folders_of(job).layout, request.pch, request.verbatim
        parts["names"] = request.name.rpartition("/")[2], request.name_expressions
        if job.settings.records_paths:
            parts["directory"] = request.directory
    if name != DEFAULT_NAME:
        parts["cache_key"] = name
    return parts


def failure_key(key: str) -> str:
    """An earlier release would take any entry under the job's own key for a success."""
    return _derived_key(key, FAILED)


def fallback_key(key: str, job: ResolvedJob) -> str:
    """The key of a result that a fallback gave. Under other limits, the job might not have needed a fallback."""
    limits = job.timeout, job.memory_limit, [resource.getrlimit(each) for each in _INHERITED_LIMITS]
    accelerated = isinstance(job.request, wire.Compile) and job.request.accelerate
    return _derived_key(key, job.fallbacks, limits, accelerated)


def _derived_key(key: str, *facts: object) -> str:
    return key[:24] + files.digest_of(wire.pack((key, *facts))).hex()
