"""Results by request.

The key covers all that is known before compiling. Which files a compile reads is known only afterwards, so an entry
lists them, and serves only while they are unchanged. One key can thus have several entries: the newest lies under the
key itself, and names the earlier entries. docs/cache.md describes the format.
"""

import os
import resource
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, NamedTuple

from nvrtcpool_worker.common import files, printed, wire
from nvrtcpool_worker.common.files import identity, library_files
from nvrtcpool_worker.common.flag_table import CACHE, Facts
from nvrtcpool_worker.common.flags import parse

from .._base.errors import ConfigError, NvrtcUnavailable
from .._base.machine import absolute, cache_folder
from .._base.numbers import parse_size
from .._cuda.toolkit import Library
from .._resolve.resolver import ResolvedJob
from .libraries import digests_of
from .roots import Grouped, Pins, folders_of, grouped, pins
from .store import Store

# Raise this with any change of ours that can alter a result or what it is known to depend on. Old entries then miss.
RESULTS_VERSION = 2

_DEFAULT_NAME = "cuda"
_DEFAULT_SIZE = 4 << 30
_MAX_EARLIER = 32
_FAILED = "NVRTC_ERROR_COMPILATION"
_INHERITED_LIMITS = resource.RLIMIT_AS, resource.RLIMIT_DATA, resource.RLIMIT_STACK


class _Entry(NamedTuple):
    key: str
    earlier: tuple[str, ...]
    pins: Pins
    dependencies: Grouped
    log: str
    outputs: dict[str, bytes]
    lowered_names: dict[str, str]
    seconds: float
    method: wire.Method
    explanation: str
    fallback: tuple[str, ...] | None

    @property
    def variant(self) -> str:
        contents = [[each[:2] for each in group] for group in self.dependencies]
        return files.digest_of(wire.pack((self.pins, contents)))[:8].hex()


class Miss(NamedTuple):
    key: str
    reason: str
    inodes: dict[str, int]  # of the entries under each of the job's keys, just before they were read


class Table:
    def __init__(self, store: Store, name: str) -> None:
        self.store, self.name = store, name
        self._salts: dict[tuple[int, ...], Any] = {}

    def salt(self, nvrtc: Library) -> Any:
        """A hash that has begun with all that results depend on besides their jobs."""
        if nvrtc.identity not in self._salts:
            import hashlib  # it loads OpenSSL, which a pool without a cache need not wait for

            try:
                paths = library_files(nvrtc.path, nvrtc.builtins)
                library = digests_of(paths, self.store.folder)
                if identity(*paths) != nvrtc.identity:
                    raise OSError("it is being replaced")
            except OSError as error:
                raise NvrtcUnavailable(f"cannot read NVRTC at {nvrtc.path} ({error}): try again") from None
            self._salts[nvrtc.identity] = hashlib.sha256(wire.pack((self.name, library, RESULTS_VERSION)))
        return self._salts[nvrtc.identity].copy()

    def key(self, job: ResolvedJob) -> str:
        """What is added here belongs in `key_parts` too."""
        request, digest = job.request, self.salt(job.toolkit.nvrtc)
        if isinstance(request, wire.Link):
            digest.update(wire.pack(("link", self._linker(request.library), request.flags, request.inputs)))
        else:
            directory = request.directory if job.settings.records_paths else None
            words = folders_of(job).layout, request.name.rpartition("/")[1:], request.name_expressions
            kind = "compile with --pch" if request.pch else "compile"  # its log may lack the headers' warnings
            digest.update(wire.pack((kind, words, sorted(request.headers.items()), directory, request.verbatim)))
            digest.update(request.source)
        key: str = digest.hexdigest()
        return key

    def get(self, key: str, job: ResolvedJob) -> wire.Result | Miss:
        keys: tuple[str, ...] = (key, _fallback_key(key, job)) if job.fallbacks else (key,)
        failure = _failure_key(key) if _is_verbatim(job) else None
        keys += (failure,) if failure else ()
        if isinstance(found := self._find(keys, failure, job), str):
            inodes = {each: self.store.inode(each) for each in keys}
            # An entry that was written before we took its inode would not make the miss stale, so we look again.
            if not any(inodes.values()) or isinstance(found := self._find(keys, failure, job), str):
                return Miss(key, found, inodes)
        return found

    def is_stale(self, miss: Miss) -> bool:
        """Whether an entry that could serve the job has been written since."""
        return any(self.store.inode(key) not in (0, inode) for key, inode in miss.inodes.items())

    def put(self, key: str, job: ResolvedJob, result: wire.Result) -> None:
        assert is_worth_keeping(job, result) and result.dependencies is not None
        key = _failure_key(key) if result.status else _fallback_key(key, job) if result.fallback else key
        folders = folders_of(job)
        groups = grouped(result.dependencies, folders)
        made = result.log, result.outputs, result.lowered_names, result.seconds, result.method, result.explanation
        entry = _Entry(key, (), pins(job, folders, groups, result), groups, *made, result.fallback)
        if (result.dependencies or any(entry.pins)) and (newest := self._read(key, key)):
            if newest.variant != entry.variant:
                self.store.write(f"{key}-{newest.variant}", wire.pack(newest))
            earlier = [each for each in dict.fromkeys((newest.variant, *newest.earlier)) if each != entry.variant]
            entry = entry._replace(earlier=tuple(earlier[:_MAX_EARLIER]))
        self.store.write(key, wire.pack(entry))

    def _find(self, keys: tuple[str, ...], failure: str | None, job: ResolvedJob) -> wire.Result | str:
        """An entry under the key `failure` is a failed compile's."""
        reason = None
        for entry in chain.from_iterable(map(self._entries, keys)):
            if (objection := _objection(entry, job)) is None:
                made = entry.log, entry.outputs, entry.lowered_names, entry.seconds, None, entry.method
                read, status = _read(entry, job), _FAILED if entry.key == failure else None
                return wire.Result(status, *made, entry.explanation, read=read, cached=True, fallback=entry.fallback)
            reason = reason or objection
        return reason or _no_entry(job)

    def _linker(self, library: str) -> list[bytes] | None:
        try:
            return digests_of([library], self.store.folder)
        except OSError:  # then the link will fail, and say why
            return None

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


