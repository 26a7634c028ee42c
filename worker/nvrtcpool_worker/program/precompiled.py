"""Serves `--pch` with NVRTC's own precompiled headers, where a job has no checkpoint.

NVRTC writes such a header into a folder, and only the same process can read it back. Here the folder lasts for one
compile. The worker keeps the file open, and links it into a later compile's folder.

NVRTC checks only that the flags and the first directives are the same. It would serve a header's old contents, and it
forgets some of its state. So a header is offered to a job only where the result is a plain compile's.
"""

import ctypes
import os
import re
import resource
import shutil
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import takewhile

from ..common import files, printed, remainder, scanner
from ..common.flags import Flag
from ..common.wire import OUT_OF_MEMORY, Compile, Dependency, Trace
from . import channel, dependencies, renaming
from .attempt import Attempt, attempt
from .nvrtc import LibraryError, Nvrtc

_MAX_HELD = 4
_MAX_OPENING_BYTES = 1 << 16
_HEAP_BYTES = 1 << 30  # of address space. NVRTC makes no header that outgrows it, and CUB outgrows the default
_FLAGS = "--pch", "--instantiate-templates-in-pch=false"  # early instances would change the order of the globals
_QUIET = "--pch-messages=false", "--pch-verbose=false", "--diag-suppress=630,639"
# NVRTC forgets a pragma that no declaration has followed yet. These can change the code, and a macro can spell them.
_LASTING_PRAGMAS = "pack", "nv_abi", "STDC", "redefine_extname"
_LINK = "offered.pch"

_Opening = tuple[tuple[int, bytes], ...]


class _Header:
    def __init__(self, path: str, job: Compile, trace: Trace, listed: tuple[Dependency, ...]) -> None:
        self.descriptor, self.job, self.trace, self._dependencies = os.open(path, os.O_RDONLY), job, trace, listed
        self.opening = _opening(job.source)

    def fits(self, job: Compile, opening: _Opening) -> bool:
        if _setting(job) != _setting(self.job) or opening[: len(self.opening)] != self.opening:
            return False
        if not files.unchanged(self._dependencies, job.directory) or (told := self._names_told) is None:
            return False
        return job.name == self.job.name or not renaming.obstacle(told, self.job.name, job.name)

    @cached_property
    def _names_told(self) -> set[str] | None:
        """None if it can serve no job. The job that made it need not wait for this."""
        texts = {path: remainder.header_text(self.job, path) for path in printed.files_in(self.trace)}
        own_text = scanner.text_of(self.job)
        is_lossy = any(map(_may_have_lasting_pragma, (own_text, *texts.values())))
        return None if is_lossy else renaming.names_told(texts, own_text)


class PrecompiledHeaders:
    def __init__(self, nvrtc: Nvrtc) -> None:
        self._nvrtc, self._folder = nvrtc, files.pch_folder(os.getpid())
        self._held: list[_Header] = []  # the last used at the end
        cap = resource.getrlimit(resource.RLIMIT_DATA)[0]
        with suppress(AttributeError, LibraryError):
            size = _HEAP_BYTES if cap == resource.RLIM_INFINITY else min(_HEAP_BYTES, cap // 8)
            nvrtc.call("nvrtcSetPCHHeapSize", ctypes.c_size_t(size))

    def compile(self, job: Compile, flags: Sequence[Flag]) -> Attempt | None:
        """None if the job must be compiled without."""
        if self._nvrtc.version < (12, 8) or any(flag.facts.inner_names for flag in flags):
            return None
        began = dependencies.start_clock(job._replace(track=True))
        offered = self._best_for(job)
        try:
            os.mkdir(self._folder, 0o700)
        except OSError:
            return None
        try:
            if offered:
                os.symlink(f"/proc/self/fd/{offered.descriptor}", f"{self._folder}/{_LINK}")
            done = attempt(self._nvrtc, job, (*_FLAGS, f"--pch-dir={self._folder}", *_QUIET), traced=True)
            done = done._replace(read=offered.trace + done.read) if offered else done  # it lists none of those
            for entry in os.scandir(self._folder):
                is_new = not (entry.is_symlink() or done.result.status)
                if is_new and (listed := dependencies.record(job, flags, done.trace, began)) is not None:
                    self._hold(_Header(entry.path, job, done.read, listed))
        except OSError:
            return None
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)
        log = done.result.log
        names_another_job = offered and offered.job.name != job.name and f" of {offered.job.name})" in log
        if names_another_job or re.search("precompiled|PCH|-pch-", log) or done.result.status == OUT_OF_MEMORY:
            channel.send_started()
            return None
        explanation = "it reused a precompiled header" if offered else job.why_plain
        return done._replace(result=done.result._replace(read=printed.files_in(done.read), explanation=explanation))

    def _best_for(self, job: Compile) -> _Header | None:
        opening, longest_first = _opening(job.source), sorted(self._held, key=lambda each: -len(each.opening))
        if best := next((each for each in longest_first if each.fits(job, opening)), None):
            self._held.remove(best)
            self._held.append(best)
        return best

    def _hold(self, header: _Header) -> None:
        self._held.append(header)
        if len(self._held) > _MAX_HELD:
            os.close(self._held.pop(0).descriptor)


def _setting(job: Compile) -> tuple[object, ...]:
    """What a job must have in common with the job that made a header."""
    return job.flags, job.headers, job.toolkit_dirs, job.directory, job.name.rpartition("/")[:2]


def _may_have_lasting_pragma(text: bytes) -> bool:
    """In its code or at the start of a string. Comments speak of parameter packs, so they must not count."""
    text = scanner.spliced(text)
    if not (words := [word for word in _LASTING_PRAGMAS if scanner.mentions(text, word)]):
        return False
    code = scanner.blanked(text) if scanner.readable_length(text) == len(text) else text
    quoted = (match.start() for word in words for match in re.finditer(rb'"\s*%s\b' % word.encode(), text))
    return any(scanner.mentions(code, word) for word in words) or any(code[at] == text[at] for at in quoted)


def _opening(source: bytes) -> _Opening:
    """The directives before the first code, each with the number of lines before it."""
    text = source[:_MAX_OPENING_BYTES]
    directives = takewhile(lambda each: not each.code.strip(), scanner.directives(text))
    return tuple((text.count(b"\n", 0, each.sign), text[each.sign : each.end]) for each in directives)
