"""Prepares a job's headers for nodes that cannot see this machine's files."""

import os
from dataclasses import dataclass

from nvrtcpool_worker.common import files, wire

from .._bundle import snapshot
from .._pack.jobs import same_files
from .._pack.trees import surroundings
from .._resolve.resolver import ResolvedJob

_MAX_REMEMBERED = 256


@dataclass(frozen=True, kw_only=True)
class Tree:
    """A set of headers, by the digests of their contents."""

    directory: str
    files: dict[str, bytes]
    in_memory: dict[str, bytes]
    absent: tuple[str, ...]  # where the user's folders hold nothing, though an include would look
    folders: tuple[str, ...]  # in which includes would look
    same: dict[str, str]  # the paths that lead to one file

    def is_here(self) -> bool:
        digests = dict.fromkeys(self.absent, files.ABSENT) | self.files
        digests |= dict.fromkeys(filter(None, self.folders), files.FOLDER)
        expected = [(path, digest, None) for path, digest in digests.items()]
        return os.access(self.directory, os.X_OK) and files.unchanged(expected, self.directory)


@dataclass(frozen=True, kw_only=True)
class Shipment:
    key: str  # of the tree
    tree: Tree
    contents: dict[bytes, bytes]
    dependencies: tuple[wire.Dependency, ...] | None

    def with_dependencies(self, result: wire.Result, job: ResolvedJob, is_exact: bool) -> wire.Result:
        """A result that may not be what a local pool gives stays out of the cache."""
        assert isinstance(job.request, wire.Compile)
        # A fallback's headers were collected anew, and may not be the headers on which the earlier attempts failed.
        keep = job.request.track and not (job.request.failed and self.tree.files)
        if job.for_pack:  # the node has listed them
            return result if keep else result._replace(dependencies=None)
        if self.dependencies is None or not is_exact:
            return result
        read = tuple(path for path, digest, _ in self.dependencies if files.is_contents(digest))
        return result._replace(read=read, dependencies=self.dependencies if keep else None)


class Shipper:
    """The jobs of a sweep share their headers, so the headers are collected once and then only checked."""

    def __init__(self) -> None:
        self._known: dict[tuple[snapshot.Search, frozenset[tuple[str, bytes]]], Shipment] = {}

    def shipment(self, request: wire.Compile) -> Shipment:
        search = snapshot.Search.of(request)
        identity = search, frozenset(request.headers.items())
        known = self._known.get(identity)
        if known and known.dependencies is not None and files.unchanged(known.dependencies, request.directory):
            return known
        if len(self._known) >= _MAX_REMEMBERED:
            self._known.clear()
        shipment = self._known[identity] = _pack(request, snapshot.take(search))
        return shipment


def _pack(request: wire.Compile, snapshot: snapshot.Snapshot) -> Shipment:
    contents: dict[bytes, bytes] = {}

    def by_digest(texts: dict[str, bytes]) -> dict[str, bytes]:
        digests = {name: files.digest_of(text) for name, text in sorted(texts.items())}
        contents.update({digests[name]: text for name, text in texts.items()})
        return digests

    absent = (path for path, digest, _ in snapshot.dependencies or () if digest == files.ABSENT)
    tree = Tree(
        directory=request.directory,
        files=by_digest(snapshot.files),
        in_memory=by_digest(request.headers),
        folders=surroundings(request, snapshot.looked_at)[0],
        same=same_files(snapshot.files, request.directory),
        absent=tuple(path for path in absent if not files.in_toolkit(path, request.toolkit_dirs)),
    )
    key = files.digest_of(wire.pack(vars(tree))).hex()
    return Shipment(key=key, tree=tree, contents=contents, dependencies=snapshot.dependencies)
