"""A worker's precompiled headers: making, checking, using and dropping them.

One works only in the process that made it, and NVRTC does not notice when its headers change. The worker offers to
make one after a plain compile whose includes were costly; the pool, which sees the queue, decides.
"""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from . import dependencies, files, process, prologue
from .attempt import Attempt, attempt
from .flags import Flag
from .heap import Heap
from .nvrtc import Nvrtc
from .printed import Trace
from .text import builtin_header_sees, mentions, spliced
from .wire import Compile, Dependency

IDLE_SECONDS = 40  # long enough to outlast a search's pause for timing
_MAX_HELD = 4
_MAX_REMEMBERED = 64
_COSTLY_SECONDS = 0.06
# Untouched heap costs no memory, and too small a heap costs a compile. NVRTC's default of 256 MiB is too small for CUB.
_FIRST_HEAP = 512 << 20
_FLAGS = (
    "--diag-suppress=20283",  # about our #line
    # By default the headers' templates are instantiated early, which reorders the output for some bodies only.
    "--instantiate-templates-in-pch=false",
)


class Offer(NamedTuple):
    payback: float  # how many later jobs would repay the making
    repeats: int  # how many jobs before this one could have used it
    general: bool  # whether it would see none of the job's macros, and so suit its whole family


class _Includes:
    """The files that one prologue read."""

    def __init__(self, request: Compile, trace: Trace, builtins: str | None) -> None:
        self._paths = {path for _, path in trace}
        self._in_memory, self._builtins = request.headers, builtins
        self._seen: dict[str, bool] = {}

    def kept_macros(self, flags: Sequence[Flag], start: prologue.Prologue) -> set[str]:
        """The job's macros that these files could see, directly or through another macro."""
        definitions = prologue.definitions(flags, start)
        names = {name for name, _ in definitions}
        self._look_for(names - self._seen.keys())
        kept = prologue.immovable(flags, start) | {name for name in names if self._seen[name]}
        while True:
            visible = b"\n".join(text for name, text in definitions if name in kept)
            more = {name for name in names - kept if mentions(visible, name)}
            if not more:
                return kept
            kept |= more

    def _look_for(self, names: set[str]) -> None:
        if not names:
            return
        texts = list(self._in_memory.values())
        try:
            for path in self._paths - self._in_memory.keys():
                with open(path, "rb") as file:
                    texts.append(file.read())
        except OSError:
            self._seen.update(dict.fromkeys(names, True))
            return
        text = spliced(b"\n".join(texts))
        self._seen.update({name: mentions(text, name) or builtin_header_sees(self._builtins, name) for name in names})


class _Candidate(NamedTuple):
    key: tuple[bytes, bytes]  # the family, and the macros that the headers see
    rewritten: Compile
    plain: Attempt
    includes: _Includes
    dependencies: tuple[Dependency, ...]


class _Held:
    def __init__(self, candidate: _Candidate, descriptor: int) -> None:
        self.includes, self.dependencies = candidate.includes, candidate.dependencies
        self.trace = candidate.plain.trace or ()
        self.descriptor = descriptor  # of a file that has no name, so that no death can leave it behind
        self.size = os.fstat(descriptor).st_size
        self.used = time.monotonic()


