"""Collects the user's headers of jobs that have been compiled."""

import os
from collections.abc import Hashable, Mapping
from dataclasses import replace
from pathlib import Path

from nvrtcpool_worker.common import files, wire
from nvrtcpool_worker.common.flags import parse, search_path
from nvrtcpool_worker.common.paths import in_toolkit, tidy

from .._cache.path_uses import TextOf
from .._pack.jobs import Tree, identities_on_disk, same_files, with_placeholders
from . import snapshot

Digests = dict[str, bytes]  # by path, as in a list of dependencies


class Trees:
    """A pack is given away, so a job's tree holds only the files that its compile read.

    A recording is to be rebuilt for other architectures, which may read other headers. So `with_includes`, a tree also
    holds each header that an `#include` names, whatever the conditions around it.
    """

    def __init__(self, *, with_includes: bool) -> None:
        self._with_includes = with_includes
        self._trees: dict[Hashable, Tree] = {}
        self._included: dict[Hashable, Digests] = {}
        self._texts: dict[bytes, bytes] = {}  # by their digests

    def of(
        self, request: wire.Compile, dependencies: tuple[wire.Dependency, ...], text_of: TextOf | None
    ) -> tuple[Tree, Tree]:
        """A `PackedJob`'s `tree` and `nearby`. Raises OSError and ConfigError.

        `text_of` gives the headers of a job that was compiled among copies.
        """
        own = [item for item in dependencies if not in_toolkit(item[0], request.toolkit_dirs)]
        digests = {path: digest for path, digest, _ in own}
        digests |= dict.fromkeys(_parents_of_absent(request, digests), files.FOLDER)
        if self._with_includes:
            read = {path: digest for path, digest in digests.items() if files.is_contents(digest)}
            digests |= self._includes(request, read) | read
        paths = [path for path, digest in digests.items() if digest not in (files.ABSENT, files.FOLDER)]
        if text_of:
            same = same_files({path: files.which_file(signature) for path, _, signature in own if signature})
        else:
            same = same_files(identities_on_disk(paths, request.directory))

        # Jobs that differ only in the folder of their source still share the large tree.
        folder = os.path.dirname(request.name)
        nearby = {path: digests.pop(path) for path in digests.keys() - paths if folder in (path, os.path.dirname(path))}
        if (identity := (frozenset(digests.items()), frozenset(same.items()))) not in self._trees:
            held = (path for path in paths if files.is_contents(digests[path]))
            texts = {path: self._text(os.path.join(request.directory, path), digests[path], text_of) for path in held}
            self._trees[identity] = _tree(with_placeholders(texts, paths, same), digests, same)
        return self._trees[identity], _tree({}, nearby, {})

    def _text(self, path: str, digest: bytes, text_of: TextOf | None) -> bytes:
        if digest not in self._texts:
            text = text_of(digest) if text_of else Path(path).read_bytes()
            if files.digest_of(text) != digest:
                raise OSError(f"{path} has changed since the compile")
            self._texts[digest] = text
        return self._texts[digest]

    def _includes(self, request: wire.Compile, read: Digests) -> Digests:
        """What the job's real includes lead to. A library's headers are searched once for all its jobs."""
        search = snapshot.Search.of(request)
        starts = {path: files.look(os.path.join(request.directory, path))[0] for path in search.paths(search.included)}
        present = {path: digest for path, digest in (read | starts).items() if files.is_contents(digest)}
        if (identity := (search.directory, search.folders, frozenset(present.items()))) not in self._included:
            found = snapshot.take(replace(search, included=frozenset()), guess=False, also=present)
            digests = {path: found.looked_at[path] for path in found.files}
            self._texts |= {digests[path]: text for path, text in found.files.items()}
            self._included[identity] = surroundings(request, found.looked_at) | digests
        return surroundings(request, starts) | self._included[identity]


def surroundings(request: wire.Compile, looked_at: Mapping[str, bytes]) -> Digests:
    """The user's folders in which a search looked, and the first missing part of each path that it did not find."""

    def full(path: str) -> str:
        return os.path.join(request.directory, path)

    own = {path: digest for path, digest in looked_at.items() if not in_toolkit(path, request.toolkit_dirs)}
    folders = {path for path, digest in own.items() if digest == files.FOLDER}
    missing = {path for path, digest in own.items() if digest == files.ABSENT}
    absent: set[str] = set()
    while missing:
        parents = set(map(os.path.dirname, missing))
        present = {each for each in parents if not each.strip("/") or os.path.isdir(full(each))}
        absent |= {path for path in missing if os.path.dirname(path) in present and not os.path.exists(full(path))}
        folders, missing = folders | present, parents - present
    return dict.fromkeys(folders, files.FOLDER) | dict.fromkeys(absent, files.ABSENT)


def paths_with(digest: bytes, digests: Digests) -> tuple[str, ...]:
    return tuple(sorted(path for path in digests if digests[path] == digest))


def _tree(texts: dict[str, bytes], digests: Digests, same: dict[str, str]) -> Tree:
    return Tree(texts, paths_with(files.FOLDER, digests), paths_with(files.ABSENT, digests), same=same)


def _parents_of_absent(request: wire.Compile, digests: Digests) -> set[str]:
    """A compile lists only the first missing part of a path, so its parent exists, unless it is a searched folder."""
    searched = set(map(tidy, (os.path.dirname(request.name), *search_path(parse(request.flags)))))
    return {
        os.path.dirname(path) for path in paths_with(files.ABSENT, digests) if path not in searched
    } - digests.keys()
