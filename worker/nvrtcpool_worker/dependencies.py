"""Lists every path on which a compile's result depends.

The trace names the files that were read. A result depends as much on the files that were *not* there: the earlier
candidates of each include, and the operands of `__has_include`. The trace does not say how an include was spelled, so
every spelling that could have led to the file is assumed. Relative paths stay relative to the job's directory, which
is the worker's own while it compiles.
"""

import os
import re
import stat
import time
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from . import files
from .flags import Flag, parse, values
from .nvrtc import to_c
from .text import spliced
from .wire import Compile, Dependency, Trace

_CLOCK_REALTIME_COARSE = 5  # the clock that stamps files

_VOLATILE = re.compile(rb"__(?:DATE|TIME|TIMESTAMP)__|__has_embed|#\s*embed\b")
_PROBE = re.compile(rb'(?i)has_include\w*(\s*\(\s*(?:<[^>\n]+>|"[^"\n]+"))?')
# Mentions that probe nothing. Libraries wrap the operator, as in `#define LIB_HAS_INCLUDE(x) __has_include(x)`, and a
# wrapper with such a name is then read as the operator itself.
_NO_PROBE = re.compile(
    rb"""(?imx)
      (?: \bdefined[\s(]* | \#\s*(?:ifn?def|undef)\s+ ) \w*has_include\w*
    | \#\s*(?:else|endif)\b.*
    | \#\s*define\s+ \w*has_include\w* \((\w+)\) \s* (?: 0 | __has_include\(\1\) ) [ \t\r]*$
    """
)


class _Scan(NamedTuple):
    volatile: bool  # it reads the clock, or files that the trace does not show
    probes: frozenset[str]  # operands of __has_include, each with its opening < or "
    computed_probe: bool


def start_clock(request: Compile, flags: Sequence[Flag]) -> int:
    """A time such that any file changed from now on has a ctime no earlier.

    File times advance in ticks of a few milliseconds. Where the job may read files of the user's, this waits out the
    tick of its submission, or a header written just before would seem to have changed during the compile.
    """
    now = time.clock_gettime_ns(_CLOCK_REALTIME_COARSE)
    if request.track and 0 <= request.submitted_ns - now < 20_000_000 and _may_read_own_files(request, flags):
        while now <= request.submitted_ns < now + 20_000_000:
            time.sleep(0.0005)
            now = time.clock_gettime_ns(_CLOCK_REALTIME_COARSE)
    return now


def record(request: Compile, flags: Sequence[Flag], trace: Trace | None, began: int) -> tuple[Dependency, ...] | None:
    """None if the dependencies cannot all be known, or if one changed after `began`."""
    if request.failed:  # the first attempt began after the tick of its submission
        began = min(began, request.submitted_ns + 1)
    found: dict[str, Dependency] = {}
    for attempt in ((flags, trace), *((parse(words), read) for words, read in request.failed)):
        if (listed := _record_attempt(request, *attempt, began)) is None:
            return None
        found |= {each[0]: each for each in listed}
    return tuple(found.values())


def may_read_files(request: Compile, flags: Sequence[Flag]) -> bool:
    given = spliced(_given(request, flags))
    return bool(re.search(rb"include|import|embed\b", given) or values(flags, "pre-include"))


def _given(request: Compile, flags: Sequence[Flag]) -> bytes:
    """All of a job's text that is in no file."""
    words = [*request.name_expressions, *(flag.value for flag in flags if flag.macro)]
    return b"\n".join([request.source, *request.headers.values(), *map(to_c, words)])


def _record_attempt(
    request: Compile, flags: Sequence[Flag], trace: Trace | None, began: int
) -> list[Dependency] | None:
    if trace is None:
        if may_read_files(request, flags):
            return None
        trace = ()
    search = tuple(tidy(folder) for folder in (*values(flags, "include-path"), *request.toolkit_dirs))
    read = {path for _, path in trace}

    seen = {path: files.look(path) for path in read}
    if any(not files.is_contents(digest) and path not in request.headers for path, (digest, _) in seen.items()):
        return None
    try:
        scans = {path: _scan_file(path, digest) for path, (digest, _) in seen.items() if files.is_contents(digest)}
    except OSError:
        return None
    own_files = [path for path in read if not in_toolkit(path, request)]
    own_scans = [_scan(_given(request, flags)), *(scans[path] for path in own_files if path in scans)]
    if any(scan.volatile for scan in scans.values()) or any(s.volatile or s.computed_probe for s in own_scans):
        return None

    # A macro can carry a quoted operand into any of the user's files.
    beside = {os.path.dirname(path) for path in (request.name, *own_files)}
    own_probes = {path for scan in own_scans for path in _probed(scan, beside, search)}
    probes = {path for name, scan in scans.items() for path in _probed(scan, {os.path.dirname(name)}, search)}
    # Nothing dates an absence, so a file that was deleted after it had been probed shows only in its folder.
    if any(_folder_changed(path, began) for path in own_probes):
        return None

    stops = {*search, tidy(os.path.dirname(request.name))}
    for path in _shorten_absent((own_probes | probes | _earlier_candidates(request.name, trace, search)) - read, stops):
        seen[path] = files.look(path)
    if any(digest == files.UNREADABLE for digest, _ in seen.values()):
        return None
    if _changed_since([path for path, (digest, _) in seen.items() if files.is_contents(digest)], began):
        return None
    return [(path, *seen[path]) for path in sorted(seen)]