class PrecompiledHeaders:
    def __init__(self, nvrtc: Nvrtc) -> None:
        self._nvrtc = nvrtc
        self._held: dict[tuple[bytes, bytes], _Held] = {}
        self._repeats: dict[tuple[bytes, bytes], int] = {}  # negative for one that failed its checks
        self._candidate: _Candidate | None = None
        self._heap: Heap | None = None
        self._heap_size = 0
        self._trimmed = True

    @property
    def memory(self) -> int:
        """The bytes that are kept on purpose between compiles."""
        return self._heap.size if self._heap else 0

    def release_memory(self) -> None:
        if self._heap:
            self._heap.release()

    def sizes(self) -> dict[bytes, int]:
        sizes: dict[bytes, int] = {}
        for (family, _), held in self._held.items():
            sizes[family] = sizes.get(family, 0) + held.size
        return sizes

    def expire(self) -> None:
        for key in [key for key, held in self._held.items() if time.monotonic() - held.used > IDLE_SECONDS]:
            self._drop(key)

    def compile(self, request: Compile, flags: Sequence[Flag], start: prologue.Prologue) -> Attempt | None:
        """The job's result through a precompiled header, or None if it must be compiled plainly."""
        family = prologue.family(request, flags, start)
        for key, held in list(self._held.items()):
            if key[0] != family:
                continue
            if not files.unchanged(held.dependencies, request.directory):
                self._drop(key)
                continue
            rewritten, seen = prologue.rewrite(request, flags, start, held.includes.kept_macros(flags, start))
            if seen == key[1]:
                return self._use(key, held, rewritten)
        return None

    def offer(
        self, request: Compile, flags: Sequence[Flag], start: prologue.Prologue, plain: Attempt, began: int
    ) -> Offer | None:
        """Notes a plain compile. If there is an offer, `make` takes it up."""
        self._candidate, self._trimmed = None, False
        if plain.result.status or not plain.trace or plain.parse_seconds < _COSTLY_SECONDS:
            return None
        family = prologue.family(request, flags, start)
        if not self._count((family, b"")) and not request.more_waiting:
            return None  # a one-off job should not pay for reading its headers again
        listed = dependencies.record(request._replace(source=b""), flags, plain.trace, began)
        if listed is None:
            return None
        includes = _Includes(request, plain.trace, self._nvrtc.builtins)
        kept = includes.kept_macros(flags, start)
        rewritten, seen = prologue.rewrite(request, flags, start, kept)
        key = family, seen
        repeats = self._count(key)
        if repeats < 0 or key in self._held:
            return None
        self._candidate = _Candidate(key, rewritten, plain, includes, listed)
        # Making and trying one cost two compiles, less 0.4 of the parsing; using one saves about 0.8 of the parsing.
        return Offer((2 * plain.result.seconds / plain.parse_seconds - 0.4) / 0.8, repeats, not kept)

    def make(self, folder: str) -> None:
        candidate, self._candidate = self._candidate, None
        if candidate is None:
            return
        self._repeats[candidate.key] = -1
        if len(self._held) >= _MAX_HELD:
            self._drop(min(self._held, key=lambda key: self._held[key].used))
        process.trim()
        with suppress(OSError), _scratch(folder) as path:
            made = self._create(candidate.rewritten, path, self._heap_size or _FIRST_HEAP)
            if made.pch_heap_wanted:
                made = self._create(candidate.rewritten, path, made.pch_heap_wanted * 9 // 8)
            if _outputs(made) != _outputs(candidate.plain):
                return  # token pasting can show a header a macro whose name it does not hold
            held = self._held[candidate.key] = _Held(candidate, os.open(path, os.O_RDONLY))
        if candidate.key not in self._held:
            return
        # The warnings that come of parsing a header vanish on reuse, which only a trial can show.
        trial = self._use(candidate.key, held, candidate.rewritten)
        if trial and _outputs(trial) == _outputs(candidate.plain) and _messages(trial) == _messages(candidate.plain):
            self._repeats[candidate.key] = 0
        elif candidate.key in self._held:
            self._drop(candidate.key)

    def _count(self, key: tuple[bytes, bytes]) -> int:
        """Notes one more job, and returns how many came before it."""
        repeats = self._repeats.pop(key, 0)
        self._repeats[key] = repeats if repeats < 0 else repeats + 1
        if len(self._repeats) > _MAX_REMEMBERED:
            del self._repeats[next(iter(self._repeats))]
        return repeats

    def _create(self, request: Compile, path: str, heap: int) -> Attempt:
        self.release_memory()
        if heap != self._heap_size:
            for key in list(self._held):  # they hold addresses in the old heap
                self._drop(key)
            self._nvrtc.set_pch_heap(heap)
            self._heap_size = heap
        return attempt(self._nvrtc, request, (f"--create-pch={path}", *_FLAGS), traced=True)

    def _use(self, key: tuple[bytes, bytes], held: _Held, job: Compile) -> Attempt | None:
        if not self._trimmed:  # what a plain compile left in the allocator would add to the header's memory
            process.trim()
            self._trimmed = True
        path = f"/proc/self/fd/{held.descriptor}"
        self._heap = self._heap or Heap(self._nvrtc.path)
        with self._heap.kept():
            done = attempt(self._nvrtc, job, (f"--use-pch={path}", *_FLAGS), traced=True)
        held.used = time.monotonic()
        before, announced, after = done.result.log.partition(f'"{job.name}": using precompiled header file "{path}"\n')
        if not announced:
            self._drop(key)
            self._repeats[key] = -1
            return None
        # A message about a macro may say where it was defined, and we have moved that.
        if done.result.status or done.trace is None or "macro" in done.result.log:
            return None
        return Attempt(done.result._replace(log=before + after), held.trace + done.trace)

    def _drop(self, key: tuple[bytes, bytes]) -> None:
        os.close(self._held.pop(key).descriptor)
        self.release_memory()


def _outputs(done: Attempt) -> object:
    return done.trace, done.result.outputs, done.result.lowered_names


def _messages(done: Attempt) -> list[str]:
    return [line for line in done.result.log.splitlines() if "Compile time =" not in line]


@contextmanager
def _scratch(folder: str) -> Iterator[str]:
    """A path in a private folder. A child process removes both when the block ends, or when this process is killed."""
    private = os.path.join(folder, f"nvrtcpool-{os.urandom(8).hex()}")
    path = os.path.join(private, "includes.pch")
    ended, alive = os.pipe()
    try:
        if (janitor := os.fork()) == 0:
            try:
                os.dup2(ended, 0)
                process.close_descriptors(1)
                os.read(0, 1)
                with suppress(OSError):
                    os.unlink(path)
                os.rmdir(private)
            finally:
                os._exit(0)
    except OSError:
        os.close(alive)
        raise
    finally:
        os.close(ended)
    try:
        os.mkdir(private, 0o700)
        yield path
    finally:
        os.close(alive)
        with suppress(ChildProcessError):  # SIGCHLD is ignored if the host ignores it
            os.waitpid(janitor, 0)
