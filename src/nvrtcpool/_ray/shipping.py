"""Prepares a job's headers for nodes that cannot see this machine's files.

A node gets the contents of the headers that a real `#include` names. Of any other file that the job may mean, it gets
only the path, and puts a placeholder there. If a compile reads a placeholder, the job is sent again with that file.
"""

import os
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from nvrtcpool_worker.common import files, scanner, wire
from nvrtcpool_worker.common.paths import in_toolkit

from .._headers.collect import surroundings
from .._headers.search import FoundHeaders, Search, find_headers
from .._headers.tree import PLACEHOLDER, Tree, identities_on_disk, paths_with, same_files, with_placeholders
from .._resolve.resolver import ResolvedJob

_MAX_REMEMBERED = 256


@dataclass(frozen=True, kw_only=True)
class Inventory:
    """A job's tree and in-memory headers, with a digest in the place of each text. A node is sent each text once."""

    directory: str  # the job's working directory
    files: dict[str, bytes]
    in_memory: dict[str, bytes]
    placeholders: tuple[str, ...]  # the files whose texts are not sent
    absent: tuple[str, ...]  # this field and the next two are the tree's own
    folders: tuple[str, ...]
    same: dict[str, str]

    def tree(self, contents: Mapping[bytes, bytes]) -> Tree:
        """Puts the tree together on a node, from the texts that the node has been sent, by their digests."""
        texts = {path: contents[digest] for path, digest in self.files.items()}
        return Tree(dict.fromkeys(self.placeholders, PLACEHOLDER) | texts, self.folders, self.absent, same=self.same)


@dataclass(frozen=True, kw_only=True)
class Shipment:
    """All that a node needs of a job's headers."""

    key: str  # the inventory's digest
    inventory: Inventory
    contents: dict[bytes, bytes]  # the texts, by their digests
    dependencies: tuple[wire.Dependency, ...] | None  # it can be sent again while these are unchanged


class Shipper:
    """Makes the shipments for a cluster's jobs.

    The jobs of a sweep share their headers, so the headers are collected once, and then only checked for changes.
    """

    def __init__(self) -> None:
        self._known: dict[tuple[Search, frozenset[tuple[str, bytes]]], Shipment] = {}
        self._wanted: defaultdict[str, set[str]] = defaultdict(set)  # the placeholders that were read, by directory

    def shipment(self, request: wire.Compile) -> Shipment:
        """The headers to send with a request. Raises OSError and ConfigError."""
        search = Search.of(request)
        identity = search, frozenset(request.headers.items())
        known = self._known.get(identity)
        if known and known.dependencies is not None and files.unchanged(known.dependencies, request.directory):
            return known
        if len(self._known) >= _MAX_REMEMBERED:
            self._known.clear()
        possible = find_headers(search)
        included = find_headers(search, guess=False, also=self._wanted[request.directory] & possible.files.keys())
        shipment = self._known[identity] = _shipment_of(request, included.files, possible)
        return shipment

    def add_file(self, shipment: Shipment, path: str) -> bool:
        """Has later shipments hold the text of a file, because a compile read its placeholder.

        `path` is absolute. Returns False if the shipment has no placeholder there.
        """
        directory, placeholders = shipment.inventory.directory, shipment.inventory.placeholders
        wanted = {name for name in placeholders if os.path.normpath(os.path.join(directory, name)) == path}
        self._wanted[directory] |= wanted
        self._known.clear()
        return bool(wanted)


def as_found_here(result: wire.Result, job: ResolvedJob) -> tuple[wire.Result, str | None]:
    """Checks a node's result against this machine's files, to learn whether it may be stored.

    Returns the result, which keeps its dependencies only if it may be stored. Also returns the path of a toolkit's
    header that the node read with other contents, if there is one.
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


def _shipment_of(request: wire.Compile, included: dict[str, bytes], possible: FoundHeaders) -> Shipment:
    """A shipment with the texts of the `included` files, and a placeholder for each other `possible` file."""
    contents: dict[bytes, bytes] = {}

    def by_digest(texts: dict[str, bytes]) -> dict[str, bytes]:
        digests = {name: files.digest_of(text) for name, text in sorted(texts.items())}
        contents.update({digests[name]: text for name, text in texts.items()})
        return digests

    same = same_files(identities_on_disk({*included, *possible.files}, request.directory))
    texts, around = with_placeholders(included, possible.files, same), surroundings(request, possible.looked_at)
    inventory = Inventory(
        directory=request.directory,
        files=by_digest({path: text for path, text in texts.items() if text != PLACEHOLDER}),
        in_memory=by_digest(request.headers),
        placeholders=paths_with(PLACEHOLDER, texts),
        absent=paths_with(files.ABSENT, around),
        folders=paths_with(files.FOLDER, around),
        same=same,
    )
    key = files.digest_of(wire.pack(vars(inventory))).hex()
    return Shipment(key=key, inventory=inventory, contents=contents, dependencies=possible.dependencies)
