"""A job as a pack holds it: all that it takes to compile it again, with no other file but the toolkit's."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from nvrtcpool_worker.common import files, wire
from nvrtcpool_worker.common.flags import parse, values


class LeftOut(Exception):
    """A job cannot be in a pack. The argument says why."""


@dataclass(frozen=True, eq=False)
class Tree:
    """What the job's includes could find in the user's folders, by the paths as NVRTC would spell them.

    An entry's absent paths are shortened to the first folder that is missing. So a rebuild needs the same folders.
    """

    files: dict[str, bytes]
    folders: tuple[str, ...] = ()
    absent: tuple[str, ...] = ()
    same: dict[str, str] = field(default_factory=dict, kw_only=True)  # from `same_files`

    @cached_property
    def digests(self) -> dict[str, bytes]:
        return {path: files.digest_of(text) for path, text in self.files.items()}

    @cached_property
    def identity(self) -> bytes:
        return files.digest_of(wire.pack((self.digests, self.folders, self.absent, self.same)))

    @property
    def has_relative_paths(self) -> bool:
        return any(path and not os.path.isabs(path) for path in (*self.files, *self.folders))

    def other_files_in(self, request: wire.Compile, dependencies: Iterable[wire.Dependency]) -> Iterator[str]:
        """The files that a compile read, and that are neither ours nor the toolkit's."""
        ours = {(files.tidy(path), digest) for path, digest in self.digests.items()}
        for path, digest, _ in dependencies:
            if (
                files.is_contents(digest)
                and not files.in_toolkit(path, request.toolkit_dirs)
                and (files.tidy(path), digest) not in ours
            ):
                yield path

    def difference(self, directory: str) -> str | None:
        """The first path at which this machine has something else."""
        folders = dict.fromkeys((directory, *filter(None, self.folders)), files.FOLDER)
        expected = dict.fromkeys(self.absent, files.ABSENT) | folders | self.digests
        if path := files.first_change([(path, digest, None) for path, digest in expected.items()], directory):
            return path
        return min((path for path, _ in same_files(self.files, directory).items() ^ self.same.items()), default=None)

    def edited(self, directory: str) -> Iterator[str]:
        """The files that this machine has with other contents."""
        for path, digest in self.digests.items():
            if files.look(full := os.path.join(directory, path))[0] not in (digest, files.ABSENT):
                yield full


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

    @property
    def arch(self) -> str | None:
        """None if the program left it to NVRTC."""
        return [None, *values(parse(self.request.flags), "gpu-architecture")][-1]


def same_files(paths: Iterable[str], directory: str) -> dict[str, str]:
    """For each path that leads to the same file as an earlier path, the earliest such path."""
    firsts: dict[tuple[int, int], str] = {}
    same = {}
    for path in sorted(paths):
        with suppress(OSError):
            info = os.stat(os.path.join(directory, path))
            if (first := firsts.setdefault((info.st_dev, info.st_ino), path)) != path:
                same[path] = first
    return same


def reads_another_file(path: str) -> LeftOut:
    return LeftOut(f"it reads {path}, which its pack does not hold")
