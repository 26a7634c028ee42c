"""Lets an entry serve in another place.

A job's *roots* are the absolute folders from which it finds files: the toolkit's, the source's and the include
folders. The key holds only how they lie within each other, and an entry's paths start from them. An entry is *pinned*
to each root whose path could have got into its result.
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from nvrtcpool_worker import files, wire
from nvrtcpool_worker.dependencies import tidy
from nvrtcpool_worker.flags import parse
from nvrtcpool_worker.nvrtc import to_c
from nvrtcpool_worker.text import spliced

from .._resolve.resolver import ResolvedJob

# A program can compute with its own path, and leave no trace of it in the outputs. A macro can build an absolute one.
_KNOWS_ITS_PLACE = rb"FILE__|__builtin_FILE|source_location|#[ \t]*include[ \t]+[A-Za-z_]"

Pins = tuple[str | None, ...]
Grouped = tuple[tuple[wire.Dependency, ...], ...]  # for each root, and last for the working directory


class Places(NamedTuple):
    roots: tuple[str, ...]  # none lies within another, but the toolkit's may within the user's
    toolkit_roots: int  # how many, at the front
    layout: bytes  # the folders and the flags, without the roots


def places_of(job: ResolvedJob) -> Places:
    if isinstance(job.request, wire.Link):
        return Places((), 0, b"")
    return _places(job.request.name.rpartition("/")[0], job.settings.flags, job.request.toolkit_dirs)


@lru_cache(maxsize=256)
def _places(source_folder: str, words: tuple[str, ...], toolkit_dirs: tuple[str, ...]) -> Places:
    flags = parse(words)
    own = [source_folder, *(flag.value for flag in flags if flag.name == "include-path")]
    of_toolkit = _outermost(toolkit_dirs)
    roots = of_toolkit + _outermost(folder for folder in own if _locate(folder, of_toolkit) is None)

    def relative(folder: str) -> object:
        return _locate(folder, roots) or folder

    others = [relative(flag.value) if flag.name == "include-path" else flag.words for flag in flags]
    return Places(roots, len(of_toolkit), wire.pack((relative(source_folder), others, [*map(relative, toolkit_dirs)])))


def grouped(dependencies: Iterable[wire.Dependency], places: Places) -> Grouped:
    groups: list[list[wire.Dependency]] = [[] for _ in range(len(places.roots) + 1)]
    for path, digest, signature in dependencies:
        index, rest = _locate(path, places.roots) or (-1, path)
        groups[index].append((rest or ".", digest, signature))
    return tuple(map(tuple, groups))


def pins(job: ResolvedJob, places: Places, groups: Grouped, result: wire.Result) -> Pins:
    request, roots = job.request, places.roots
    if isinstance(request, wire.Link) or job.settings.records_paths or _may_know_its_place(request, places, groups):
        return roots
    made = b"\n".join([*result.outputs.values(), to_c(result.log), *map(to_c, result.lowered_names.values())])
    return tuple(root if any(form in made for form in _forms(root)) else None for root in roots)


def _may_know_its_place(request: wire.Compile, places: Places, groups: Grouped) -> bool:
    if any(path.startswith("/") for path, _, _ in groups[-1]):  # an absolute include, or a folder spelled otherwise
        return True
    # A path that leads from a root of the user's into the toolkit holds only while the one lies within the other.
    inner = (_locate(root, places.roots[places.toolkit_roots :]) for root in places.roots[: places.toolkit_roots])
    paths = (*places.roots, *(found[1] for found in inner if found))
    words = [*request.name_expressions, *(flag.value for flag in parse(request.flags) if flag.name != "include-path")]
    if any(_knows_its_place(text, paths) for text in (request.source, *request.headers.values(), *map(to_c, words))):
        return True
    own = zip((*places.roots, request.directory)[places.toolkit_roots :], groups[places.toolkit_roots :], strict=True)
    return any(
        _file_knows_its_place(f"{root}/{path}", digest, paths)
        for root, group in own
        for path, digest, _ in group
        if files.is_contents(digest)
    )


@lru_cache(maxsize=8192)
def _file_knows_its_place(path: str, digest: bytes, paths: tuple[str, ...]) -> bool:
    try:
        with open(path, "rb") as file:
            text = file.read()
    except OSError:
        return True
    return files.digest_of(text) != digest or _knows_its_place(text, paths)


def _knows_its_place(text: bytes, paths: tuple[str, ...]) -> bool:
    text = spliced(text)
    return re.search(_KNOWS_ITS_PLACE, text) is not None or any(to_c(path) in text for path in paths)


def _forms(root: str) -> tuple[bytes, ...]:
    """As text, as a log has it, and as PTX lists the bytes of a string."""
    path = to_c(root)
    return path, to_c(path.decode("latin-1")), ", ".join(map(str, path)).encode()


def _outermost(folders: Iterable[str]) -> tuple[str, ...]:
    """One that is spelled in a roundabout way is no root: it stays in the key as it is."""
    plain = dict.fromkeys(
        each.rstrip("/") for each in folders if each.startswith("/") and tidy(each) == each.rstrip("/")
    )
    return tuple(each for each in plain if not any(each.startswith(f"{other}/") for other in plain))


def _locate(path: str, roots: tuple[str, ...]) -> tuple[int, str] | None:
    for index, root in enumerate(roots):
        if path == root or path.startswith(f"{root}/"):
            return index, path[len(root) :].lstrip("/")
    return None
