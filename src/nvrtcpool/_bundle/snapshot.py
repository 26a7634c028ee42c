"""Collects the user's headers for a job without compiling it, so that the job can be compiled somewhere else.

It follows every include that it can read off the text, whatever the conditions around it, so it finds more files than
a compile reads and, unless a macro builds a file's name from pieces, never fewer.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from nvrtcpool_worker.common import files, scanner
from nvrtcpool_worker.common.flags import parse, values
from nvrtcpool_worker.common.wire import Compile, Dependency, to_c

from .._base.errors import ConfigError
from .._model.job import MAX_TEXT_BYTES

HEADER_SUFFIXES = (".h", ".hh", ".hpp", ".hxx", ".cuh", ".inl", ".inc", ".def", ".cu")
_MAX_FOLDERS = 2000  # to look through for the file that a macro may name
_MAX_SCANS = 8192


class _Scan(NamedTuple):
    operands: tuple[str, ...]
    in_macros: tuple[str, ...]
    computed: bool
    volatile: bool


_scans: dict[bytes, _Scan] = {}


@dataclass(frozen=True)
class Snapshot:
    files: dict[str, bytes]  # the user's files, by the path that NVRTC would print
    dependencies: tuple[Dependency, ...] | None  # every path that was looked at; None if a compile may depend on more
    looked_at: dict[str, bytes]  # those paths and their digests, in any case


@dataclass(frozen=True)
class Search:
    """Where the search for a job's headers starts: all that a snapshot depends on in a request."""

    name: str
    directory: str
    folders: tuple[str, ...]
    toolkit_dirs: tuple[str, ...]
    operands: frozenset[tuple[str, str]]  # the folder of the includer, and the operand with its opening < or "
    computed: bool
    volatile: bool
    endings: tuple[str, ...]  # a string in a macro may be a header's name if it has one of these

    @classmethod
    def of(cls, request: Compile, endings: tuple[str, ...] = ("",)) -> "Search":
        flags, beside = parse(request.flags), os.path.dirname(request.name)
        macros = b"\n".join(to_c(flag.value) for flag in flags if flag.macro)
        texts = {**request.headers, request.name: request.source}
        operands = {
            (os.path.dirname(name), each)
            for name, text in texts.items()
            for each in _operands(scanner.operands(text), scanner.operands_in_macros(text), endings)
        }
        operands |= {(folder, f'"{name}') for name in values(flags, "pre-include") for folder in ("", beside)}
        operands |= {
            (beside, each) for each in _operands((), scanner.operands_in_macros(macros, are_values=True), endings)
        }
        return cls(
            request.name,
            request.directory,
            (*values(flags, "include-path"), *request.toolkit_dirs),
            request.toolkit_dirs,
            frozenset(operands),
            computed=any(map(scanner.computed_includes, texts.values())),
            volatile=any(scanner.hidden_inputs(text).unknowable for text in (macros, *texts.values())),
            endings=endings,
        )

    @property
    def starts(self) -> list[str]:
        """The paths at which the job's own includes look."""
        return [path for beside, each in self.operands for path in scanner.candidates(each, [beside], self.folders)]


def of_files_read(request: Compile, read: Iterable[str]) -> dict[str, bytes]:
    """The user's files among `read`, and an empty file for each file that only `__has_include` has found."""
    own = {}
    for path in read:
        if path not in request.headers and not files.in_toolkit(path, request.toolkit_dirs):
            with suppress(OSError):  # it has been deleted since
                own[path] = Path(request.directory, path).read_bytes()
    folders = {os.path.dirname(path) for path in (request.name, *own)}
    include_dirs = values(parse(request.flags), "include-path")
    texts = request.source, *request.headers.values(), *own.values()
    probed = (path for text in texts for path in scanner.hidden_inputs(text).paths(folders, include_dirs))
    full_paths = {os.path.normpath(os.path.join(request.directory, path)): path for path in probed}
    for path in own:
        full_paths.pop(os.path.normpath(os.path.join(request.directory, path)), None)
    return {path: b"" for full, path in full_paths.items() if os.path.isfile(full)} | own


def take(search: Search, *, guess: bool = True, also: Iterable[str] = ()) -> Snapshot:
    """Where a macro names an include, `guess` adds every header that the macro could name.

    The search starts from the paths in `also` too.
    """
    seen: dict[str, tuple[bytes, tuple[int, ...] | None]] = {}
    own: dict[str, bytes] = {}
    computed, volatile, size = search.computed, search.volatile, 0
    followed = set(search.operands)
    waiting = [*search.starts, *also]
    guessed = not guess
    while waiting or (computed and not guessed):
        if not waiting:
            waiting, guessed = list(_likely_headers(search)), True
            continue
        if (path := waiting.pop()) in seen or path.count("../") > 16:  # a header may include itself through ".."
            continue
        full = os.path.join(search.directory, path)
        digest, _ = seen[path] = files.look(full)
        if not files.is_contents(digest):
            continue
        if files.in_toolkit(path, search.toolkit_dirs):
            operands: Iterable[str] = _toolkit_operands(full, digest)
        else:
            if (size := size + os.path.getsize(full)) > MAX_TEXT_BYTES:
                raise ConfigError(f"the headers of {search.name} are over the limit of {MAX_TEXT_BYTES >> 20} MiB")
            text = own[path] = Path(full).read_bytes()
            seen[path] = (digest := files.digest_of(text)), None
            scan = _scan(text, digest)
            operands = _operands(scan.operands, scan.in_macros, search.endings)
            computed, volatile = computed or scan.computed, volatile or scan.volatile
        fresh = {(os.path.dirname(path) if each[0] == '"' else "", each) for each in operands} - followed
        followed |= fresh
        waiting += (each for beside, operand in fresh for each in scanner.candidates(operand, [beside], search.folders))
    listed = tuple((path, *seen[path]) for path in sorted(seen))
    return Snapshot(own, None if computed or volatile else listed, {path: each[0] for path, each in seen.items()})


def _operands(written: Iterable[str], in_macros: Iterable[str], endings: tuple[str, ...]) -> set[str]:
    return {*written, *(each for each in in_macros if each.endswith(endings))}


def _scan(text: bytes, digest: bytes) -> _Scan:
    if (found := _scans.get(digest)) is None:
        if len(_scans) >= _MAX_SCANS:
            _scans.clear()
        operands = tuple(scanner.operands(text)), tuple(scanner.operands_in_macros(text))
        found = _Scan(*operands, bool(scanner.computed_includes(text)), scanner.hidden_inputs(text).unknowable)
        _scans[digest] = found
    return found


@lru_cache(maxsize=_MAX_SCANS)
def _toolkit_operands(path: str, _digest: bytes) -> frozenset[str]:
    return frozenset(scanner.operands(Path(path).read_bytes()))


def _likely_headers(search: Search) -> Iterator[str]:
    """The headers beside the source, and the headers in and below the user's include folders."""
    own = [folder for folder in search.folders if folder not in search.toolkit_dirs]
    for folder, most in ((os.path.dirname(search.name), 1), *((folder, _MAX_FOLDERS) for folder in own)):
        top = os.path.join(search.directory, folder)
        for _, (parent, _, names) in zip(range(most), os.walk(top), strict=False):
            below = parent[len(top) :].lstrip("/")
            yield from (os.path.join(folder, below, name) for name in names if name.endswith(HEADER_SUFFIXES))
