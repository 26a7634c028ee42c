"""A log's errors and warnings as records, so that a program need not parse text."""

from dataclasses import dataclass
from functools import lru_cache

from nvrtcpool_worker.common import messages, printed
from nvrtcpool_worker.common.supplement import PtxLine, Supplement
from nvrtcpool_worker.common.wire import to_c

from .._base.records import public

_LONGEST_QUOTE = 1 << 16  # in bytes. Beyond it, NVRTC's caret starts again from the left


@public
@dataclass(frozen=True, kw_only=True)
class Diagnostic:
    """One error, warning or remark. Its position counts from 1, and each part of it is None if it is not known."""

    severity: messages.Severity
    stage: messages.Stage
    message: str
    file: str | None = None
    line: int | None = None
    column: int | None = None  # in characters, of which a tab is one
    code: int | None = None  # the front end's number for a warning or a remark
    notes: tuple[str, ...] = ()  # the instantiations, candidates or PTX that go with the message


@lru_cache(maxsize=16)
def diagnostics_of(log: str, supplement: bytes) -> tuple[Diagnostic, ...]:
    """Reads a result's log, with the help of its supplement, which may be empty."""
    known = Supplement.decode(supplement)
    ptx_lines = {line.number: line for line in known.ptx_lines}
    raw_quotes = {printed.readable(line[2:]): line[2:] for line in known.raw_lines}
    return tuple(
        _diagnostic(message, ptx_lines.get(message.ptx_line or 0), raw_quotes.get(message.quote))
        for message in messages.read(log)
    )


def _diagnostic(message: messages.Message, ptx: PtxLine | None, raw_quote: bytes | None) -> Diagnostic:
    """Makes a message's record. `ptx` is the line that it names, and `raw_quote` its quote if that is not UTF-8."""
    file, line, column, notes = message.file, message.line, None, message.notes
    if message.ptx_line:
        notes = (f"line {message.ptx_line} of the PTX{f': {ptx.text}' if ptx else ''}", *notes)
    if ptx and ptx.unfinished:
        notes += (f"the asm before it lacks a semicolon: {ptx.unfinished}",)
    if ptx and ptx.place:
        file, line = ptx.place
    elif file == printed.NAME_MAP:  # NVRTC's own file, which has a line for each name expression
        expression = message.quote.removeprefix("#pragma nv_mangled_name ")
        file, line, notes = None, None, (f"in the name expression {expression}".rstrip(), *notes)
    elif message.caret is not None and len(quote := raw_quote or to_c(message.quote)) < _LONGEST_QUOTE:
        before = quote[: message.caret].ljust(message.caret)
        column = len(printed.readable(before)) + 1
    return Diagnostic(
        severity=message.severity,
        stage=message.stage,
        message=message.text,
        file=file,
        line=line,
        column=column,
        code=message.code,
        notes=notes,
    )