def is_unknowable(text: bytes) -> bool:
    """Whether this text of the user's makes a result depend on something that no list of paths can show."""
    scan = _scan(text)
    return scan.volatile or scan.computed_probe


def probed_by(text: bytes, beside: set[str], search: Sequence[str]) -> Iterator[str]:
    """The paths at which the text's `__has_include` could look."""
    return _probed(_scan(text), beside, search)


def in_toolkit(path: str, request: Compile) -> bool:
    return any(path.startswith(f"{folder}/") for folder in request.toolkit_dirs) and "/../" not in path


def _may_read_own_files(request: Compile, flags: Sequence[Flag]) -> bool:
    if values(flags, "pre-include") or request.headers:
        return True
    if values(flags, "include-path"):
        return b"include" in spliced(request.source) or any("include" in flag.value for flag in flags if flag.macro)
    return re.search(rb"include(?!\s*<[^/])", request.source) is not None


@lru_cache(maxsize=4096)
def _scan_file(path: str, _digest: bytes) -> _Scan:
    with open(path, "rb") as file:
        return _scan(file.read())


def _scan(text: bytes) -> _Scan:
    text = spliced(text)
    operands: list[bytes] = []
    if b"has_include" in text or b"HAS_INCLUDE" in text:
        operands = _PROBE.findall(_NO_PROBE.sub(b"", text))
    probes = frozenset(os.fsdecode(operand.strip()[1:].strip()[:-1]) for operand in operands if operand)
    suspect = b"__DATE__" in text or b"__TIME" in text or b"embed" in text
    return _Scan(suspect and _VOLATILE.search(text) is not None, probes, b"" in operands)


def _probed(scan: _Scan, beside: set[str], search: Sequence[str]) -> Iterator[str]:
    for probe in scan.probes:
        for folder in (*beside, *search) if probe[0] == '"' else search:
            yield os.path.join(folder, probe[1:])


@lru_cache(maxsize=8)
def _earlier_candidates(main: str, trace: Trace, search: tuple[str, ...]) -> frozenset[str]:
    includes = set()
    folders = [os.path.dirname(main)]
    for depth, path in trace:
        del folders[depth + 1 :]
        includes.add((folders[-1], path))
        if depth == 0:
            includes.add(("", path))  # --pre-include starts from the working directory
        folders.append(os.path.dirname(path))

    candidates: set[str] = set()
    for beside, written in includes:
        order, path = (tidy(beside), *search), tidy(written)
        for index, folder in enumerate(order):
            prefix = os.path.join(folder, "")
            if path.startswith(prefix) and not (name := path[len(prefix) :]).startswith("/"):
                candidates.update(os.path.join(earlier, name) for earlier in order[:index])
    return frozenset(candidates)


def tidy(path: str) -> str:
    """Without "." and doubled slashes. ".." must stay, because it follows symbolic links."""
    return "/" * path.startswith("/") + "/".join(part for part in path.split("/") if part not in ("", "."))


def _shorten_absent(paths: set[str], stops: set[str]) -> set[str]:
    """One absent folder stands for all that would lie below it, which spares a hit thousands of look-ups.

    None lies above the `stops`, which may be elsewhere when the result is next wanted.
    """
    shortest: dict[str, str] = {}

    def shorten(path: str) -> str:
        if path not in shortest:
            parent = os.path.dirname(path)
            is_last = parent in ("", "/") or path in stops
            shortest[path] = path if is_last or os.access(parent, os.F_OK) else shorten(parent)
        return shortest[path]

    return set(map(shorten, paths))


def _folder_changed(path: str, began: int) -> bool:
    if os.access(path, os.F_OK):
        return False
    while not os.access(path or ".", os.F_OK) and path not in ("", "/"):
        path = os.path.dirname(path)
    try:
        return _since(os.stat(path or ".").st_ctime_ns, began)
    except OSError:
        return True


def _changed_since(paths: list[str], began: int) -> bool:
    """Whether a file changed, or another took its place through a new link or a renamed folder."""
    steps: set[str] = set()
    try:
        if any(_since(os.stat(path).st_ctime_ns, began) for path in paths):
            return True
        while paths:
            path = paths.pop()
            if path in steps or path in ("", "/"):
                continue
            steps.add(path)
            paths.append(os.path.dirname(path))
            info = os.lstat(path)
            if stat.S_ISLNK(info.st_mode):
                if _since(info.st_ctime_ns, began):
                    return True
                paths.append(os.path.join(os.path.dirname(path), os.readlink(path)))
            elif _since(info.st_ctime_ns, began) and info.st_ctime_ns != info.st_mtime_ns:
                return True  # a folder that merely gained or lost a file has equal times
    except OSError:
        return True
    return False


def _since(stamp: int, began: int) -> bool:
    whole_seconds = stamp % 1_000_000_000 == 0
    return stamp + whole_seconds * files.COARSEST_TICK_NS >= began
