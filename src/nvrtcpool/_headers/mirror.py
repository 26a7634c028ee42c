"""Maps a job's paths to paths below another folder, and back. No other file knows how the two are joined."""

import os
from pathlib import Path


class Mirror:
    """A folder, `root`, that stands for the top of the file system: `/usr/a.h` lies at `root/usr/a.h`.

    Relative paths start from `directory`, the job's working directory.
    """

    def __init__(self, root: str | Path, directory: str) -> None:
        self.root, self._directory = str(root), directory

    def path_of(self, path: str) -> Path:
        """Where one of the job's paths lies in the mirror. It is normalised, so that no ".." can lead out."""
        return Path(self.root, os.path.normpath(os.path.join("/", self._directory, path)).lstrip("/"))

    def with_root(self, path: str) -> str:
        """An absolute path with the root in front, and otherwise spelled as it was. A relative path is unchanged."""
        return self.root + path if path.startswith("/") else path

    def without_root(self, path: str) -> str:
        """Undoes `with_root`. A path outside the mirror is unchanged."""
        return (path.removeprefix(self.root) or "/") if f"{path}/".startswith(f"{self.root}/") else path

    def make_folder(self, path: str) -> None:
        """Makes a folder, with every folder that its path passes through: `a/../b` can be opened only if `a` exists."""
        steps = path.split("/")
        for index, step in enumerate(steps):
            if step == "..":
                self.path_of("/".join(steps[:index])).mkdir(parents=True, exist_ok=True)
        self.path_of(path).mkdir(parents=True, exist_ok=True)

    def write(self, path: str, data: bytes) -> Path:
        """Writes a file, making its folders, and returns where it lies."""
        self.make_folder(os.path.dirname(path))
        (place := self.path_of(path)).write_bytes(data)
        return place
