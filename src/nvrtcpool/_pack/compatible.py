"""The rules of `pack_match="compatible"`, under which a pack serves as a wheel serves its fatbin.

An entry's key covers its NVRTC, its toolkit's layout, its architecture and perhaps its working directory. So the job is
looked up as each of the pack's builders would have sent it. The user's own headers are then checked as the cache checks
them, and the binary must be one that this machine can use.
"""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from nvrtcpool_worker.common import files, wire
from nvrtcpool_worker.common.flags import with_arch
from nvrtcpool_worker.common.paths import in_toolkit
from nvrtcpool_worker.common.reasons import WhyMissed

from .._base.arch import number, runs_on
from .._cache import Entry
from .._cache.libraries import digest_of_settings
from .._cache.roots import folders_of
from .._cuda import devices, releases
from .._cuda.releases import Release
from .._cuda.toolkit import Toolkit, find_toolkit
from .._resolve.link import is_relocatable
from .._resolve.resolver import ResolvedJob
from .format import Pack, PackedCompiler

_NAMES = {"cubin": "cubin", "ptx": "PTX", "ltoir": "LTO IR", "optixir": "OptiX IR", "tileir": "Tile IR"}


class Candidate(NamedTuple):
    """One way to look a job up in a pack: as if it had been sent to this compiler, from this working directory."""

    job: ResolvedJob  # its working directory is still its own, since its headers are checked from there
    compiler: PackedCompiler
    directory: str


def archs_for(pack: Pack, arch: str) -> list[str]:
    """The architectures whose binaries may serve a job for `arch`: its own, and then the nearest that runs on it."""
    return [
        arch,
        *sorted((built_for for built_for in pack.archs if runs_on(built_for, arch)), key=number, reverse=True),
    ]


def candidates(pack: Pack, job: ResolvedJob) -> Iterator[Candidate]:
    """Yields the ways to look for a compatible entry, the best first."""
    # The variables that NVRTC reads are a part of the job's options.
    settings = digest_of_settings(job.toolkit.nvrtc)
    compilers = [compiler for compiler in pack.compilers_for(job.request) if compiler.settings == settings]
    compilers.sort(key=lambda compiler: compiler.release or (0, 0), reverse=True)
    records_directory = job.settings.records_paths and isinstance(job.request, wire.Compile)
    directories = pack.directories if records_directory else [job.directory]
    for arch, compiler in product(archs_for(pack, job.arch), compilers):
        request = job.request._replace(flags=with_arch(job.request.flags, lambda _, arch=arch: arch))  # type: ignore[misc]
        moved = replace(job, request=request, arch=arch)
        # A job that names one of the toolkit's folders itself matches only as it is.
        for variant in {id(found): found for found in (with_toolkit_of(compiler, moved), moved)}.values():
            yield from (Candidate(variant, compiler, directory) for directory in directories)


def with_toolkit_of(compiler: PackedCompiler, job: ResolvedJob) -> ResolvedJob:
    """The job with the toolkit's folders that the pack's builder had, if it has any."""
    if isinstance(request := job.request, wire.Link) or (request.verbatim and not request.std_headers):
        return job
    folders = job.toolkit._replace(include_dirs=compiler.include_dirs).folders(request.std_headers)
    return replace(job, request=request._replace(toolkit_dirs=folders))


def why_not_compatible(entry: Entry, job: ResolvedJob) -> wire.Reason | None:
    """Why an entry cannot stand for the job: one of the user's own headers has changed, appeared or gone."""
    if isinstance(request := job.request, wire.Link) or not entry.has_files:
        return None
    listed = entry.files_from(job)
    toolkit = (*request.toolkit_dirs, *_installed_roots(job))
    own = [item for item in listed if not in_toolkit(item[0], toolkit)]
    while path := files.first_change(own, job.directory):
        if not (deeper := _within_new_folder(path, own, listed, toolkit, job.directory)):
            return WhyMissed.FILE_CHANGED(path)
        own = deeper
    return None


def usable_part(result: wire.Result, compiler: PackedCompiler, job: ResolvedJob) -> wire.Result | wire.Reason:
    """Holds a result to this machine's driver and linker. Returns what they can use, or why that is not enough.

    A cubin can do without the PTX or the LTO IR beside it. But under `run`, nobody knows which the program will read.
    """
    if result.status or not (release := compiler.release):
        return result
    kinds = [kind for kind in _NAMES if len(result.outputs.get(kind, b"")) > 1]  # under `run`, no output is one NUL
    too_new = {kind: why for kind in kinds if (why := _why_too_new(kind, result.outputs[kind], release, job.toolkit))}
    is_verbatim = isinstance(job.request, wire.Compile) and job.request.verbatim
    if needed := too_new.keys() & (kinds if is_verbatim else kinds[:1]):
        return too_new[min(needed)]
    return result._replace(outputs={kind: data for kind, data in result.outputs.items() if kind not in too_new})


def _why_too_new(kind: str, code: bytes, release: Release, toolkit: Toolkit) -> wire.Reason | None:
    """Why the program that must read this code is known to be too old for it.

    A driver loads the cubins of every release in its major version. All else needs a reader as new as its writer.
    """
    if kind == "ltoir" or (kind == "cubin" and is_relocatable(code)):
        reader, newest = "nvJitLink", _linker_release(toolkit)
        is_too_new = newest is not None and release > newest
    else:
        reader, newest = "a driver", devices.driver_version()
        is_too_new = newest is not None and (release[0] > newest[0] if kind == "cubin" else release > newest)
    if not (is_too_new and newest):
        return None
    return WhyMissed.PACK_TOO_NEW(_NAMES[kind], "{}.{}".format(*release), reader, "{}.{}".format(*newest))


@lru_cache(maxsize=16)
def _linker_release(toolkit: Toolkit) -> Release | None:
    return releases.of_linker(toolkit.linker())


def _installed_roots(job: ResolvedJob) -> list[str]:
    """Those of the job's own folders that are the installed toolkit's. A program under `run` has to name them."""
    installed, folders = _installed_headers(job.toolkit.library), folders_of(job)
    return [root for root in folders.roots[folders.toolkit_roots :] if in_toolkit(os.path.realpath(root), installed)]


@lru_cache(maxsize=16)
def _installed_headers(library: str) -> tuple[str, ...]:
    return tuple(map(os.path.realpath, find_toolkit(library).include_dirs)) if library else ()


def _within_new_folder(
    path: str, own: list[wire.Dependency], listed: list[wire.Dependency], toolkit: tuple[str, ...], directory: str
) -> list[wire.Dependency] | None:
    """Looks closer at a folder that has appeared, such as `cuda` in the user's working directory.

    An entry lists only the missing folder, and not each header that was sought there. But those that the search went on
    to seek in the toolkit are listed with the toolkit. Returns `own` with these in the folder's place, or else None.
    """
    others = [item for item in own if (os.path.join(directory, item[0]), item[1]) != (path, files.ABSENT)]
    if len(others) == len(own) or not os.path.isdir(path):
        return None
    starts = [f"{folder}/{os.path.basename(path)}/" for folder in toolkit]
    sought = {name.removeprefix(start) for name, _, _ in listed for start in starts if name.startswith(start)}
    return [*others, *((f"{path}/{name}", files.ABSENT, None) for name in sorted(sought))] if sought else None
