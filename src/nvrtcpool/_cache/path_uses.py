"""What the user's code could learn of the paths at which its files lie.

A program can compute with a path, and leave no trace of it in the outputs. Code that only *prints* `__FILE__` cannot:
it hands the whole string to the runtime, so the path is in the outputs if it matters.
"""

import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from nvrtcpool_worker.common import files
from nvrtcpool_worker.common.scanner import (
    blanked,
    computed_includes,
    mentions,
    quoted_paths,
    readable_length,
    spliced,
)

TextOf = Callable[[bytes], bytes]  # a header's contents, by their digest

# `__FILE__` gives the path of the file where it is expanded. The other names can give any file's path.
_OWN_PATH, _ANY_PATH = b"__FILE__", (b"__BASE_FILE__", b"__builtin_FILE", b"source_location")

_DEFINITION = rb"#[ \t]*define[ \t]+(\w+)(.*)"
_PRINTERS = frozenset((b"printf", b"fprintf", b"cout", b"cerr", b"std"))
# The next two patterns see text whose comments and literals have been blanked. First, statements that print the path.
_PRINTED = rb"""(?x) (?: [;{})] | \belse ) \s*
    (?: (?: printf\s*\( | fprintf\s*\(\s*stderr\s*, ) \s*"[ "]* , (?:[\w\s\#"]*,)*?    # printf("%d %s", 1, __FILE__);
      | std::c(?:out|err)\s*<< (?:[\s"]*<<)*                                         # std::cout << "in " << __FILE__;
    ) \s* (__FILE__) \s* (?= (?:[,)]|<<|(?=;)) [^;{}]* ; )"""
# Mentions of a printer, in place of NAMES, that declare none which could measure its arguments.
_HARMLESS = rb"""(?x) \bstd::c(?:out|err)\b
  | \b(?:NAMES)\s*\(\s* (?: " | \w+\s*\) )                    # printf("a", b), and printf(a)
  | [;{})]\s*(?:NAMES)\s*\(\s*\w+\s*,[^;{}]*(?=;)             # printf(a, b); as a statement
  | \b(?:NAMES)\(const\ char\ ?\*\ ?\w*,\ ?\.\.\.\)           # void fake(const char *format, ...)
  | \#[ \t]*define[ \t]+f?printf[ \t]+(?:NAMES)[ \t]*\n       # a macro that makes printf that function"""


class Headers(NamedTuple):
    """How the user's header files, all together, use the paths at which they lie."""

    names: frozenset[bytes]  # the words, and the macros made of them, that give a path
    roots: frozenset[str]  # the roots below which code uses such a name
    paths: bytes  # all that they quote
    printers: frozenset[bytes]  # the names that are trusted to print a path; none if the headers redefine one
    include_words: frozenset[bytes]  # their computed includes are relative while these words keep their meanings

    def can_expose_paths(self, text: bytes, macros: Iterable[bytes]) -> bool:
        """Whether a job's own text, with these macros from its flags, could let its code compute with a file's path."""
        defined = {*macros, *(name for name, _ in re.findall(_DEFINITION, text))}
        if computed_includes(text) or defined & (self.include_words | self.printers):
            return True
        if self.printers and not _only_calls(self.printers, text):
            return True
        return _mentions(_without_printed_paths(text) if self.printers else text, self.names)


@lru_cache(maxsize=32)
def read_headers(headers: tuple[tuple[str, str, bytes], ...], text_of: TextOf | None) -> Headers | None:
    """Scans the user's headers for uses of their paths. Each is given as a root, a path below it and a digest.

    Returns None if their code could learn any path, or if a header cannot be read or has changed.
    """
    texts = []
    for root, path, digest in headers:
        try:
            text = text_of(digest) if text_of else Path(f"{root}/{path}").read_bytes()
        except OSError:
            return None
        if files.digest_of(text) != digest:
            return None
        texts.append(spliced(text))
    if printers := _printers(texts):
        texts = list(map(_without_printed_paths, texts))
    everything = b"\n".join(texts)
    macros = re.findall(_DEFINITION, everything)
    if (include_words := _include_words(set().union(*map(computed_includes, texts)), macros)) is None:
        return None
    own_path, any_path = _with_macros({_OWN_PATH}, macros), _with_macros(set(_ANY_PATH), macros)
    roots = set()
    for (root, _, _), text in zip(headers, texts, strict=True):
        if _mentions(text, own_path | any_path):
            code = re.sub(rb"(?m)^[ \t]*#.*", b"", text)
            if _mentions(code, any_path):
                return None
            roots |= {root} if _mentions(code, own_path) else set()
    paths = b"\n".join(set(quoted_paths(everything)))
    return Headers(frozenset(own_path | any_path), frozenset(roots), paths, printers, include_words)


def _include_words(used: set[bytes], macros: list[tuple[bytes, bytes]]) -> frozenset[bytes] | None:
    """Lists the words on whose meaning the computed includes rest. `used` are the macros that those includes name.

    Returns None unless each of them gives a relative path, as `#define STD(name) <cuda/std/name>` does.
    """
    defined, first_words = {name for name, _ in macros}, set()
    for body in (body for name, body in macros if name in used):
        match = re.fullmatch(rb'(\([\w\s,]*\))?\s*[<"]([a-z]\w*)[\w./]*[>"]\s*', body)
        if not match or match[2] in defined or mentions(match[1] or b"", match[2].decode()):
            return None
        first_words.add(match[2])
    return frozenset(used | first_words) if used <= defined else None


def _printers(texts: list[bytes]) -> frozenset[bytes]:
    """The names, such as `printf`, that can be trusted only to print a path.

    There are none if a text may redefine one of them, or if no text mentions `__FILE__`.
    """
    if not any(_OWN_PATH in text for text in texts):
        return frozenset()
    aliases = (name for text in texts for name in re.findall(rb"define[ \t]+f?printf[ \t]+(\w+)", text))
    printers = _PRINTERS.union(aliases)
    return printers if all(_only_calls(printers, text) for text in texts) else frozenset()


def _only_calls(printers: frozenset[bytes], text: bytes) -> bool:
    """Whether the text only calls the printers, and defines none.

    Its own printer could measure the path it is given.
    """
    if b"va_arg" in text or re.search(rb"define[ \t]+std\b", text):
        return False
    if not _mentions(text.replace(b"std::c", b""), names := printers - {b"std"}):
        return True
    code = re.sub(_HARMLESS.replace(b"NAMES", b"|".join(sorted(names))), b" ", blanked(text))
    return readable_length(text) == len(text) and not _mentions(code, names)


def _without_printed_paths(text: bytes) -> bytes:
    """Removes each `__FILE__` that is only printed, so that the mentions that are left may compute with the path."""
    if _OWN_PATH not in text or readable_length(text) < len(text):
        return text
    for match in reversed(list(re.finditer(_PRINTED, blanked(text)))):
        text = text[: match.start(1)] + text[match.end(1) :]
    return text


def _with_macros(names: set[bytes], macros: list[tuple[bytes, bytes]]) -> set[bytes]:
    """Adds to `names` every macro that expands to one of them, directly or through other macros."""
    new = names
    while new := {name for name, body in macros if name not in names and _mentions(body, new)}:
        names = names | new
    return names


def _mentions(text: bytes, names: Iterable[bytes]) -> bool:
    return any(name in text and mentions(text, name.decode()) for name in names)
