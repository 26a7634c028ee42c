"""Saves and loads a *bundle*: a failed job in one file, with all that it takes to compile it on another machine.

It is a ZIP archive that holds only data. docs/internals/formats.md describes the format.
"""

import json
import math
import os
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nvrtcpool_worker.common.wire import Compile, Link

from .._base.archive import checked_text, manifest_of, reading, zipped
from .._base.output import write_output
from .._base.places import Places
from .._base.threads import log
from .._headers.search import Search, find_headers, of_files_read
from .._headers.tree import identities_on_disk, same_files
from .._model.errors import CompileError
from .._pool.reproducer import Reproducer

_FORMAT = 1
_MANIFEST = "bundle.json"
_NOT_KNOWN = (
    "It is not known which headers the compile read. The bundle holds every header that an include spells out, "
    "and none that a macro names."
)
_NOT_ALL = "The compile ended before the end of the source. The bundle holds the headers that it had read by then."


def save(path: str | os.PathLike[str], error: CompileError, reproducer: Reproducer) -> None:
    """Writes the bundle for an error, with the user's headers as they are on disk now.

    It holds the headers that the compile read or, if those are not known, the headers that an `#include` names. Raises
    ConfigError rather than overwrite the job's source or one of those headers.
    """
    request, timeout, version, read = reproducer.request, reproducer.timeout, reproducer.version, reproducer.read
    members: dict[str, bytes] = {}

    def add(member: str, data: bytes) -> str:
        members[member] = data
        return member

    manifest: dict[str, Any] = {
        "format": _FORMAT,
        "nvrtc": version and "{}.{}".format(*version),
        "error": type(error).__name__,
        "message": error.args[0],
        "log": error.log,
        "timeout": timeout if math.isfinite(timeout) else None,
        "flags": request.flags,
    }
    if isinstance(request, Link):
        manifest["inputs"] = [add(f"inputs/{n}.{kind}", data) for n, (kind, data) in enumerate(request.inputs)]
    else:
        search = Search.of(request)
        files = find_headers(search, guess=False).files if read is None else of_files_read(request, read)
        places = Places()
        places.reads("a source", os.path.join(request.directory, request.name))
        places.reads("a header", *(os.path.join(request.directory, name) for name in files))
        places.writes("the bundle", path)
        if read is None and (files or search.computed):
            log.warning("%s: %s", path, _NOT_KNOWN)
            manifest["note"] = _NOT_KNOWN
        elif read is not None and not reproducer.read_all:
            manifest["note"] = _NOT_ALL
        manifest |= {
            "name": request.name,
            "directory": request.directory,
            "name_expressions": request.name_expressions,
            "std_headers": request.std_headers,
            "source": add("source.cu", request.source),
            "headers": {name: add(f"headers/{n}", text) for n, (name, text) in enumerate(request.headers.items())},
            "files": {name: add(f"files/{n}", text) for n, (name, text) in enumerate(sorted(files.items()))},
        }
        identities = identities_on_disk(files, request.directory)  # a file that was only looked for is saved empty
        if same := same_files({name: (identity, bool(files[name])) for name, identity in identities.items()}):
            manifest["same"] = same
    write_output(path, zipped({_MANIFEST: json.dumps(manifest, indent=2).encode(), **members}))


@dataclass(frozen=True, kw_only=True)
class Bundle:
    """A saved failure: the job, and what was said when it failed."""

    request: Compile | Link
    files: dict[str, bytes]  # the texts of the user's headers, by path
    same: dict[str, str]  # for each further path that leads to one of those files, the first such path
    timeout: float
    nvrtc: str  # its version
    error: str  # the name of its class
    message: str
    log: str
    note: str  # why some headers may be missing, if they may be

    @classmethod
    def load(cls, path: Path) -> "Bundle":
        """Reads a bundle's file. Raises ConfigError if it is damaged, or of a newer format."""
        with reading(path, "a bundle that can be replayed"), zipfile.ZipFile(path) as archive:
            return cls._read(archive, manifest_of(archive, _MANIFEST, _FORMAT, archive.infolist()))

    @classmethod
    def _read(cls, archive: zipfile.ZipFile, manifest: Any) -> "Bundle":
        def contents(key: str) -> dict[str, bytes]:
            return {checked_text(name): archive.read(member) for name, member in manifest.get(key, {}).items()}

        request: Compile | Link
        flags = tuple(map(checked_text, manifest["flags"]))
        if "inputs" in manifest:
            request = Link(
                "", tuple((name.rpartition(".")[2], archive.read(name)) for name in manifest["inputs"]), flags
            )
        else:
            request = Compile(
                source=archive.read(manifest["source"]),
                name=checked_text(manifest["name"]),
                headers=contents("headers"),
                name_expressions=tuple(map(checked_text, manifest["name_expressions"])),
                flags=flags,
                toolkit_dirs=(),
                directory=checked_text(manifest["directory"]),
                std_headers=bool(manifest.get("std_headers")),
            )
        files, same = contents("files"), dict(manifest.get("same", {}))
        if not {*same, *same.values()} <= files.keys():
            raise ValueError("it links a file that it does not hold")
        return cls(
            request=request,
            files=files,
            same=same,
            timeout=float(manifest["timeout"] or math.inf),
            nvrtc=str(manifest["nvrtc"]),
            error=str(manifest["error"]),
            message=str(manifest["message"]),
            log=str(manifest["log"]),
            note=str(manifest.get("note", "")),
        )
