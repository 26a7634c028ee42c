"""Gives packed jobs a copy of their files, where the files themselves are not on this machine as they were packed."""

import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterable

from .._headers.copy import Copy
from .._headers.errors import LeftOut
from .._headers.exact import check_can_be_copied
from .._resolve.resolver import ResolvedJob
from .jobs import PackedJob


class Copies:
    """The copies for one build of a pack. Jobs with the same tree share a copy, which lasts while any of them holds it.

    A copy has the folders of all those jobs from the start, so that it never changes under a running compile.
    """

    def __init__(self, jobs: Iterable[PackedJob]) -> None:
        self._in_use: weakref.WeakValueDictionary[Hashable, Copy] = weakref.WeakValueDictionary()
        self._folders: defaultdict[Hashable, set[str]] = defaultdict(set)
        for job in jobs:
            self._folders[job.tree.identity, job.request.directory].update(job.nearby.folders)

    def of(self, packed: PackedJob, job: ResolvedJob) -> Copy | None:
        """The copy among which to compile a packed job, or None if the job's own files are here. Raises LeftOut."""
        if (difference := packed.difference()) is None:
            return None
        check_can_be_copied(job, f"{difference} is not as it was")
        if (copy := self._in_use.get(identity := (packed.tree.identity, job.directory))) is None:
            try:
                copy = Copy(packed.tree, job.directory, exact=True, more_folders=self._folders[identity])
            except OSError as error:
                raise LeftOut(f"its files cannot be copied: {error.strerror}") from None
            self._in_use[identity] = copy
        return copy
