"""Prepares a job's headers for nodes that cannot see this machine's files.

A node gets the contents of the headers that a real `#include` names. Of any other file that the job may mean, it gets
only the path, and puts a placeholder there. If a compile reads a placeholder, the job is sent again with that file.
"""

import os
from collections import defaultdict
from dataclasses import dataclass

from nvrtcpool_worker.common import files, scanner, wire
from nvrtcpool_worker.common.paths import in_toolkit

from .._headers import snapshot
from .._headers.trees import paths_with, surroundings
from .._pack.jobs import PLACEHOLDER, identities_on_disk, same_files, with_placeholders
from .._resolve.resolver import ResolvedJob

_MAX_REMEMBERED = 256


@dataclass(frozen=True, kw_only=True)
class Tree:
    """A set of headers, by the digests of their contents."""

    directory: str
    files: dict[str, bytes]
    in_memory: dict[str, bytes]
    placeholders: tuple[str, ...]
    absent: tuple[str, ...]  # where the user's folders hold nothing, though an include would look
    folders: tuple[str, ...]  # in which includes would look
    same: dict[str, str]  # the paths that lead to one file

    def is_here(self) -> bool:
        digests = dict.fromkeys(self.absent, files.ABSENT) | dict.fromkeys(self.placeholders, files.UNREAD) | self.files
        digests |= dict.fromkeys(filter(None, self.folders), files.FOLDER)
        expected = [(path, digest, None) for path, digest in digests.items()]
        if not (os.access(self.directory, os.X_OK) and files.unchanged(expected, self.directory)):
            return False
        return self.same == same_files(identities_on_disk([*self.files, *self.placeholders], self.directory))


@dataclass(frozen=True, kw_only=True)
class Shipment:
    key: str  # of the tree
    tree: Tree
    contents: dict[bytes, bytes]
    dependencies: tuple[wire.Dependency, ...] | None  # it can be sent again while these are unchanged


class Shipper:
    """The jobs of a sweep share their headers, so the headers are collected once and then only checked."""

    def __init__(self) -> None:
        self._known: dict[tuple[snapshot.Search, frozenset[tuple[str, bytes]]], Shipment] = {}
        self._wanted: defaultdict[str, set[str]] = defaultdict(set)  # the placeholders that were read, by directory

    def shipment(self, request: wire.Compile) -> Shipment:
        """Raises OSError and ConfigError."""
        search = snapshot.Search.of(request)
        identity = search, frozenset(request.headers.items())
        known = self._known.get(identity)
        if known and known.dependencies is not None and files.unchanged(known.dependencies, request.directory):
            return known
        if len(self._known) >= _MAX_REMEMBERED:
            self._known.clear()
        possible = snapshot.take(search)
        included = snapshot.take(search, guess=False, also=self._wanted[request.directory] & possible.files.keys())
        shipment = self._known[identity] = _pack(request, included.files, possible)
        return shipment

    def add_file(self, shipment: Shipment, path: str) -> bool:
        """From now on, sends the file whose placeholder was read at this absolute path. False if there is none."""
        directory, placeholders = shipment.tree.directory, shipment.tree.placeholders
        wanted = {name for name in placeholders if os.path.normpath(os.path.join(directory, name)) == path}
        self._wanted[directory] |= wanted
        self._known.clear()
        return bool(wanted)


def as_found_here(result: wire.Result, job: ResolvedJob) -> tuple[wire.Result, str | None]:
    """Checks a node's result against this machine's files. It keeps its dependencies only if it may be stored.

    Also gives the path of a toolkit's header that the node read with other contents, if there is one.
    """
    request, listed = job.request, result.dependencies
    assert isinstance(request, wire.Compile)
    if listed is None:
        return result, None
    here = tuple((path, *files.look_again(os.path.join(request.directory, path), digest)) for path, digest, _ in listed)
    for (path, theirs, _), (_, ours, _) in zip(listed, here, strict=True):
        if ours != theirs and files.is_contents(ours) and in_toolkit(path, request.toolkit_dirs):
            return result._replace(dependencies=None), path

    # A fallback's earlier attempts may have read other headers than those that were sent now.
    may_keep = request.track and not (request.failed and scanner.may_read_own_files(request))
    if job.for_pack:  # it may have been compiled among copies, which are not here
        return result._replace(dependencies=listed if may_keep else None), None
    own = [item for item in listed if not in_toolkit(item[0], request.toolkit_dirs)]
    is_same = [item[1] for item in here] == [item[1] for item in listed] and files.unchanged(own, request.directory)
    return result._replace(dependencies=here if may_keep and is_same else None), None


def _pack(request: wire.Compile, included: dict[str, bytes], possible: snapshot.Snapshot) -> Shipment:
    contents: dict[bytes, bytes] = {}

    def by_digest(texts: dict[str, bytes]) -> dict[str, bytes]:
        digests = {name: files.digest_of(text) for name, text in sorted(texts.items())}
        contents.update({digests[name]: text for name, text in texts.items()})
        return digests

    same = same_files(identities_on_disk({*included, *possible.files}, request.directory))
    texts, around = with_placeholders(included, possible.files, same), surroundings(request, possible.looked_at)
    tree = Tree(
        directory=request.directory,
        files=by_digest({path: text for path, text in texts.items() if text != PLACEHOLDER}),
        in_memory=by_digest(request.headers),
        placeholders=paths_with(PLACEHOLDER, texts),
        absent=paths_with(files.ABSENT, around),
        folders=paths_with(files.FOLDER, around),
        same=same,
    )
    key = files.digest_of(wire.pack(vars(tree))).hex()
    return Shipment(key=key, tree=tree, contents=contents, dependencies=possible.dependencies)
