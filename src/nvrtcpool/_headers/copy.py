"""Copies of a packed job's files, below a new folder.

Each absolute path gets that folder in front and is otherwise spelled as it was, so a relative path does not change at
all. NVRTC would show the new paths in `__FILE__`. So a header gets a *label*, a `#line` with its old path, if it is
always reached by that one path.
"""

import re
import shutil
import tempfile
import weakref
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from pathlib import Path

from nvrtcpool_worker.common import files

from .._base.text import labelled
from .._cache.entries import flag_that_records_paths
from .._cache.path_uses import TextOf
from .._pack.jobs import LeftOut, PackedJob, Tree, reads_another_file
from .._resolve.resolver import ResolvedJob
from .relocated import RelocatedTree, redirections

_PLAIN_PATH = re.compile(r"/[\w./+@=,~ -]*", re.ASCII)  # which a `#line` gives back unchanged


class Copy:
    """Its folder lasts as long as it does."""

    def __init__(self, tree: Tree, directory: str, more_folders: Iterable[str], parent: str | None = None) -> None:
        """Raises OSError and LeftOut."""
        self.tree, self.root = tree, (root := tempfile.mkdtemp(prefix="nvrtcpool-", dir=parent))
        weakref.finalize(self, shutil.rmtree, root, ignore_errors=True)
        self._folder = RelocatedTree(Path(root), directory)
        self.directory = str(self._folder.path_of(""))
        self.text_of: TextOf = {tree.digests[path]: text for path, text in tree.files.items()}.__getitem__
        self.redirections = redirections(tree.files.values(), tree.files, root.__add__)

        firsts = {path: tree.same.get(path, path) for path in tree.files}
        self._at: dict[Path, str] = {}  # the file that each place stands for, by its first path
        for path, first in firsts.items():
            if self._at.setdefault(self._folder.path_of(path), first) != first:
                raise LeftOut(f"{path} climbs out of a symbolic link, so it can be rebuilt only where its files lie")
        self._labelled = {path for path, count in Counter(firsts.values()).items() if count == 1 and can_label(path)}
        self._digests: dict[str, bytes] = {}  # of the copies
        self._write(firsts, more_folders)

    def label_of(self, path: str) -> str | None:
        """The label of the copy to which an original path leads."""
        first = self._at.get(self._folder.path_of(path))
        return first if first in self._labelled else None

    def original_path(self, path: str) -> str:
        return (path.removeprefix(self.root) or "/") if f"{path}/".startswith(f"{self.root}/") else path

    def original_digest(self, path: str, digest: bytes) -> bytes:
        """Raises LeftOut unless the path and the digest are those of a copy."""
        is_ours = not path.startswith("/") or path.startswith(f"{self.root}/")
        first = self._at.get(self._folder.path_of(self.original_path(path)), "")
        if not is_ours or self._digests.get(first) != digest:
            raise reads_another_file(self.original_path(path))
        return self.tree.digests[first]

    def _write(self, firsts: dict[str, str], more_folders: Iterable[str]) -> None:
        for folder in ("", *self.tree.folders, *more_folders, *(path.rpartition("/")[0] for path in firsts)):
            self._folder.make_folder(folder)
        for path in dict.fromkeys(firsts.values()):
            text = self.tree.files[path]
            self._folder.path_of(path).write_bytes(data := labelled(path, text) if path in self._labelled else text)
            self._digests[path] = files.digest_of(data)
        for place, first in self._at.items():  # `#pragma once` can tell one file from two equal files
            if place != self._folder.path_of(first):
                place.symlink_to(self._folder.path_of(first))


class Copies:
    """Jobs share a copy while they are in flight. It has all their folders from the start, so that it never changes."""

    def __init__(self, jobs: Iterable[PackedJob]) -> None:
        self._in_use: weakref.WeakValueDictionary[Hashable, Copy] = weakref.WeakValueDictionary()
        self._folders: defaultdict[Hashable, set[str]] = defaultdict(set)
        for job in jobs:
            self._folders[job.tree.identity, job.request.directory].update(job.nearby.folders)

    def of(self, packed: PackedJob, job: ResolvedJob) -> Copy | None:
        """None if the job's own files are here. Raises LeftOut."""
        if (difference := packed.difference()) is None:
            return None
        check_can_be_copied(job, f"{difference} is not as it was")
        if (copy := self._in_use.get(identity := (packed.tree.identity, job.directory))) is None:
            try:
                copy = self._in_use[identity] = Copy(packed.tree, job.directory, self._folders[identity])
            except OSError as error:
                raise LeftOut(f"its files cannot be copied: {error.strerror}") from None
        return copy


def check_can_be_copied(job: ResolvedJob, why: str) -> None:
    if job.settings.records_paths:
        flag = flag_that_records_paths(job)
        raise LeftOut(f"{flag} records paths, so it can be rebuilt only where its files lie, and {why}")


def can_label(path: str) -> bool:
    return _PLAIN_PATH.fullmatch(path) is not None