def open_table(cache: object, name: object) -> Table | None:
    if not isinstance(name, str):
        raise ConfigError(f"cache_key must be a string, not {name!r}")
    return None if cache is False or cache is None else Table(open_store(cache), name)


def why_uncacheable(job: ResolvedJob) -> str:
    return f"the flag {_first_flag(job, lambda facts: CACHE not in facts.safe)} cannot be cached"


def key_parts(job: ResolvedJob, table: Table | None) -> dict[str, object]:
    """All that `Table.key` covers but the library, in parts that a user would recognise."""
    parts: dict[str, object]
    if isinstance(request := job.request, wire.Link):
        parts = {"source": request.inputs, "headers": [], "flags": request.flags, "names": ()}
    else:
        parts = {"source": request.source, "headers": sorted(request.headers.items())}
        parts["flags"] = folders_of(job).layout, request.pch, request.verbatim
        parts["names"] = request.name.rpartition("/")[2], request.name_expressions
        if job.settings.records_paths:
            parts["directory"] = request.directory
    if table and table.name != _DEFAULT_NAME:
        parts["cache_key"] = table.name
    return parts


def is_worth_keeping(job: ResolvedJob, result: wire.Result) -> bool:
    """Jitify finds a kernel's headers by compiles that must fail, for want of a header, and those take seconds."""
    if result.status is None:
        return True
    return result.status == _FAILED and _is_verbatim(job) and printed.missing_header(result.log) is not None


def _no_entry(job: ResolvedJob) -> str:
    reason = "no entry has this source, these flags and this NVRTC"
    if job.settings.records_paths and isinstance(job.request, wire.Compile):
        return f"{reason} in {job.directory}, a path that {_first_flag(job, lambda facts: facts.paths)} records"
    return reason


def _first_flag(job: ResolvedJob, test: Callable[[Facts], bool]) -> str:
    """A flag that lacks its value may have taken the flag that we look for."""
    return next((" ".join(each.words) for each in parse(job.settings.flags) if test(each.facts)), "(unknown)")


def _is_verbatim(job: ResolvedJob) -> bool:
    return isinstance(job.request, wire.Compile) and job.request.verbatim


def _failure_key(key: str) -> str:
    """An earlier release would take any entry under the job's own key for a success."""
    return _derived_key(key, _FAILED)


def _fallback_key(key: str, job: ResolvedJob) -> str:
    """The key of a result that a fallback gave. Under other limits, the job might not have needed a fallback."""
    limits = job.timeout, job.memory_limit, [resource.getrlimit(each) for each in _INHERITED_LIMITS]
    accelerated = isinstance(job.request, wire.Compile) and job.request.accelerate
    return _derived_key(key, job.fallbacks, limits, accelerated)


def _derived_key(key: str, *facts: object) -> str:
    return key[:24] + files.digest_of(wire.pack((key, *facts))).hex()


def _read(entry: _Entry, job: ResolvedJob) -> tuple[str, ...]:
    """The user's files among the entry's dependencies."""
    folders = folders_of(job)
    groups = zip(
        (*folders.roots, "")[folders.toolkit_roots :], entry.dependencies[folders.toolkit_roots :], strict=True
    )
    return tuple(
        os.path.join(root, path) for root, group in groups for path, digest, _ in group if files.is_contents(digest)
    )


def _wants_lto(job: ResolvedJob) -> bool:
    return any(flag.name == "dlink-time-opt" for flag in parse(job.request.flags))


def _objection(entry: _Entry, job: ResolvedJob) -> str | None:
    if entry.method != "plain" and isinstance(job.request, wire.Compile) and not job.request.accelerate:
        return f"its entry was made with a speed-up ({entry.method}), and accelerate is off"
    if not entry.outputs.keys() & {"cubin", "ltoir"} and len(entry.outputs.get("ptx", b"")) <= 1 and _wants_lto(job):
        return "its entry lacks the LTO IR, which an earlier release could not get from NVRTC 11"
    roots = folders_of(job).roots
    for pin, root in zip(entry.pins, roots, strict=True):
        if pin not in (None, root):
            return f"its entry may record the path {pin}, which is now {root}"
    for group, folder in zip(entry.dependencies, (*roots, job.directory), strict=True):
        if group and (path := files.first_change(group, folder)):
            return f"{path} has changed, appeared or gone"
    return None
