"""Collects the user's headers for a job without compiling it, so that the job can be compiled somewhere else.

It follows every include that it can read off the text, whatever the conditions around it, so it finds more files than
a compile reads and, unless a macro builds a file's name from pieces, never fewer.
"""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from nvrtcpool_worker import dependencies, files
from nvrtcpool_worker.flags import parse, values
from nvrtcpool_worker.nvrtc import to_c
from nvrtcpool_worker.text import spliced
from nvrtcpool_worker.wire import Compile, Dependency

from .._base.errors import ConfigError
from .._model.job import MAX_TEXT_BYTES

_NAMED = re.compile(rb'(?i)include\w*\s*(?:/\*.*?\*/\s*)?(?:\(\s*)?(<[^>\n]+>|"[^"\n]+")')
_COMPUTED = re.compile(rb"(?m)^[ \t]*#[ \t]*include(?:_next)?[ \t]+[A-Za-z_]")
_LIKE_A_NAME = re.compile(rb'<[\w./+-]+>|"[^"\n]{1,255}"')
_HEADER_SUFFIXES = (".h", ".hh", ".hpp", ".hxx", ".cuh", ".inl", ".inc", ".def", ".cu")
_MAX_FOLDERS = 2000  # to look through for the file that a macro may name


@dataclass(frozen=True)
class Snapshot:
    files: dict[str, bytes]  # the user's, by the path that NVRTC would print
    dependencies: tuple[Dependency, ...] | None  # every path that was looked at; None if a compile may depend on more


@dataclass(frozen=True)
class Outline:
    """All that a snapshot depends on in a request."""

    name: str
    directory: str
    search: tuple[str, ...]
    toolkit_dirs: tuple[str, ...]
    operands: frozenset[tuple[str, str]]  # the folder of the includer, and the operand with its opening < or "
    computed: bool
    volatile: bool

    @classmethod
    def of(cls, request: Compile) -> "Outline":
        flags = parse(request.flags)
        macros = b"\n".join(to_c(flag.value) for flag in flags if flag.macro)
        texts = {**request.headers, request.name: request.source}
        operands = {(os.path.dirname(name), each) for name, text in texts.items() for each in _operands(text, own=True)}
        operands |= {
            (folder, f'"{name}')
            for name in values(flags, "pre-include")
            for folder in ("", os.path.dirname(request.name))
        }
        operands |= {(os.path.dirname(request.name), each) for each in _decoded(_LIKE_A_NAME.findall(macros))}
        return cls(
            request.name,
            request.directory,
            (*values(flags, "include-path"), *request.toolkit_dirs),
            request.toolkit_dirs,
            frozenset(operands),
            computed=any(_COMPUTED.search(spliced(text)) for text in texts.values()),
            volatile=any(map(dependencies.is_unknowable, (macros, *texts.values()))),
        )


def of_files_read(request: Compile, read: Iterable[str]) -> dict[str, bytes]:
    """The user's among them, and an empty file for each that only `__has_include` has found."""
    own = {}
    for path in read:
        if path not in request.headers and not dependencies.in_toolkit(path, request):
            with suppress(OSError):  # it has been deleted since
                own[path] = Path(request.directory, path).read_bytes()
    folders = {os.path.dirname(path) for path in (request.name, *own)}
    search = values(parse(request.flags), "include-path")
    texts = request.source, *request.headers.values(), *own.values()
    probed = (path for text in texts for path in dependencies.probed_by(text, folders, search))
    places = {os.path.normpath(os.path.join(request.directory, path)): path for path in probed}
    for path in own:
        places.pop(os.path.normpath(os.path.join(request.directory, path)), None)
    return {path: b"" for place, path in places.items() if os.path.isfile(place)} | own


def take(outline: Outline, *, guess: bool = True) -> Snapshot:
    """Where a macro names an include, `guess` adds every header that it could be."""
    seen: dict[str, tuple[bytes, tuple[int, ...] | None]] = {}
    own: dict[str, bytes] = {}
    computed, volatile, size = outline.computed, outline.volatile, 0
    asked = set(outline.operands)
    waiting = [path for operand in asked for path in _candidates(outline, *operand)]
    guessed = not guess
    while waiting or (computed and not guessed):
        if not waiting:
            waiting, guessed = list(_likely_headers(outline)), True
            continue
        if (path := waiting.pop()) in seen or path.count("../") > 16:  # a header may include itself through ".."
            continue
        full = os.path.join(outline.directory, path)
        digest, _ = seen[path] = files.look(full)
        if not files.is_contents(digest):
            continue
        if path.startswith(outline.toolkit_dirs):
            operands = _toolkit_operands(full, digest)
        else:
            if (size := size + os.path.getsize(full)) > MAX_TEXT_BYTES:
                raise ConfigError(f"the headers of {outline.name} are over the limit of {MAX_TEXT_BYTES >> 20} MiB")
            text = own[path] = Path(full).read_bytes()
            seen[path] = files.digest_of(text), None
            operands = _operands(text, own=True)
            computed |= _COMPUTED.search(spliced(text)) is not None
            volatile |= dependencies.is_unknowable(text)
        fresh = {(os.path.dirname(path) if each[0] == '"' else "", each) for each in operands} - asked
        asked |= fresh
        waiting += (candidate for operand in fresh for candidate in _candidates(outline, *operand))
    listed = tuple((path, *seen[path]) for path in sorted(seen))
    return Snapshot(own, None if computed or volatile else listed)


def _candidates(outline: Outline, beside: str, operand: str) -> Iterator[str]:
    """All of them, not just the first that exists, because of #include_next."""
    for folder in (beside, *outline.search) if operand[0] == '"' else outline.search:
        yield os.path.join(folder, operand[1:])


def _operands(text: bytes, *, own: bool) -> frozenset[str]:
    text = spliced(text)
    found = _NAMED.findall(text)
    if own:  # a macro may hold a whole operand
        found += (
            each for line in re.findall(rb"(?m)^[ \t]*#[ \t]*define.*", text) for each in _LIKE_A_NAME.findall(line)
        )
    return frozenset(_decoded(found))


@lru_cache(maxsize=8192)
def _toolkit_operands(path: str, _digest: bytes) -> frozenset[str]:
    return _operands(Path(path).read_bytes(), own=False)


def _decoded(operands: Iterable[bytes]) -> Iterator[str]:
    return (os.fsdecode(operand[:-1]) for operand in operands if b"\0" not in operand)


def _likely_headers(outline: Outline) -> Iterator[str]:
    """The headers beside the source, and those in and below the user's include folders."""
    own = [folder for folder in outline.search if folder not in outline.toolkit_dirs]
    for folder, most in ((os.path.dirname(outline.name), 1), *((folder, _MAX_FOLDERS) for folder in own)):
        top = os.path.join(outline.directory, folder)
        for _, (parent, _, names) in zip(range(most), os.walk(top), strict=False):
            below = parent[len(top) :].lstrip("/")
            yield from (os.path.join(folder, below, name) for name in names if name.endswith(_HEADER_SUFFIXES))
