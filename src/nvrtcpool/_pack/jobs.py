"""A job as a pack holds it: all that it takes to compile it again, with no other file but the toolkit's."""

import os
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from nvrtcpool_worker.common import files, wire
from nvrtcpool_worker.common.flags import parse, values
from nvrtcpool_worker.common.paths import in_toolkit, tidy


class LeftOut(Exception):
    """A job cannot be in a pack. The argument says why."""


# Stands in for a file of which only its being there is known. A compile that reads it stops at once.
_NO_COPY = "nvrtcpool has no copy of this file"
PLACEHOLDER = f"#error {_NO_COPY}\n".encode()


@dataclass(frozen=True, eq=False)
class Tree:
    """What a job found in the user's folders, by the paths as NVRTC would spell them.

    An entry's absent paths are shortened to the first folder that is missing. So a rebuild needs the same folders.
    """

    files: dict[str, bytes]
    folders: tuple[str, ...] = ()
    absent: tuple[str, ...] = ()
    same: dict[str, str] = field(default_factory=dict, kw_only=True)  # from `same_files`

    @cached_property
    def digests(self) -> dict[str, bytes]:
        return {
            path: files.UNREAD if text == PLACEHOLDER else files.digest_of(text) for path, text in self.files.items()
        }

    @cached_property
    def identity(self) -> bytes:
        return files.digest_of(wire.pack((self.digests, self.folders, self.absent, self.same)))

    @property
    def has_relative_paths(self) -> bool:
        return any(path and not os.path.isabs(path) for path in (*self.files, *self.folders))

    def other_files_in(self, request: wire.Compile, dependencies: Iterable[wire.Dependency]) -> Iterator[str]:
        """The files that a compile read, and that are neither ours nor the toolkit's."""
        ours = {(tidy(path), digest) for path, digest in self.digests.items()}
        read = ((path, digest) for path, digest, _ in dependencies if files.is_contents(digest))
        for path, digest in read:
            if not in_toolkit(path, request.toolkit_dirs) and (tidy(path), digest) not in ours:
                yield path

    def difference(self, directory: str) -> str | None:
        """The first path at which this machine has something else."""
        folders = dict.fromkeys((directory, *filter(None, self.folders)), files.FOLDER)
        expected = dict.fromkeys(self.absent, files.ABSENT) | folders | self.digests
        if path := files.first_change([(path, digest, None) for path, digest in expected.items()], directory):
            return path
        same = same_files(identities_on_disk(self.files, directory))
        return min((path for path, _ in same.items() ^ self.same.items()), default=None)

    def edited(self, directory: str) -> Iterator[str]:
        """The files that this machine has with other contents."""
        for path, digest in self.digests.items():
            full = os.path.join(directory, path)
            if digest != files.UNREAD and files.look(full)[0] not in (digest, files.ABSENT):
                yield full

    def contradicts(self, other: "Tree") -> bool:
        """Whether the two cannot be laid out as one: the user's folders changed, or a ".." climbs out of a link."""
        if self.identity == other.identity:
            return False
        ours, theirs = self._texts_by_place, other._texts_by_place
        if any(len(ours[place] | theirs[place]) > 1 for place in ours.keys() & theirs.keys()):
            return True
        shared = self.files.keys() & other.files.keys()
        links = [same_files({path: tree.same.get(path, path) for path in shared}) for tree in (self, other)]
        return links[0] != links[1] or self._lacks_a_path_of(other) or other._lacks_a_path_of(self)

    def united(self, other: "Tree") -> "Tree":
        """All that either of two trees knows. They must not contradict each other."""
        if self.identity == other.identity:
            return self
        paths, links = self.files.keys() | other.files.keys(), other.same | self.same
        firsts: dict[str, str] = {}
        for path in sorted(paths):  # a link leads to an earlier path
            firsts[path] = firsts.get(links.get(path, path), os.path.normpath(path))
        same = same_files(firsts)
        texts = {path: text for tree in (other, self) for path, text in tree.files.items() if text != PLACEHOLDER}
        folders, absent = sorted({*self.folders, *other.folders}), sorted({*self.absent, *other.absent})
        return Tree(with_placeholders(texts, paths, same), tuple(folders), tuple(absent), same=same)

    @cached_property
    def _texts_by_place(self) -> dict[str, set[bytes]]:
        texts: dict[str, set[bytes]] = defaultdict(set)
        for path, text in self.files.items():
            texts[os.path.normpath(path)] |= {text} - {PLACEHOLDER}
        return texts

    def _lacks_a_path_of(self, other: "Tree") -> bool:
        absent = tuple(f"{os.path.normpath(path)}/" for path in self.absent)
        return any(f"{os.path.normpath(path)}/".startswith(absent) for path in (*other.files, *other.folders))


