"""Serves jobs from packs, by the cache's rules."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

from nvrtcpool_worker.common import wire
from nvrtcpool_worker.common.reasons import WhyMissed

from .._base.errors import ConfigError
from .._base.paths import absolute
from .._base.threads import log
from .._cache import Keys, why_uncacheable
from .._cache.entries import first_to_serve, keys_to_try, why_no_entry
from .._cache.spoiled import fault_in
from .._pool.attachments import Found, Miss, Store
from .._pool.config import no_nvrtc
from .._resolve.resolver import ResolvedJob
from .format import Pack, PackedNvrtc


class Packs(Store):
    """A pool's packs, as one store that is never written."""

    def __init__(self, paths: object, keys: Keys) -> None:
        if isinstance(paths, (str, bytes, os.PathLike)) or not isinstance(paths, Iterable):
            raise ConfigError(f"packs must be a sequence such as ['kernels.pack'], not {paths!r}")
        self.paths = tuple(map(checked_path, paths))
        self._packs, self._keys = list(map(Pack, self.paths)), keys

    def look_up(self, job: ResolvedJob, *, quietly: bool) -> Found:
        """Asks each pack in turn. A damaged pack is an error, and so is a miss if there is no NVRTC to compile with."""
        try:
            found = self._find_in_any(job)
        except ConfigError as damage:
            return damage
        if isinstance(found, wire.Result):
            return found
        why = "; ".join(reason.text for reason in found)
        if not job.toolkit.library:
            return no_nvrtc(f"{job.name} for {job.arch} needs compiling, because {why}")
        if not quietly:
            log.debug("%s misses the packs: %s", job.name, why)
        return Miss(tuple(found))

    def _find_in_any(self, job: ResolvedJob) -> wire.Result | list[wire.Reason]:
        """Returns the result from the first pack that serves the job, or else the reasons why none does."""
        if isinstance(job.request, wire.Link):
            return [WhyMissed.PACK_LINK()]
        if not job.settings.cacheable:
            return [why_uncacheable(job)]
        reasons = []
        for pack in self._packs:
            with pack.reading():
                found = self._find(pack, job)
            if isinstance(found, wire.Result):
                return found
            reasons.append(found._replace(text=f"in the pack {pack.path}, {found.text}"))
        return reasons

    def _find(self, pack: Pack, job: ResolvedJob) -> wire.Result | wire.Reason:
        """Looks the job up in one pack. Without an NVRTC of our own, it tries each NVRTC that built the pack."""
        if job.toolkit.library:
            digests = self._keys.digests(job.toolkit.nvrtc)
            jobs = [(job, digests)] if any(compiler.digests == digests for compiler in pack.compilers) else []
        else:
            jobs = [
                (variant, compiler.digests)
                for compiler in pack.compilers
                for variant in _as_builder_resolved(compiler, job)
            ]
        objection = None
        for candidate, digests in jobs:
            keys = keys_to_try(self._keys.of(candidate, digests), candidate)
            entries = chain.from_iterable(map(pack.entries, keys))
            found = first_to_serve(entries, keys[0], candidate, fault_in, WhyMissed.PACK_OUTDATED)
            if isinstance(found, wire.Result):
                return found
            objection = objection or found
        return objection or self._why_no_entry(pack, job, has_its_nvrtc=bool(jobs))

    def _why_no_entry(self, pack: Pack, job: ResolvedJob, *, has_its_nvrtc: bool) -> wire.Reason:
        """Explains why a pack has no entry for the job, by the broadest difference between the two."""
        if not pack.compilers:
            return WhyMissed.PACK_EMPTY()
        if not has_its_nvrtc:
            theirs, ours = sorted({compiler.name for compiler in pack.compilers}), job.toolkit.nvrtc.settings
            but = f", and this one has {' and '.join(ours)} in its environment" if ours else ""
            return WhyMissed.PACK_NVRTC(", ".join(theirs) + but)
        if pack.archs and job.arch not in pack.archs:
            return WhyMissed.PACK_ARCH(", ".join(pack.archs), job.arch)
        if isinstance(job.request, wire.Compile) and job.request.verbatim not in pack.verbatim:
            return WhyMissed.PACK_NOT_RECORDED() if job.request.verbatim else WhyMissed.PACK_RECORDED()
        if self._keys.name not in pack.cache_keys:
            return WhyMissed.PACK_KEY(", ".join(map(repr, pack.cache_keys)))
        return why_no_entry(job, WhyMissed.PACK_NO_ENTRY)


def checked_path(path: object) -> str:
    """Makes a pack's path absolute. Raises ConfigError if it is no path."""
    if not isinstance(path, (str, os.PathLike)) or "\0" in (text := os.fsdecode(path)) or not text:
        raise ConfigError(f"{path!r} is not the path of a pack (for a zipped package, use importlib.resources.as_file)")
    return str(absolute(text))


def _as_builder_resolved(compiler: PackedNvrtc, job: ResolvedJob) -> Iterator[ResolvedJob]:
    """Yields the job as the pack's builder would have resolved it, with the builder's toolkit.

    If the outputs record the working directory, it also yields the job at that directory's real path.
    """
    assert isinstance(job.request, wire.Compile)
    folders = job.toolkit._replace(include_dirs=compiler.include_dirs).folders(job.request.std_headers)
    real = os.path.realpath(job.directory) if job.settings.records_paths else job.directory
    for directory in dict.fromkeys((job.directory, real)):
        yield replace(job, request=job.request._replace(toolkit_dirs=folders, directory=directory))
