"""A job as a pack holds it: all that it takes to compile it again, with no other file but the toolkit's."""

from dataclasses import dataclass, replace

from nvrtcpool_worker.common import wire
from nvrtcpool_worker.common.flags import parse, values

from .._headers.tree import Tree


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
