"""Compiles a packed job among copies of its files, and tells what the job would give among the files themselves.

The copies lie below a new folder. Each absolute path gets that folder in front and is otherwise spelled as it was, so a
relative path does not change at all. NVRTC would show the new paths in `__FILE__` and in messages. So a file gets a
*label*, a `#line` with its old path, if it is always reached by that one path.

The result stands for the job's own if every file that was read has its right label, or if the cache's rules say that
the result does not depend on the paths.
"""

import re
import shutil
import tempfile
import weakref
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import replace
from pathlib import Path

from nvrtcpool_worker.common import files, wire
from nvrtcpool_worker.common.flags import parse

from .._base.text import labelled
from .._bundle.relocated import RelocatedTree, redirections, texts_of
from .._cache import Entry
from .._cache.entries import flag_that_records_paths
from .._cache.path_uses import TextOf
from .._cache.roots import folders_of, paths_in
from .._resolve.resolver import ResolvedJob
from .contents import LeftOut
from .jobs import PackedJob, Tree, is_toolkits

_PLAIN_PATH = re.compile(r"/[\w./+@=,~ -]*", re.ASCII)  # which a `#line` gives back unchanged
# No label has an effect on these.
_BASE_FILE, _INCLUDE_LEVEL = b"__BASE_FILE__", b"__INCLUDE_LEVEL__"


class Copies:
    """Jobs share a copy while they are in flight. It has all their folders from the start, so that it never changes."""

    def __init__(self, jobs: Iterable[PackedJob]) -> None:
        self._in_use: weakref.WeakValueDictionary[Hashable, Copy] = weakref.WeakValueDictionary()
        self._folders: defaultdict[Hashable, set[str]] = defaultdict(set)
        for job in jobs:
            self._folders[job.tree.identity, job.request.directory].update(job.nearby.folders)

    def of(self, packed: PackedJob, job: ResolvedJob) -> "Copy | None":
        """None if the job's own files are here. Raises LeftOut."""
        if packed.is_in_place:
            return None
        check_can_be_copied(job)
        if (copy := self._in_use.get(identity := (packed.tree.identity, job.directory))) is None:
            try:
                copy = self._in_use[identity] = Copy(packed.tree, job.directory, self._folders[identity])
            except OSError as error:
                raise LeftOut(f"its files cannot be copied: {error.strerror}") from None
        return copy


class Copy:
    """Its folder lasts as long as it does."""

    def __init__(self, tree: Tree, directory: str, more_folders: Iterable[str]) -> None:
        self.root = tempfile.mkdtemp(prefix="nvrtcpool-")
        weakref.finalize(self, shutil.rmtree, self.root, ignore_errors=True)
        self._tree, self._folder = tree, RelocatedTree(Path(self.root), directory)
        self.text_of: TextOf = {tree.digests[path]: text for path, text in tree.files.items()}.__getitem__
        places = {path: self._folder.path_of(path) for path in tree.files}
        spellings = Counter(places.values())
        self._labels = {place: path for path, place in places.items() if spellings[place] == 1 and _can_label(path)}
        self._digests: dict[tuple[Path, bytes], bytes] = {}  # from each copy and its digest, to the original's digest
        self._redirections = redirections(tree.files.values(), tree.files, lambda path: self.root + path)
        for folder in ("", *tree.folders, *more_folders):
            self._folder.make_folder(folder)
        for path, text in tree.files.items():
            self._folder.write(path, data := labelled(path, text) if places[path] in self._labels else text)
            self._digests[places[path], files.digest_of(data)] = tree.digests[path]

    def job_for(self, job: ResolvedJob) -> ResolvedJob:
        """The cache stays out of it, since a hit does not say how each path was spelled."""
        request = job.request
        assert isinstance(request, wire.Compile)

        def moved(path: str) -> str:
            return self.root + path if path.startswith("/") and not is_toolkits(path, request) else path

        flags = [
            (f"--{flag.name}={moved(flag.value)}",)
            if flag.name == "include-path" or (flag.name == "pre-include" and flag.value not in request.headers)
            else flag.words
            for flag in parse(request.flags)
        ]
        among_copies = request._replace(
            source=labelled(request.name, request.source) if _can_label(request.name) else request.source,
            name=moved(request.name),
            flags=tuple(word for words in flags for word in words),
            headers=self._redirections | redirections(texts_of(request), self._tree.files, moved) | request.headers,
            directory=str(self._folder.path_of("")),
        )
        return replace(job, request=among_copies, settings=job.settings._replace(cacheable=False))

    def result_for(self, job: ResolvedJob, moved: ResolvedJob, result: wire.Result) -> wire.Result:
        """Raises LeftOut."""
        assert isinstance(job.request, wire.Compile) and isinstance(moved.request, wire.Compile)
        if result.dependencies is None:
            return result
        redirected = moved.request.headers.keys() - job.request.headers.keys()
        dependencies = {path: self._tree.digests[path] for path in redirected}
        for path, digest, _ in result.dependencies:
            if path not in redirected:
                is_copy = files.is_contents(digest) and not is_toolkits(path, job.request)
                dependencies[self._original(path)] = self._original_digest(path, digest) if is_copy else digest
        if not self._is_exact(job.request, moved, result, redirected=bool(redirected)):
            raise LeftOut("its result may depend on the paths of its files, so it can be rebuilt only where they lie")
        read = tuple(dict.fromkeys(map(self._original, result.read or ())))
        return result._replace(dependencies=tuple((*each, None) for each in dependencies.items()), read=read)

    def _is_exact(self, request: wire.Compile, moved: ResolvedJob, result: wire.Result, *, redirected: bool) -> bool:
        assert isinstance(moved.request, wire.Compile)
        own = [each for each in result.read or () if each not in moved.request.headers]
        read = [self._original(each) for each in own if not is_toolkits(each, request)]
        labels = {path: self._labels.get(self._folder.path_of(path)) for path in read}
        texts = [*texts_of(request), *(self._tree.files.get(each, b"") for each in read)]
        if paths_in(result, [self.root]) or any(label not in (None, path) for path, label in labels.items()):
            return False
        if result.read is None or (redirected and any(_INCLUDE_LEVEL in text for text in texts)):
            return False
        name_holds = not request.name.startswith("/") or (
            _can_label(request.name) and not any(_BASE_FILE in text for text in texts)
        )
        if name_holds and all(label or not path.startswith("/") for path, label in labels.items()):
            return True
        return not any(Entry.of("", moved, result).pins[folders_of(moved).toolkit_roots :])

    def _original(self, path: str) -> str:
        return (path.removeprefix(self.root) or "/") if f"{path}/".startswith(f"{self.root}/") else path

    def _original_digest(self, path: str, digest: bytes) -> bytes:
        is_ours = not path.startswith("/") or path.startswith(f"{self.root}/")
        if is_ours and (found := self._digests.get((self._folder.path_of(self._original(path)), digest))):
            return found
        raise LeftOut(reads_another_file(self._original(path)))


def check_can_be_copied(job: ResolvedJob) -> None:
    if job.settings.records_paths:
        flag = flag_that_records_paths(job)
        raise LeftOut(f"{flag} records paths, so it can be rebuilt only in {job.directory}, among its own files")


def reads_another_file(path: str) -> str:
    return f"it reads {path}, which its pack does not hold"


def _can_label(path: str) -> bool:
    return _PLAIN_PATH.fullmatch(path) is not None
