"""Collects the user's headers of jobs that have been compiled."""

import os
from collections.abc import Hashable, Mapping
from dataclasses import replace

from nvrtcpool_worker.common import files, wire

from .._bundle import snapshot
from .jobs import Tree, same_files


class Trees:
    """Jobs that begin with the same headers share a tree, so a library's headers are searched and kept once."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Tree] = {}
        self._texts: dict[bytes, bytes] = {}

    def of(self, request: wire.Compile, dependencies: tuple[wire.Dependency, ...]) -> tuple[Tree, Tree]:
        """A `PackedJob`'s `tree` and `nearby`. Raises OSError and ConfigError.

        For another architecture, a compile may read other headers. So includes count whatever their conditions.
        A pack is given away, so a string in a macro counts only if it looks like a header's name.
        """
        search = snapshot.Search.of(request, snapshot.HEADER_SUFFIXES)
        starts = {path: files.look(os.path.join(request.directory, path))[0] for path in search.starts}
        starts |= {path: digest for path, digest, _ in dependencies if not files.in_toolkit(path, request.toolkit_dirs)}
        present = {path: digest for path, digest in starts.items() if files.is_contents(digest)}
        search = replace(search, operands=frozenset())
        if (tree := self._known.get(identity := (replace(search, name=""), frozenset(present.items())))) is None:
            found = snapshot.take(search, guess=False, also=present)
            texts = {path: self._texts.setdefault(text, text) for path, text in sorted(found.files.items())}
            tree = Tree(texts, *surroundings(request, found.looked_at), same=same_files(texts, request.directory))
            if changed := next(tree.other_files_in(request, dependencies), None):
                raise OSError(f"{changed} has changed since the compile")
            self._known[identity] = tree
        in_tree = {*tree.folders, *tree.absent}
        nearby = (tuple(path for path in paths if path not in in_tree) for paths in surroundings(request, starts))
        return tree, Tree({}, *nearby)


def surroundings(request: wire.Compile, looked_at: Mapping[str, bytes]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The folders in which a search looked, and the first missing part of each path that it did not find."""

    def full(path: str) -> str:
        return os.path.join(request.directory, path)

    own = {path: digest for path, digest in looked_at.items() if not files.in_toolkit(path, request.toolkit_dirs)}
    folders = {path for path, digest in own.items() if digest == files.FOLDER}
    missing = {path for path, digest in own.items() if digest == files.ABSENT}
    absent: set[str] = set()
    while missing:
        parents = set(map(os.path.dirname, missing))
        present = {each for each in parents if not each.strip("/") or os.path.isdir(full(each))}
        absent |= {path for path in missing if os.path.dirname(path) in present and not os.path.exists(full(path))}
        folders, missing = folders | present, parents - present
    return tuple(sorted(folders)), tuple(sorted(absent))
