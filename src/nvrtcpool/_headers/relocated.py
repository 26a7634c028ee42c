"""Rebuilds a job's files below another root, and points the job at them."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from nvrtcpool_worker.common.flags import parse
from nvrtcpool_worker.common.scanner import quoted_paths
from nvrtcpool_worker.common.wire import Compile

from .._base.text import labelled
from .._model.job import StrPath


class RelocatedTree:
    """A job's relative paths start from `directory`. Every path is moved below `root`, and cannot lead out."""

    def __init__(self, root: Path, directory: str) -> None:
        self._root, self._directory = root, directory

    def path_of(self, path: str) -> Path:
        return self._root / os.path.normpath(os.path.join("/", self._directory, path)).lstrip("/")

    def make_folder(self, path: str) -> None:
        steps = path.split("/")
        for index, step in enumerate(steps):
            if step == "..":  # the folder that it climbs out of must exist, though it may hold nothing of ours
                self.path_of("/".join(steps[:index])).mkdir(parents=True, exist_ok=True)
        self.path_of(path).mkdir(parents=True, exist_ok=True)

    def write(self, path: str, data: bytes) -> Path:
        self.make_folder(os.path.dirname(path))
        (moved := self.path_of(path)).write_bytes(data)
        return moved

    def write_headers(self, files: Mapping[str, bytes]) -> None:
        for path, data in files.items():
            self.write(path, labelled(path, data))

    def flags(self, words: tuple[str, ...], files: Mapping[str, bytes], start: Path | None = None) -> Iterator[str]:
        """The flags with their paths moved below the root. With `start`, the paths are relative to it."""
        for flag in parse(words):
            if flag.name == "include-path" or (flag.name == "pre-include" and flag.value in files):
                moved = self.path_of(flag.value)
                yield f"--{flag.name}={moved.relative_to(start) if start else moved}"
            else:
                yield from flag.words

    def request(self, request: Compile, files: Mapping[str, bytes]) -> Compile:
        """The request for `write_headers(files)`. The headers keep their original paths, in `__FILE__` and in the log.

        The source does not. `with_label` would see to that, but NVRTC then no longer warns of its unused names.
        """
        for folder in (self.path_of(""), self.path_of(request.name).parent):
            folder.mkdir(parents=True, exist_ok=True)
        return request._replace(
            name=str(self.path_of(request.name)),
            flags=tuple(self.flags(request.flags, files)),
            headers=redirections([*texts_of(request), *files.values()], files, self.path_of) | request.headers,
            directory=str(self.path_of("")),
        )


def with_label(moved: Compile, original: Compile) -> Compile:
    """The moved request, with a source that goes by its original name."""
    return moved._replace(source=labelled(original.name, original.source))


def texts_of(request: Compile) -> list[bytes]:
    return [request.source, *request.headers.values(), os.fsencode(" ".join(request.flags))]


def redirections(
    texts: Iterable[bytes], files: Mapping[str, bytes], moved: Callable[[str], StrPath]
) -> dict[str, bytes]:
    """An include that gives an absolute path would not look below the root, but in-memory headers come first."""
    named = {os.fsdecode(path.rpartition(b"<")[2]) for text in texts for path in quoted_paths(text)}
    return {path: b'#include "%s"\n' % os.fsencode(moved(path)) for path in named & files.keys() if path[:1] == "/"}
