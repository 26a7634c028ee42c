"""A compile that stops after its includes, and is forked for each job.

One call of NVRTC returns in several processes:

- in the worker itself, if it declines to be a checkpoint;
- in a probe, which only finds out whether the prefix sprang a trap;
- in each fork, with its job's result.
"""

import gc
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import islice
from typing import NoReturn

from ..common import environment, files, prefix, printed, remainder, scanner, wire
from ..common.flags import parse, search_path
from ..common.wire import Compile, Declined
from . import channel, dependencies, fork, gate, process, renaming, traps
from .attempt import Attempt, attempt
from .nvrtc import Nvrtc
from .pages import WrittenPages

_MAX_TEXTS = 32  # that a cautious checkpoint reads for each cut before it parses
_CURE = "let the source include the costly headers before that"


def park(nvrtc: Nvrtc, request: wire.Park) -> Declined:
    """Returns only if this worker does not become a checkpoint."""
    return _Checkpoint(nvrtc, request).run()


class _Checkpoint:
    def __init__(self, nvrtc: Nvrtc, request: wire.Park) -> None:
        self._nvrtc, self._cut, self._swept = nvrtc, request.cut, request.swept
        self._is_cautious = request.cautious
        self._first = Compile(*request.job)
        self._split = traps.split(self._first, self._cut, self._swept)
        self._macros = traps.macros_in(self._swept)
        self._flags = parse(self._first.flags)
        self._finish: Callable[[Attempt], Declined] = self._explain_miss

    def run(self) -> Declined:
        stub = self._split.stub
        with ExitStack() as stack:
            try:
                environment.enter(stub.directory)
                if declined := self._evident_obstacle():
                    return declined
                stack.enter_context(gate.closed(self._reached))
            except OSError as error:
                return Declined(f"checkpoints do not work here: {error}")
            self._began = dependencies.start_clock(self._first._replace(track=True))
            self._beside = remainder.beside(self._first, stub.source)
            self._cpu_at_start = time.process_time()
            done = attempt(self._nvrtc, stub, traced=True)
            return self._finish(done)

    def _evident_obstacle(self) -> Declined | None:
        job = self._first
        if remainder.anchored(job, self._split.remainder) is None:
            return Declined(fork.BESIDE)
        for index, cut in enumerate(self._split.cuts if self._macros else ()):
            texts = list(islice(self._texts_before(cut), _MAX_TEXTS if self._is_cautious else 2))
            for name, text in texts[:2]:
                if used := traps.evident_uses(text, self._macros):
                    return Declined(f"{name} uses the macro {used[0]}: {_CURE}", tuple(used), index)
            for name, text in texts if self._is_cautious else ():
                if used := traps.evident_uses(text, self._macros, in_conditionals=True):
                    return Declined(f"{name} may use the macro {used[0]}: {_CURE}", tuple(used), index, is_doubt=True)
        return None

    def _texts_before(self, cut: prefix.Cut) -> Iterator[tuple[str, bytes]]:
        """The prefix, the user's header that it includes last, and then the headers that this may include in turn."""
        job, search = self._first, search_path(self._flags)
        yield job.name, self._own_text(cut)
        waiting, seen = [(job.name, os.fsdecode(cut.operand[:-1]))] if cut.operand else [], set()
        for includer, operand in waiting:
            paths = scanner.candidates(operand, [os.path.dirname(includer)], search)
            path = operand[1:] if operand[1:] in job.headers else next(filter(os.path.isfile, paths), None)
            if path and path not in seen:
                seen.add(path)
                yield path, (text := remainder.header_text(job, path))
                waiting += ((path, each) for each in scanner.plain_operands(text))

    def _own_text(self, cut: prefix.Cut) -> bytes:
        return next(prefix.pieces(self._first.source, [cut], (each.replaced(b"") for each in self._split.aliases)))

    # At the gate.

    def _reached(self) -> None:
        seconds = time.process_time() - self._cpu_at_start
        self._printed = printed.take(2)
        self._trace, _, untraced = printed.split_trace(self._printed, self._first.directory, self._first.headers)
        if untraced or printed.is_cut_off(self._printed):
            self._give_up(Declined("the list of its headers is incomplete"))
        elif not gate.can_fork():
            self._give_up(Declined("NVRTC had other threads or open files after the includes"))
        elif not self._macros:
            self._serve(seconds, self._list_headers())
        else:
            parent, (reader, writer) = os.getpid(), os.pipe()
            if (probe := os.fork()) == 0:
                process.die_with(parent)
                self._finish = lambda done: _report(writer, done)
                gate.open_on(traps.probe(self._macros))
                return
            os.close(writer)
            parsed = self._list_headers()
            with open(reader, encoding="utf-8", errors="surrogateescape") as pipe:
                log = pipe.read()
            os.waitpid(probe, 0)
            is_clean = traps.is_clean(log) and not traps.sprung(log, self._swept)
            self._serve(seconds, parsed if is_clean else self._explain(log))

    def _list_headers(self) -> fork.ParsedPrefix | Declined:
        stub = self._split.stub
        texts = {path: remainder.header_text(stub, path) for path in printed.files_in(self._trace)}
        if obstacle := remainder.header_obstacle(texts):
            return Declined(obstacle)
        if aliases := {wire.to_c(each.name) for each in self._split.aliases}:
            for path, text in (texts | {stub.name: self._own_text(self._split.cuts[-1])}).items():
                if tested := [name.decode() for name in aliases & traps.tested_names(text)]:
                    return Declined(f"{path} asks whether the type {tested[0]} is a macro", tuple(tested))
        if (listed := dependencies.record(stub, self._flags, self._trace, self._began)) is None:
            for path in (each for each in texts if not files.in_toolkit(each, stub.toolkit_dirs)):
                if scanner.hidden_inputs(texts[path]).unknowable:
                    return Declined(f"{path} depends on the clock, on #embed or on a computed __has_include")
            if scanner.rewrites_a_probe([scanner.hidden_inputs_of(stub), *map(scanner.hidden_inputs, texts.values())]):
                return Declined("it depends on the clock, on #embed or on a computed __has_include")
            return Declined(fork.CHANGED, transient=True)
        told = renaming.names_told(texts) if wire.NAME in self._swept else set()
        return fork.ParsedPrefix(stub, self._cut, self._swept, self._printed, set(texts), listed, self._beside, told)

    def _give_up(self, declined: Declined) -> None:
        self._finish = lambda _: declined
        gate.open_on(traps.probe(()))

    def _serve(self, seconds: float, parsed: fork.ParsedPrefix | Declined) -> None:
        if isinstance(parsed, Declined):
            self._give_up(parsed)
            return
        os.chdir("/")  # do not keep the user's folder busy
        process.trim()
        gc.disable()  # a fork is short-lived, and a collection would copy every page of Python's objects
        pages = WrittenPages()
        channel.send(wire.Parked(seconds, process.private_memory()))
        gate.fork_on_request()
        self._finish = fork.resume(parsed, pages)

    # In the worker itself.

    def _explain_miss(self, done: Attempt) -> Declined:
        if done.result.status == wire.OUT_OF_MEMORY:  # there is no telling what NVRTC left half done
            os._exit(1)
        self._trace = done.read
        return self._explain(done.result.log)

    def _explain(self, log: str) -> Declined:
        if not (used := traps.sprung(log, self._swept)):
            if log.startswith(traps.PREFIX_NAME):
                return Declined("its code before the includes uses a macro, or fails", (wire.NAME,), self._cut)
            return Declined("its includes do not compile by themselves, or are not reached")
        part, file = next(iter(used.items()))
        if file == wire.GATE:
            return Declined(f"a header undefines or redefines the macro {part}", tuple(used))
        if part not in self._macros:
            return Declined(f"another header includes {file}", tuple(used), self._first_cut_after(file))
        user = self._first.name if file == traps.PREFIX_NAME else file
        return Declined(f"{user} uses the macro {part}: {_CURE}", tuple(used), self._first_cut_after(file))

    def _first_cut_after(self, file: str) -> int:
        """The first cut at which `file` had been included. It is only a hint for the next try."""
        outermost = ""
        for depth, path in self._trace:
            outermost = outermost if depth else path
            if path == file:
                operands = (os.fsdecode(cut.operand[1:-1]) for cut in self._split.cuts)
                return next((index for index, name in enumerate(operands) if name and outermost.endswith(name)), 0)
        return 0


def _report(writer: int, done: Attempt) -> NoReturn:
    with open(writer, "w", encoding="utf-8", errors="surrogateescape") as pipe:
        pipe.write(done.result.log)
    os._exit(0)
