"""Writes a bundle's files for a person to read."""

from collections.abc import Iterator
from pathlib import Path

from nvrtcpool_worker.common.flags import parse, values
from nvrtcpool_worker.common.wire import Link

from .._base.errors import ConfigError
from .._headers.copy import relocated_flags
from .._headers.mirror import Mirror
from .._model.job import DEFAULT_NAME
from .bundle import Bundle


def make_empty(folder: Path) -> None:
    """Makes a folder to write into.

    If it exists it must be empty, so that nothing is overwritten and no link leads out.
    """
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        raise ConfigError(f"{folder} is not empty: name a new folder")


class Unpacked:
    """A bundle, written into a new folder with its texts unchanged. `description` has lines that say what lies where.

    Files go below `files/`, and in-memory headers below `in-memory/`. If `flat`, the source is kernel.cu at the top,
    whatever it was called.
    """

    def __init__(self, bundle: Bundle, folder: Path, *, flat: bool = False) -> None:
        make_empty(folder)
        self._folder, self._files, request = folder, bundle.files, bundle.request
        self.description: list[str] = []
        if isinstance(request, Link):
            for index, (kind, data) in enumerate(request.inputs):
                Mirror(folder, "/").write(f"input{index}.{kind if kind.isalnum() else 'bin'}", data)
            return

        self._disk, memory = Mirror(folder / "files", request.directory), Mirror(folder / "in-memory", "/")
        for path, data in bundle.files.items():
            self._disk.write(path, data)
        for path, first in bundle.same.items():  # `#pragma once` can tell one file from two equal files
            place, target = self._disk.path_of(path), self._disk.path_of(first)
            if place != target:
                place.unlink()
                place.hardlink_to(target)
        source = Mirror(folder, "/").write(DEFAULT_NAME, request.source) if flat else None
        if source is None or bundle.files:
            source = self._disk.write(request.name, request.source)
            self.description.append(f"Working directory: {self._relative('')}")
        headers = {name: memory.write(name, data).relative_to(folder) for name, data in request.headers.items()}
        absolute = {
            path: self._relative(path)
            for path in bundle.files
            if b'"%s"' % path.encode(errors="replace") in request.source
        }
        self._own = [
            str(source.relative_to(folder)),
            *(f"--header={name}={path}" for name, path in (absolute | headers).items()),
            *(f"--name-expression={expression}" for expression in request.name_expressions),
        ]
        self.description += [
            f"Source: {self._own[0]}",
            *(f"Include folder: {self._relative(path)}" for path in values(parse(request.flags), "include-path")),
            *(f"Name expression: {expression}" for expression in request.name_expressions),
        ]

    def arguments(self, flags: tuple[str, ...]) -> Iterator[str]:
        """The arguments with which reproduce.py compiles the job, when it is run in the folder."""
        yield from self._own
        yield from relocated_flags(flags, self._relative, self._files.__contains__)

    def _relative(self, path: str) -> Path:
        """Where one of the job's paths lies, from the top of the folder."""
        return self._disk.path_of(path).relative_to(self._folder)
