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
from itertools import takewhile
from typing import NamedTuple

from ..common import files, printed, remainder, scanner
from ..common.flags import Flag
from ..common.wire import OUT_OF_MEMORY, Compile, Dependency, Trace
from . import channel, dependencies, renaming
from .attempt import Attempt, attempt
from .nvrtc import LibraryError, Nvrtc

_MAX_HELD = 4
_MAX_OPENING_BYTES = 1 << 16
_HEAP_BYTES = 1 << 30  # of address space. NVRTC makes no header that outgrows it, and CUB outgrows the default
_QUIET = "--pch-messages=false", "--pch-verbose=false", "--diag-suppress=630,639"
# NVRTC forgets a pragma that no declaration has followed yet. These can change the code.
_LASTING_PRAGMA = rb"""(?x) pack\s*\(\s*(?:push|pop|\d+\s*\))
  | (?i:pragma)\w*[\s("]* (?:pack|nv_abi|STDC|weak|redefine_extname)\b"""
_LINK = "offered.pch"


class _Header(NamedTuple):
    descriptor: int
    setting: tuple[object, ...]  # what a job must have in common with the job that made it
    opening: tuple[tuple[int, bytes], ...]
    name: str
    names_told: set[str]
    trace: Trace
    dependencies: tuple[Dependency, ...]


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
            done = attempt(self._nvrtc, job, ("--pch", f"--pch-dir={self._folder}", *_QUIET), traced=True)
            done = done._replace(read=offered.trace + done.read) if offered else done  # it lists none of those
            for entry in os.scandir(self._folder):
                if not entry.is_symlink() and not done.result.status:
                    self._hold(entry.path, job, flags, done, began)
        except OSError:
            return None
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)
        log = done.result.log
        if "precompiled" in log or "PCH" in log or self._folder in log or done.result.status == OUT_OF_MEMORY:
            channel.send_started()
            return None
        explanation = "it reused a precompiled header" if offered else job.why_plain
        return done._replace(result=done.result._replace(read=printed.files_in(done.read), explanation=explanation))

    def _best_for(self, job: Compile) -> _Header | None:
        setting, opening = _setting(job), _opening(job.source)
        fitting = (
            each
            for each in self._held
            if each.setting == setting
            and each.opening == opening[: len(each.opening)]
            and (each.name == job.name or not renaming.obstacle(each.names_told, each.name, job.name))
        )
        for header in sorted(fitting, key=lambda each: -len(each.opening)):
            self._held.remove(header)
            if files.unchanged(header.dependencies, job.directory):
                self._held.append(header)
                return header
            os.close(header.descriptor)
        return None

    def _hold(self, path: str, job: Compile, flags: Sequence[Flag], done: Attempt, began: int) -> None:
        texts = {each: remainder.header_text(job, each) for each in printed.files_in(done.read)}
        texts[""] = scanner.text_of(job)
        if any(re.search(_LASTING_PRAGMA, scanner.spliced(text)) for text in texts.values()):
            return
        if (listed := dependencies.record(job, flags, done.trace, began)) is not None:
            made_for = _setting(job), _opening(job.source), job.name, renaming.names_told(texts)
            self._held.append(_Header(os.open(path, os.O_RDONLY), *made_for, done.read, listed))
        if len(self._held) > _MAX_HELD:
            os.close(self._held.pop(0).descriptor)


def _setting(job: Compile) -> tuple[object, ...]:
    may_look_beside = remainder.beside(job, job.source) or scanner.computed_includes(job.source)
    folder = job.name.rpartition("/")[:2] if may_look_beside else None
    return job.flags, job.headers, job.toolkit_dirs, job.directory, folder


def _opening(source: bytes) -> tuple[tuple[int, bytes], ...]:
    """The directives before the first code, each with the number of lines before it."""
    text = source[:_MAX_OPENING_BYTES]
    directives = takewhile(lambda each: not each.code.strip(), scanner.directives(text))
    return tuple((text.count(b"\n", 0, each.sign), text[each.sign : each.end]) for each in directives)
