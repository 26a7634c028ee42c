"""Reads NVRTC's flags in all their spellings, without ever changing one.

NVRTC takes each word whole (it neither unquotes nor splits), strips the spaces around it, and lets a value be the next
word.
"""

from collections.abc import Iterable
from typing import NamedTuple

_LONG_NAMES = {
    "-arch": "gpu-architecture",
    "-D": "define-macro",
    "-U": "undefine-macro",
    "-I": "include-path",
    "-include": "pre-include",
    "-G": "device-debug",
    "-lineinfo": "generate-line-info",
    "-Ofc": "Ofast-compile",
    "-Xptxas": "ptxas-options",
    "-rdc": "relocatable-device-code",
    "-dc": "device-c",
    "-dw": "device-w",
    "-ewp": "extensible-whole-program",
    "-dlto": "dlink-time-opt",
    "-w": "disable-warnings",
    "-Werror": "warning-as-error",
    "-default-device": "device-as-default-execution-space",
    "-opt-info": "optimization-info",
    "-jtd": "jump-table-density",
    "-err-no": "display-error-number",
    "-no-err-no": "no-display-error-number",
    "-brief-diag": "brief-diagnostics",
}
_PTXAS_LONG_NAMES = {
    "-O": "opt-level",
    "-g": "device-debug",
    "-lineinfo": "generate-line-info",
    "-Ofc": "Ofast-compile",
    "-v": "verbose",
    "-w": "disable-warnings",
    "-c": "compile-only",
    "-e": "entry",
    "-arch": "gpu-name",
    "-o": "output-file",
    "-optf": "options-file",
    "-Werror": "warning-as-error",
    "-astoolspatch": "compile-as-tools-patch",
    "-dlcm": "def-load-cache",
    "-dscm": "def-store-cache",
    "-flcm": "force-load-cache",
    "-fscm": "force-store-cache",
    "-func-maxrregcount": "device-function-maxrregcount",
    "-disable-optimizer-consts": "disable-optimizer-constants",
    "-no-bb-merge": "dont-merge-basicblocks",
    "-pic": "position-independent-code",
    "-ret-end": "return-at-end",
    "-warn-double-usage": "warn-on-double-precision-use",
    "-warn-lmem-usage": "warn-on-local-memory-usage",
    "-warn-spills": "warn-on-spills",
}


class Flag(NamedTuple):
    name: str  # the long name, without dashes; "ptxas:NAME" for one that is handed to ptxas
    value: str
    words: tuple[str, ...]  # as written

    @property
    def macro(self) -> str | None:
        """The name of the macro that this flag defines or undefines."""
        if self.name not in ("define-macro", "undefine-macro"):
            return None
        return self.value.partition("=")[0].partition("(")[0].strip()


def parse(words: Iterable[str]) -> list[Flag]:
    flags: list[Flag] = []
    for word in words:
        if flags and _awaits(flags[-1], word):
            flags[-1] = Flag(flags[-1].name, word.strip(), (*flags[-1].words, word))
        else:
            flags.append(Flag(*_split(word.strip(), _LONG_NAMES, "DUI"), (word,)))
    return _open_ptxas_flags(flags)


def spell(flags: Iterable[Flag]) -> tuple[str, ...]:
    return tuple(word for flag in flags for word in flag.words)


def values(flags: Iterable[Flag], name: str) -> list[str]:
    return [flag.value for flag in flags if flag.name == name]


def read_ptxas(text: str) -> tuple[str, str]:
    name, value = _split(text.strip(), _PTXAS_LONG_NAMES, "O")
    return f"ptxas:{name}", value


def _split(word: str, long_names: dict[str, str], attached: str) -> tuple[str, str]:
    """A word's name and value. The one-letter flags in `attached` take their value without an equals sign."""
    head, _, value = word.partition("=")
    if head in long_names:
        return long_names[head], value
    if len(word) > 2 and word[0] == "-" and word[1] in attached and not word.startswith("-Ofast"):
        return long_names[word[:2]], word[2:].strip()
    return head.lstrip("-") if word.startswith("-") else "", value if word.startswith("-") else word


def _awaits(flag: Flag, word: str) -> bool:
    """Whether `word` is the value of the flag before it."""
    if flag.value or len(flag.words) > 1 or "=" in flag.words[0]:
        return False
    return flag.name in ("ptxas-options", "Xcudafe", "include-path") or not word.lstrip().startswith("-")


def _open_ptxas_flags(flags: list[Flag]) -> list[Flag]:
    opened: list[Flag] = []
    for flag in flags:
        if flag.name != "ptxas-options":
            opened.append(flag)
            continue
        name, value = read_ptxas(flag.value)
        if name == "ptxas:" and opened and opened[-1].name.startswith("ptxas:") and not opened[-1].value:
            opened[-1] = Flag(opened[-1].name, value, opened[-1].words + flag.words)  # -Xptxas=--opt-level -Xptxas=1
        else:
            opened.append(Flag(name, value, flag.words))
    return opened
