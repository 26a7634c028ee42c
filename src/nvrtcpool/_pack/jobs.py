"""A job as a pack holds it: all that it takes to compile it again, with no other file but the toolkit's."""

from dataclasses import dataclass, replace

from nvrtcpool_worker.common import wire
from nvrtcpool_worker.common.files import digest_of
from nvrtcpool_worker.common.flags import parse, values

from .._headers.tree import Tree

LINKER = "nvJitLink"


@dataclass(frozen=True, kw_only=True)
class PackedJob:
    """A job in a pack: its request, its headers, and a description of its result."""

    request: wire.Compile  # without a toolkit. For a link, only its flags count
    inputs: tuple[tuple[str, bytes], ...]  # of a link, and empty for a compile
    made: tuple[str, ...]  # the `name_of_code` of each output, by which a rebuild knows it among a link's inputs
    cache_key: str
    tree: Tree  # its headers, which many jobs may share
    nearby: Tree  # where else this job looked, such as beside its source. It has no files
    seconds: float  # that its compile took when it was recorded; 0 if it never was
    fails: bool  # its entry is a compile error, which the recorded program met
    nvrtc: str  # this field and the rest describe its entry, for a person
    kernel: str
    size: int
    pinned: tuple[str, ...]  # the user's folders that must not move

    def difference(self) -> str | None:
        """The first path at which this machine differs from the job's trees, or None if its files are in place."""
        return self.nearby.difference(self.request.directory) or self.tree.difference(self.request.directory)

    def contradicts(self, other: "PackedJob") -> bool:
        """Whether the two jobs cannot share their headers: their working directories or their trees conflict."""
        if self._needs_directory and other._needs_directory and self.request.directory != other.request.directory:
            return True
        return any(
            ours.contradicts(theirs) for ours in (self.tree, self.nearby) for theirs in (other.tree, other.nearby)
        )

    def with_headers_of(self, other: "PackedJob") -> "PackedJob":
        """This job, with the other job's headers as well as its own. The two must not contradict each other."""
        request = self.request._replace(directory=(other if other._needs_directory else self).request.directory)
        tree, nearby = self.tree.united(other.tree), self.nearby.united(other.nearby)
        return replace(self, request=request, tree=tree, nearby=nearby, made=(*self.made, *other.made))

    @property
    def made_with(self) -> str:
        """Names the library that made its entry."""
        return self.nvrtc if self.inputs else f"NVRTC {self.nvrtc}"

    @property
    def _needs_directory(self) -> bool:
        """Whether the working directory matters to the job. If it does not, the pack has "/" in its place."""
        has_relative_paths = self.tree.has_relative_paths or self.nearby.has_relative_paths
        return self.request.directory != "/" or has_relative_paths or "/" in self.pinned

    @property
    def arch(self) -> str | None:
        """The architecture in the job's flags, or None if the program left it to NVRTC."""
        return [None, *values(parse(self.request.flags), "gpu-architecture")][-1]


def name_of_code(code: bytes) -> str:
    """Identifies an output of a job, or an input of a link. PTX has a final NUL only under `run`."""
    return digest_of(code.rstrip(b"\0")).hex()