@dataclass(frozen=True, kw_only=True)
class PackedJob:
    request: wire.Compile  # without a toolkit
    cache_key: str
    tree: Tree  # which many jobs may share
    nearby: Tree  # where else this job looked, such as beside its source. It has no files
    seconds: float  # that its compile took when it was recorded; 0 if it never was
    fails: bool  # its entry is a failure, for want of a header
    nvrtc: str  # this field and the rest describe its entry, for a person
    kernel: str
    size: int
    pinned: tuple[str, ...]  # the user's folders that must not move

    def difference(self) -> str | None:
        """None if its files are in place."""
        return self.nearby.difference(self.request.directory) or self.tree.difference(self.request.directory)

    def contradicts(self, other: "PackedJob") -> bool:
        """Whether the two need different working directories, or have trees that cannot be laid out as one."""
        if self._needs_directory and other._needs_directory and self.request.directory != other.request.directory:
            return True
        return any(
            ours.contradicts(theirs) for ours in (self.tree, self.nearby) for theirs in (other.tree, other.nearby)
        )

    def with_headers_of(self, other: "PackedJob") -> "PackedJob":
        request = self.request._replace(directory=(other if other._needs_directory else self).request.directory)
        return replace(
            self, request=request, tree=self.tree.united(other.tree), nearby=self.nearby.united(other.nearby)
        )

    @property
    def _needs_directory(self) -> bool:
        """A job that does not has "/" for its working directory."""
        has_relative_paths = self.tree.has_relative_paths or self.nearby.has_relative_paths
        return self.request.directory != "/" or has_relative_paths or "/" in self.pinned

    @property
    def arch(self) -> str | None:
        """None if the program left it to NVRTC."""
        return [None, *values(parse(self.request.flags), "gpu-architecture")][-1]


def same_files(identities: Mapping[str, Hashable]) -> dict[str, str]:
    """For each path that leads to the same file as an earlier path, the earliest such path."""
    firsts: dict[Hashable, str] = {}
    return {path: first for path in sorted(identities) if (first := firsts.setdefault(identities[path], path)) != path}


def identities_on_disk(paths: Iterable[str], directory: str) -> dict[str, Hashable]:
    """For `same_files`."""
    signatures = ((path, files.look_without_reading(os.path.join(directory, path))[1]) for path in paths)
    return {path: files.which_file(signature) for path, signature in signatures if signature}


def with_placeholders(texts: Mapping[str, bytes], others: Iterable[str], same: Mapping[str, str]) -> dict[str, bytes]:
    """The `texts`, and a placeholder for each of the `others` that is not just another path to one of them."""
    by_first = {same.get(path, path): text for path, text in texts.items()}
    return {path: by_first.get(same.get(path, path), PLACEHOLDER) for path in sorted({*texts, *others})}


def placeholder_read_by(result: wire.Result) -> str | None:
    """The path of the placeholder that ended the compile, if one did."""
    return result.read[-1] if result.status and result.read and _NO_COPY in result.log else None


def reads_another_file(path: str) -> LeftOut:
    return LeftOut(f"it reads {path}, which its pack does not hold. If that is yours, pack the job from its source")
