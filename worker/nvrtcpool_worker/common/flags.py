"""Reads NVRTC's flags in all their spellings, without ever changing one.

NVRTC takes each word whole (it neither unquotes nor splits), strips the spaces around it, and lets a value be the next
word.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from .flag_table import NVRTC, PTXAS, Facts, facts_of

_LONG_NAMES, _PTXAS_LONG_NAMES = (
    {facts.short: name.removeprefix("ptxas:") for name, facts in table.items() if facts.short}
    for table in (NVRTC, PTXAS)
)

BUNDLED_MARKER = ".nvrtc_headers_version"  # NVRTC installs its bundled headers anew unless this file suits it


class Flag(NamedTuple):
    name: str  # the long name, without dashes; "ptxas:NAME" for a flag that is handed to ptxas
    value: str
    words: tuple[str, ...]  # as written

    @property
    def facts(self) -> Facts:
        return facts_of(self.name, self.value)

    @property
    def setting(self) -> str:
        """The name of what the flag sets. Of two flags with one setting, only one may stay, unless they add up."""
        return f"macro {self.macro}" if self.macro else self.facts.sets or self.name

    @property
    def macro(self) -> str | None:
        """The name of the macro that this flag defines or undefines."""
        if self.name not in ("define-macro", "undefine-macro"):
            return None
        return self.value.partition("=")[0].partition("(")[0].strip()


def parse(words: Iterable[str]) -> list[Flag]:
    """Groups command-line words into flags. A flag that -Xptxas passes on becomes a flag named "ptxas:NAME"."""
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


def search_path(flags: Iterable[Flag]) -> list[str]:
    """The folders that these flags have NVRTC search for headers, in order."""
    endings = {"include-path": ("",), "use-bundled-headers": ("", "/cccl")}
    return [flag.value + ending for flag in flags for ending in endings.get(flag.name, ())]


def files_written(flags: Iterable[Flag]) -> list[str]:
    """The files that these flags have NVRTC write, each once."""
    return list(dict.fromkeys(flag.facts.writes.format(flag.value) for flag in flags if flag.facts.writes))


def with_arch(words: Iterable[str], change: Callable[[str], str]) -> tuple[str, ...]:
    """Applies `change` to each architecture among the flags, and keeps their order and their spellings."""
    return tuple(
        word.replace(flag.value, change(flag.value)) if flag.name == "gpu-architecture" and flag.value else word
        for flag in parse(words)
        for word in flag.words
    )


def for_ptxas(flags: Iterable[Flag]) -> Iterator[str]:
    """What NVRTC hands on to ptxas for these flags, but for the architecture."""
    for flag in flags:
        if flag.name.startswith("ptxas:"):
            yield ptxas_word(flag)
        elif flag.facts.ptxas:
            yield flag.facts.ptxas.format(flag.value)


def after_front_end(flags: Sequence[Flag]) -> Iterator[Flag]:
    """The flags that matter to an assembler or a linker that carries on from a compile's PTX or LTO IR."""
    is_optimised = bool(values(flags, "dopt"))  # then -G only has the front end make line tables
    for flag in flags:
        is_wanted = flag.facts.link or flag.facts.ptxas or flag.name.startswith(("ptxas:", "use_fast_math"))
        if is_wanted and not (is_optimised and flag.name == "device-debug"):
            yield flag


def ptxas_word(flag: Flag) -> str:
    """Spells a flag for ptxas as one word. An unknown flag keeps its number of dashes, which matters to ptxas."""
    name = flag.name.removeprefix("ptxas:")
    long = flag.name in PTXAS or any(f"--{name}" in word.removeprefix("--ptxas-options") for word in flag.words)
    return f"{'--' if long else '-'}{name}={flag.value}".removesuffix("=")


def awaits_value(word: str) -> bool:
    """Whether NVRTC takes the next word for this flag's value."""
    name, value = _split(word.strip(), _LONG_NAMES, "DUI")
    return facts_of(name, value).value != "-" and not value and "=" not in word


def split_list(text: str) -> list[str]:
    """Splits a list such as `-O3,-v` into flags. It splits only before a dash, since `--maxntid=32,4` is one flag."""
    return re.split(r"[,\s]+(?=-)", text)


def read_ptxas(text: str) -> tuple[str, str]:
    name, value = _split(text.strip(), _PTXAS_LONG_NAMES, "O")
    return f"ptxas:{name}", value


def _split(word: str, long_names: dict[str, str], attached: str) -> tuple[str, str]:
    """Splits a word into a long name and a value. The one-letter flags in `attached` need no equals sign."""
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
    return flag.facts.value == "flags" or flag.name == "include-path" or not word.lstrip().startswith("-")


def _open_ptxas_flags(flags: list[Flag]) -> list[Flag]:
    """Replaces each -Xptxas flag with the ptxas flag that it carries."""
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
