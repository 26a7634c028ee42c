"""Reads the messages in a log of NVRTC or nvJitLink, for the pool and the worker alike. No I/O.

A message begins with a *head*, one line that has its severity. The front end adds more lines to its head:

    k.cu(4): error: no instance of overloaded function "f" matches the argument list     the head
                argument types are: (double)                                             a note
      *p = f(1.0);                                                                       the quoted line
           ^                                                                             the caret
    k.cu(1): note #3326-D: function "f(int *)" does not match                            a note, with its own quote

Under `--brief-diagnostics` there are no quotes, carets or blank lines. A line that fits nowhere becomes a remark.
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Literal, NamedTuple

Severity = Literal["error", "warning", "remark"]
Stage = Literal["frontend", "assembler", "linker"]

_LABEL = r"(?P<label>(?i:(?:catastrophic |internal )?error|fatal|warning|remark|note|info))"
_REST = rf"{_LABEL}(?: #(?P<code>\d{{1,9}})(?:-D)?)?: (?P<text>.*)"
_PADDED_REST = rf"{_LABEL} +: (?P<text>.*)"
# The first form that fits a line counts. A file's name can be almost anything, so the forms with one come late,
# and only those that such a name could be mistaken for come after them.
_HEADS: tuple[tuple[Stage, str], ...] = (
    ("assembler", rf"ptxas (?:application ptx input, line (?P<ptx_line>\d{{1,9}}); |<.*?>, line \d+; )?{_PADDED_REST}"),
    ("linker", rf"(?:@\w@)?(?:nvlink )?{_PADDED_REST}"),
    ("linker", rf"\S+: link error: {_REST}"),
    ("frontend", rf"(?:nvrtc: |Command-line |(?P<at_end>At end of source): |Line (?P<line>\d{{1,9}}): ){_REST}"),
    ("frontend", r"(?P<label>remark): (?P<file>.+?):(?P<line>\d{1,9}):\d+: (?P<text>.*)"),
    ("frontend", rf"(?:warning: |error: )?(?P<file>.*?)\((?P<line>\d{{1,9}})\): {_REST}"),
    ("linker", r"(?P<text>(?P<label>ERROR|INFO|unrecognized option|nvJitLink\w* time)[ :].*)"),
    ("frontend", rf"(?:LLVM )?{_REST}"),
)
# Lines that only sum up, or that lead in to a list.
_FILLER = (
    r'(?:(?: and )?\d+ (?:catastrophic )?errors?){1,2} detected in (?:the compilation of ".*"|this compilation)\.'
    r"|Compilation (?:terminated|aborted)\.|Remark: The warnings can be suppressed with .*| +detected during:"
)
_ABORTED = "Ptx assembly aborted due to errors"
_CARET = r"  [ \t]*\^"
_NOTE_INDENT = " " * 10

_MISSING = r'(?:cannot|could not) open source file "(.+?)"(?: \(no directories in search list\))?'
# The errors that end a compile at once, and that are known to follow from the job alone.
_ORDINARY_ENDINGS = rf"(?s){_MISSING}|#error directive.*|Unresolved extern function .*|Register allocation failed .*"


class Message(NamedTuple):
    """One error, warning or remark, as the log has it."""

    stage: Stage
    label: str  # the log's own word for the severity, such as "catastrophic error" or "fatal"
    text: str
    file: str | None = None
    line: int | None = None
    code: int | None = None
    ptx_line: int | None = None  # for the assembler, which knows nothing of the source
    is_at_end: bool = False  # its position is the end of the source, for which the log names no file or line
    notes: tuple[str, ...] = ()
    quote: str = ""  # the line of source that the log shows
    caret: int | None = None  # how many bytes of that line come before the position

    @property
    def severity(self) -> Severity:
        if self.label.lower().endswith(("error", "fatal", "option")):
            return "error"
        return "warning" if self.label.lower() == "warning" else "remark"


@lru_cache(maxsize=16)  # several parts of a pool ask about each failure
def read(log: str) -> tuple[Message, ...]:
    """Lists a log's messages in order. It takes any text, and its time grows only as the text's length."""
    found = [_message(head, rest) for head, rest in _blocks(log.split("\n"))]
    if not any(message.severity == "error" and not _only_sums_up(message) for message in found):
        return tuple(found)
    return tuple(each._replace(label="") if _only_sums_up(each) else each for each in found if each.text != _ABORTED)


def errors(log: str) -> list[Message]:
    return [message for message in read(log) if message.severity == "error"]


def missing_header(log: str) -> str | None:
    """The name of the included header that was not found, if that ended the compile."""
    return next(filter(None, map(_header_missed_by, reversed(read(log)))), None)


def has_known_ending(log: str) -> bool:
    """Whether it is known why a compile stopped before the end of its source. If not, it may have missed a header."""
    if not (last := next(reversed(read(log)), None)):
        return False
    return bool(_header_missed_by(last)) or last.text.startswith(("Error limit reached.", "#error directive"))


def is_ordinary_failure(log: str) -> bool:
    """Whether a compile failed for faults in the job's own code, and so would fail again. In doubt, it did not."""
    found = errors(log)
    return bool(found) and all(map(_is_ordinary, found))


