"""Splits a source after its leading includes, and moves macros behind them. Only text; no I/O.

NVRTC reuses a precompiled header only if the flags and the directives before it are the same, so a sweep can share one
only if its macros are defined after it.
"""

import re
from collections.abc import Container, Sequence
from typing import NamedTuple

from .files import digest_of
from .flags import Flag, spell
from .nvrtc import to_c
from .wire import Compile, pack

# One line of a prologue, or one block comment. Whatever is less plain than this ends the prologue. The look-aheads
# keep a long run of spaces from being tried in every way that it can be divided.
_LINE = rb"""(?x)
    [ \t]* (?![ \t])
    (?: (?P<include> \#[ \t]*include[ \t]* (?: <[^>\n]+> | "[^"\n]+" ) )
      | (?P<define> \#[ \t]*define[ \t]+ (?P<macro>[A-Za-z_]\w*) (?: [ \t(] (?:[^\n\\/]|/(?![/*]))* )? (?=[\n/]) )
      | \#[ \t]*line[ \t]+ (?P<number>[1-9]\d{0,8}) (?: [ \t]+ "(?P<file>[^"\\\n]+)" )?
      | /\* [^*\\]* \*+ (?: [^/*\\] [^*\\]* \*+ )* /
    )?
    [ \t]* (?: //[^\n\\]* )? \n
"""
_PLAIN_DEFINITION = r"""(?a)[A-Za-z_]\w*(?:=(?:[^\n\r\\/"']|/(?![/*])|"[^\n\r\\"]*")*)?"""
_LONGEST = 1 << 16


class Prologue(NamedTuple):
    directives: tuple[tuple[str | None, bytes], ...]  # each with the macro that it defines
    body: bytes
    body_line: int
    body_file: bytes | None  # if a #line has named one


def split(source: bytes) -> Prologue | None:
    """None unless the source opens with includes, among nothing but comments and simple macros."""
    if source.find(b"include", 0, _LONGEST) < 0:
        return None
    pattern = re.compile(_LINE)
    directives: list[tuple[str | None, bytes]] = []
    position, line, file, last = 0, 1, None, None
    while match := pattern.match(source, position, _LONGEST):
        position = match.end()
        line = int(match["number"]) if match["number"] else line + match[0].count(b"\n")
        file = match["file"] or file
        if match["define"]:
            directives.append((match["macro"].decode(), match["define"]))
        elif match["include"]:
            directives.append((None, match["include"]))
            last = len(directives), position, line, file
    return last and Prologue(tuple(directives[: last[0]]), source[last[1] :], *last[2:])


def allows(flags: Sequence[Flag]) -> bool:
    """Not beside the user's own precompiled headers, nor where a second compile would write a file again."""
    return not any("pch" in flag.name or flag.name.startswith(("X", "time", "fdevice-time")) for flag in flags)


def family(request: Compile, flags: Sequence[Flag], prologue: Prologue) -> bytes:
    """Equal for jobs that can share a precompiled header if it sees none of their macros."""
    includes = [text for macro, text in prologue.directives if macro is None]
    front_end = [flag.words for flag in flags if not (flag.macro or flag.name.startswith(("ptxas:", "maxrregcount")))]
    return digest_of(pack((includes, front_end, request.name, request.headers, request.directory)))


def definitions(flags: Sequence[Flag], prologue: Prologue) -> list[tuple[str, bytes]]:
    """Each macro from the flags and the prologue, with the text that defines or undefines it."""
    from_flags = [(flag.macro, to_c(flag.value)) for flag in flags if flag.macro]
    return from_flags + [(macro, text) for macro, text in prologue.directives if macro]


def immovable(flags: Sequence[Flag], prologue: Prologue) -> set[str]:
    """The macros that must stay where they are, whatever the headers hold."""
    names = [macro for macro, _ in definitions(flags, prologue)]
    odd = {
        f.macro for f in flags if f.macro and (f.name != "define-macro" or not re.fullmatch(_PLAIN_DEFINITION, f.value))
    }
    # Reserved names may be the compiler's own, which no header shows.
    return odd | {name for name in names if name.startswith("_") or names.count(name) > 1}


def rewrite(request: Compile, flags: Sequence[Flag], prologue: Prologue, kept: Container[str]) -> tuple[Compile, bytes]:
    """The job with all macros but `kept` behind its includes, and what a precompiled header for it depends on."""
    stay = [flag for flag in flags if not flag.macro or flag.macro in kept]
    before = [text for macro, text in prologue.directives if macro is None or macro in kept]
    after = [_as_directive(flag) for flag in flags if flag not in stay]
    after += [text for macro, text in prologue.directives if macro and macro not in kept]
    line = b"#line %d" % prologue.body_line + (b' "%s"' % prologue.body_file if prologue.body_file else b"")
    source = b"\n".join([*before, b"#pragma nv_hdrstop", *after, line, prologue.body])
    return request._replace(source=source, flags=spell(stay)), pack((before, [f.words for f in stay if f.macro]))


def _as_directive(flag: Flag) -> bytes:
    name, equals, value = flag.value.partition("=")
    return to_c(f"#define {name} {value if equals else 1}")
