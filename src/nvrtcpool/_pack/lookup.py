"""Serves jobs from packs, by the cache's rules."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

from nvrtcpool_worker.common import wire

from .._base.errors import ConfigError
from .._cache import Keys, why_uncacheable
from .._cache.entries import first_to_serve, keys_to_try, why_no_entry
from .._cache.spoiled import fault_in
from .._resolve.resolver import ResolvedJob
from .._system.machine import absolute
from .format import Pack, PackedNvrtc


class Packs:
    def __init__(self, paths: object, keys: Keys) -> None:
        if isinstance(paths, (str, bytes, os.PathLike)) or not isinstance(paths, Iterable):
            raise ConfigError(f"packs must be a sequence such as ['kernels.pack'], not {paths!r}")
        self.paths = tuple(map(checked_path, paths))
        self._packs, self._keys = list(map(Pack, self.paths)), keys

    def look_up(self, job: ResolvedJob) -> wire.Result | str:
        """A result, or the reason why there is none. Raises ConfigError if a pack is damaged."""
        if isinstance(job.request, wire.Link):
            return "packs hold no links"
        if not job.settings.cacheable:
            return why_uncacheable(job)
        reasons = []
        for pack in self._packs:
            with pack.reading():
                found = self._find(pack, job)
            if isinstance(found, wire.Result):
                return found
            reasons.append(f"in the pack {pack.path}, {found}")
        return "; ".join(reasons)

    def _find(self, pack: Pack, job: ResolvedJob) -> wire.Result | str:
        if job.toolkit.library:
            digests = self._keys.digests(job.toolkit.nvrtc)
            jobs = [(job, digests)] * any(each.digests == digests for each in pack.compilers)
        else:
            jobs = [(variant, each.digests) for each in pack.compilers for variant in _as_given(each, job)]
        objection = None
        for candidate, digests in jobs:
            keys = keys_to_try(self._keys.of(candidate, digests), candidate)
            found = first_to_serve(chain.from_iterable(map(pack.entries, keys)), keys[0], candidate, fault_in)
            if isinstance(found, wire.Result):
                return found
            objection = objection or found
        return objection or self._why_no_entry(pack, job, has_its_nvrtc=bool(jobs))

    def _why_no_entry(self, pack: Pack, job: ResolvedJob, *, has_its_nvrtc: bool) -> str:
        if not pack.compilers:
            return "there are no jobs"
        if not has_its_nvrtc:
            theirs, ours = sorted({compiler.name for compiler in pack.compilers}), job.toolkit.nvrtc.settings
            but = f", and this one has {' and '.join(ours)} in its environment" if ours else ""
            return f"the binaries are of another NVRTC: {', '.join(theirs)}{but}"
        if pack.archs and job.arch not in pack.archs:
            return f"the binaries are for {', '.join(pack.archs)}, and not for {job.arch}"
        if isinstance(job.request, wire.Compile) and job.request.verbatim not in pack.verbatim:
            if job.request.verbatim:
                return "no job was recorded, and only recorded jobs serve a program under `run`"
            return "every job was recorded from a program under `run`, and such jobs serve no pool"
        if self._keys.name not in pack.cache_keys:
            return f"the jobs have another cache_key: {', '.join(map(repr, pack.cache_keys))}"
        return why_no_entry(job, "no entry has this source with this name and these flags")


def checked_path(path: object) -> str:
    if not isinstance(path, (str, os.PathLike)) or "\0" in (text := os.fsdecode(path)) or not text:
        raise ConfigError(f"{path!r} is not the path of a pack (for a zipped package, use importlib.resources.as_file)")
    return str(absolute(text))


def _as_given(compiler: PackedNvrtc, job: ResolvedJob) -> Iterator[ResolvedJob]:
    """The job as the pack's builder would have resolved it: with its toolkit, here or at this folder's real path."""
    assert isinstance(job.request, wire.Compile)
    folders = job.toolkit._replace(include_dirs=compiler.include_dirs).folders(job.request.std_headers)
    real = os.path.realpath(job.directory) if job.settings.records_paths else job.directory
    for directory in dict.fromkeys((job.directory, real)):
        yield replace(job, request=job.request._replace(toolkit_dirs=folders, directory=directory))