def _header_missed_by(message: Message) -> str | None:
    match = re.fullmatch(_MISSING, message.text) if message.label == "catastrophic error" and message.line else None
    return match[1] if match else None


def _only_sums_up(message: Message) -> bool:
    """Whether this is the line with which the assembler or the linker follows its errors, to say that it has failed."""
    return message.text == _ABORTED or (message.stage, message.label) == ("linker", "ERROR")


def _is_ordinary(error: Message) -> bool:
    if error.stage == "frontend" and not (error.line or error.is_at_end):
        return False  # it is about a flag, or about the compiler itself
    if error.stage == "linker" or "internal" in f"{error.label} {error.text[:10]}".lower():
        return False
    return error.label.lower() == "error" or bool(error.ptx_line or re.fullmatch(_ORDINARY_ENDINGS, error.text))


def _blocks(lines: list[str]) -> Iterator[tuple[Message, list[str]]]:
    """Divides a log into messages. Yields each head, with the lines that follow it and belong to it."""
    has_quotes = any(re.fullmatch(_CARET, line) for line in lines)
    head, rest, awaits_quote, previous, is_assertion = None, list[str](), False, "", False
    for line in lines:
        found = None if line.startswith("  ") else _head(line)
        # A `static_assert` can put anything in its message, even a blank line and what looks like another head.
        if awaits_quote and has_quotes and (previous or is_assertion) and not (found and found.label == "note"):
            found = None
        if re.fullmatch(_FILLER, line):
            awaits_quote = awaits_quote and line.startswith("  ")
        elif head and (
            found.label == "note" if found else awaits_quote or line.startswith((" ", "ptxas  ")) or not line
        ):
            rest.append(line)
            awaits_quote = awaits_quote and not (found or re.fullmatch(_CARET, line))
        elif line.strip():
            if head:
                yield head, rest
            head, rest = found or Message(head.stage if head else "frontend", "", line), []
            awaits_quote = head.stage == "frontend" and bool(head.line) and head.label.islower()
            is_assertion = head.text.startswith("static assertion failed with")
        previous = line
    if head:
        yield head, rest


def _head(line: str) -> Message | None:
    """Reads a line as the head of a message. None if it is no head."""
    for stage, form in _HEADS:
        if match := re.fullmatch(form, line):
            parts = match.groupdict()
            number, code, ptx_line = (int(parts.get(name) or 0) or None for name in ("line", "code", "ptx_line"))
            file, is_at_end = parts.get("file") or None, bool(parts.get("at_end"))
            return Message(stage, parts["label"], parts["text"], file, number, code, ptx_line, is_at_end)
    return None


def _message(head: Message, rest: list[str]) -> Message:
    """Completes a head with the lines that belong to it: more of its text, its quoted line, and its notes."""
    text, notes, quote, caret = [head.text], list[str](), "", None
    is_caret = [re.fullmatch(_CARET, line) is not None for line in (*rest, "", "")]
    is_in_note, was_quote = False, False
    for index, line in enumerate(rest):
        is_quote = not was_quote and line.startswith("  ") and is_caret[index + 1]
        if is_quote and caret is None and not is_in_note:
            quote, caret = line[2:], len(rest[index + 1]) - 3
        elif is_quote or was_quote:
            pass
        elif not line.startswith(" ") and (note := _head(line)) and note.label == "note":
            notes.append(f"{note.file}({note.line}): {note.text}" if note.file else note.text)
            is_in_note = True
        elif head.stage == "frontend" and not (notes or caret is not None or line.startswith(_NOTE_INDENT)):
            text.append(line)
        elif line.strip():
            notes.append(line.removeprefix("ptxas ").lstrip(" .").rstrip() or line.strip())
        was_quote = is_quote
    return head._replace(text="\n".join(text).rstrip("\n"), notes=tuple(notes), quote=quote, caret=caret)
