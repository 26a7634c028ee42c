"""A fork of a checkpoint. It takes one job, lets the compile go on with that job's remainder, and exits.

Wherever the result might not be a plain compile's, the fork declines, and the pool compiles the job plainly.
"""

import os
import resource
import time
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from ..common import environment, files, remainder, scanner, wire
from ..common.flags import parse
from ..common.wire import Compile, Declined, to_c
from . import channel, dependencies, gate, renaming, traps
from .attempt import Attempt
from .pages import WrittenPages

CHANGED = "a header has changed"
BESIDE = "a header beside the source is included after the point where the jobs differ"

_OUR_FILES = "/proc/self/fd/"


class ParsedPrefix(NamedTuple):
    """What a checkpoint has found out for its forks."""

    stub: Compile
    cut: int
    swept: tuple[str, ...]
    printed: bytes  # the include trace so far
    read: set[str]
    dependencies: tuple[wire.Dependency, ...]
    beside: tuple[str, ...]  # the headers that it found in its source's folder
    names_told: set[str]  # by its headers


def resume(parsed: ParsedPrefix, pages: WrittenPages) -> Callable[[Attempt], NoReturn]:
    """Waits for a job, and opens the gate on it. Returns what to call when the compile has ended."""
    channel.send(wire.Forked(os.getpid()))
    while isinstance(job := channel.receive(), wire.Prefault):
        pages.copy(interrupted=lambda: channel.has_request(0))
    if not isinstance(job, Compile):
        os._exit(0)
    channel.send_started()
    fork = _Fork(parsed, pages, job)
    if declined := fork.begin():
        _end(declined)
    return lambda done: _end(fork.reply(done))


class _Fork:
    def __init__(self, parsed: ParsedPrefix, pages: WrittenPages, job: Compile) -> None:
        self._parsed, self._pages, self._job = parsed, pages, job
        self._start, self._start_at, self._system_at_start = time.perf_counter(), time.time(), _system_seconds()
        self._split = traps.split(job, parsed.cut, parsed.swept)
        self._is_renamed = job.name != parsed.stub.name

    def begin(self) -> Declined | None:
        job, parsed, split = self._job, self._parsed, self._split
        try:
            environment.enter(job.directory)
        except OSError:
            return Declined(CHANGED, transient=True)
        self._began = dependencies.start_clock(job)
        if not files.unchanged(parsed.dependencies, job.directory):
            return Declined(CHANGED, transient=True)
        if not self._has_the_same_prefix():
            return Declined("it differs from the checkpoint's jobs before the last include")
        if self._is_renamed and (declined := renaming.obstacle(parsed.names_told, parsed.stub.name, job.name)):
            return declined
        if (text := remainder.anchored(job, split.remainder)) is None:
            return Declined(BESIDE)
        self._pages.copy()
        os.write(2, parsed.printed)
        try:
            gate.open_on(split.opening + text)
            for descriptor, header in split.headers.items():
                gate.open_on(header, descriptor)
        except OSError as error:
            return Declined(f"its remainder could not be written: {error}")
        return None

    def reply(self, done: Attempt) -> wire.Result | Declined:
        job, split = self._job, self._split
        ours = {f"{_OUR_FILES}{descriptor}" for descriptor in split.headers}
        done = done._replace(read=tuple(each for each in done.read if each[1] not in ours))
        if declined := self._reason_to_recompile(done):
            return declined
        result = renaming.renamed(done.result, self._parsed.stub.name, job.name) if self._is_renamed else done.result
        if isinstance(result, Declined):
            return result
        if not result.status:
            self._pages.note()
        listed = dependencies.of_attempt(job, parse(job.flags), done, self._began) if job.track else None
        names, line = result.lowered_names, job.source.count(b"\n", 0, split.cuts[-1].end)
        return result._replace(
            lowered_names={each: names[split.slots.get(each, each)] for each in job.name_expressions if names},
            seconds=time.perf_counter() - self._start,
            dependencies=listed,
            method="checkpoint",
            explanation=f"forked after line {line}" if line else "forked after the pre-included headers",
            parse_seconds=done.parsed_at - self._start_at,
            read=tuple(path for path in result.read or () if path not in ours),
            system_seconds=_system_seconds() - self._system_at_start,
        )

    def _has_the_same_prefix(self) -> bool:
        job, parsed, stub = self._job, self._parsed, self._split.stub
        if wire.NAME in parsed.swept and self._split.cuts[-1].portable:
            stub = stub._replace(name=parsed.stub.name)
        swept_headers = (name for name, text in job.headers.items() if text != stub.headers[name])
        return (
            stub == parsed.stub
            and remainder.beside(job, stub.source) == parsed.beside
            and all(remainder.can_be_swept(name, job.headers[name]) for name in swept_headers)
        )

    def _reason_to_recompile(self, done: Attempt) -> Declined | None:
        job, parsed, log = self._job, self._parsed, done.result.log
        if used := traps.sprung(log, parsed.swept):  # the warning would say where the macro was defined
            macro, file = next(iter(used.items()))
            return Declined(f"{job.name if file == traps.PREFIX_NAME else file} redefines the macro {macro}", (*used,))
        if traps.PREFIX_NAME in log or to_c(traps.PREFIX_NAME) in done.result.outputs.get("ptx", b""):
            return Declined("its messages point at a line before its last include", (wire.NAME,))
        if traps.OURS in log or _OUR_FILES in log or remainder.log_differs(log):
            return Declined("a checkpoint would have changed its messages")
        read = {path for _, path in done.read}
        if job.name in read:
            return Declined("it includes itself")
        later = {path: remainder.header_text(job, path) for path in read - parsed.read}
        if obstacle := remainder.header_obstacle(later):
            return Declined(obstacle)
        if self._is_renamed:
            return renaming.obstacle(renaming.names_told(later, scanner.text_of(job)), parsed.stub.name, job.name)
        return None


def _system_seconds() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_stime


def _end(reply: wire.Result | Declined) -> NoReturn:
    channel.send_result(reply)
    os._exit(0)
