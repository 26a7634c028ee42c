"""Reads a command line that may have been written for nvcc, and translates its flags for NVRTC."""

import os
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from nvrtcpool_worker.common import flags
from nvrtcpool_worker.common.flag_table import TABLE

from .. import ConfigError
from .macros import one_macro
from .nvcc_sources import Argument, OptionsFiles, refusal

# Flags of nvcc's that NVRTC lacks. A final = marks one that takes a value.
_RESPELLED = {
    "-res-usage --resource-usage": "-Xptxas=-v",
    "-e= --entries=": "-Xptxas=--entry={}",
    "-lto --lto": "-dlto",
    "-nohdinitlist --no-host-device-initializer-list": "--builtin-initializer-list=false",
    "-nohdmoveforward --no-host-device-move-forward": "--builtin-move-forward=false",
    "-Wno-deprecated-declarations --Wno-deprecated-declarations": "--diag-suppress=1215,1444",
}
_WITHOUT_EFFECT = """
    -O= --optimize= -g --debug -pg --profile -m64 --m64
    -noeh --no-exceptions -default-stream= --default-stream=
    -ccbin= --compiler-bindir= -allow-unsupported-compiler --allow-unsupported-compiler -arbin= --archiver-binary=
    -l= --library= -L= --library-path= -Xlinker= --linker-options= -Xarchive= --archive-options= -cudart= --cudart=
    -forward-unknown-to-host-linker --forward-unknown-to-host-linker -t= --threads= -v --verbose
    -MP --generate-dependency-targets -Xfatbin= -no-compress --no-compress -compress-mode= --compress-mode=
    -expt-relaxed-constexpr --expt-relaxed-constexpr -extended-lambda --extended-lambda -expt-extended-lambda
    --expt-extended-lambda -ftemplate-backtrace-limit= --ftemplate-backtrace-limit= -ftemplate-depth= --ftemplate-depth=
    -Wno-deprecated-gpu-targets --Wno-deprecated-gpu-targets -Wdefault-stream-launch --Wdefault-stream-launch
    -Wext-lambda-captures-this --Wext-lambda-captures-this
"""
_OTHER_STAGES = """
    -c --compile -cuda --cuda -E --preprocess -M --generate-dependencies -MM --generate-nonsystem-dependencies
    -dlink --device-link -link --link -lib --lib -shared --shared -run --run
"""
_FOR_THE_HOST, _OPTIONS_FILE, _MACHINE = "-Xcompiler= --compiler-options=", "-optf= --options-file=", "-m= --machine="
_FORWARDING = """
    -forward-unknown-to-host-compiler --forward-unknown-to-host-compiler -forward-unknown-opts --forward-unknown-opts
"""
_ARITY = {
    spelling.rstrip("="): spelling.endswith("=")
    for group in (*_RESPELLED, _WITHOUT_EFFECT, _OTHER_STAGES, _FOR_THE_HOST, _OPTIONS_FILE, _MACHINE, _FORWARDING)
    for spelling in group.split()
}

# Of -l, only the usual libraries are known, so that a mistyped -lineinfo is still refused.
_ATTACHED = re.compile(r"-[DUIL].|-[Ojt]\d|-l(cu\w+|nv\w+|nccl|m|dl|rt|pthread|stdc\+\+)$", re.DOTALL)
_HOST_FLAG = re.compile(r"-([Wfm]|g\d?$|ggdb|pthread$|pedantic)")
_REACHES_THE_DEVICE = re.compile(r"-([DUI]|i[a-z]+|-?std=|Wp$|f(un)?signed-char|fshort-|fpack-struct|mx?32$)")
_HOST_WARNINGS = ("cross-execution-space-call", "default-stream-launch", "ext-lambda-captures-this")


class Word(NamedTuple):
    """A flag with its value."""

    name: str  # with its dashes
    value: str | None
    place: str = ""  # as for an `Argument`

    def __str__(self) -> str:
        return self.name if self.value is None else f"{self.name}={self.value}"

    def is_in(self, group: str) -> bool:
        """Whether this flag is in a group of spellings, such as `_OTHER_STAGES`."""
        return self.name in group.replace("=", "").split()


def split(
    arguments: Iterable[Argument], arity: Mapping[str, bool], files: OptionsFiles, within: tuple[Path, ...] = ()
) -> Iterator[Word | Path]:
    """Sorts arguments into flags and sources, and reads an options file in place of the flag that names it.

    `arity` says which of the command's own options take a value. `within` holds the options files that are being read.
    """
    rest, arity = deque(arguments), _ARITY | dict(arity)
    while rest:
        argument = rest.popleft()
        if argument.text == "--":
            yield from map(_source, rest)
            return
        if argument.text == "-" or not argument.text.startswith("-"):
            yield _source(argument)
        elif not (word := Word(*_take(argument, rest, arity), argument.place)).is_in(_OPTIONS_FILE):
            yield word
        else:
            for file in map(Path, listed_paths(word.value or "")):
                if file.resolve() in within:
                    raise refusal(word.place, f"the options file {file} names itself")
                yield from split(files.read(file, word.place), arity, files, (*within, file.resolve()))


def for_nvrtc(words: list[Word]) -> Iterator[str]:
    """Translates nvcc's flags into NVRTC's. An unknown flag is passed on, since a later NVRTC may take it."""
    forwards = any(word.is_in(_FORWARDING) for word in words)
    for word in words:
        try:
            yield from _translated(word, forwards=forwards)
        except ConfigError as error:
            raise refusal(word.place, str(error)) from None


def _translated(word: Word, *, forwards: bool) -> list[str]:
    """NVRTC's flags for one flag of nvcc, or none if it has no effect. Raises ConfigError if it cannot be met.

    `forwards` says whether nvcc would give the flags that it does not know to the host compiler.
    """
    if word.is_in(_OTHER_STAGES):
        raise ConfigError(
            f"{word.name} asks for a stage of nvcc that compile lacks, as it makes device code alone: "
            "give -cubin, -ptx or -fatbin"
        )
    if word.is_in(_MACHINE) and word.value != "64":
        raise ConfigError(f"{word} cannot be met, since NVRTC makes only 64-bit code: remove it")
    if word.is_in(_FOR_THE_HOST):
        _check_for_the_host(word.name, re.split(r"[,\s]+", word.value or ""))
    elif word.name in _ARITY:
        return [new.format(word.value) for group, new in _RESPELLED.items() if word.is_in(group)]
    elif forwards and _HOST_FLAG.match(word.name) and not _is_nvrtc_flag(word.name):
        _check_for_the_host("the host compiler", str(word).split(","))
    else:
        return _split_lists(word)
    return []


def listed_paths(text: str) -> list[str]:
    """Splits a list of paths at its commas, as nvcc does, unless the whole text names a file."""
    return [text] if os.path.exists(text) else text.strip(",").split(",")


def _source(argument: Argument) -> Path:
    """The path of an argument that is no flag.

    In an options file or a variable the file must exist, since otherwise the argument is mostly a comment, or was
    quoted as for a shell.
    """
    text, place = argument
    if place and text.startswith("#"):
        raise refusal(place, "nvcc knows no comments here: remove the # and the text after it")
    if place and text != "-" and not os.path.exists(text):
        hint = ". Only double quotes hold an argument together" if "'" in text else ""
        raise refusal(place, f"{text!r:.80} is neither a flag nor a file{hint}")
    return Path(text)


def _take(argument: Argument, rest: deque[Argument], arity: Mapping[str, bool]) -> tuple[str, str | None]:
    """The name and the value of a flag. If the value is the next argument, that is taken from `rest`."""
    text = argument.text
    name, equals, value = text.partition("=")
    if name not in arity and len(name) > 2 and _ATTACHED.match(text):
        return text[:2], text[2:].lstrip()
    if equals:
        return name, value
    if name not in arity and not _is_nvrtc_flag(name):
        return name, rest.popleft().text if rest and not _is_flag_or_source(rest[0].text) else None
    if not arity.get(name, flags.awaits_value(name)):
        return name, None
    if not rest:
        raise refusal(argument.place, f"{name} needs a value, after = or as the next word")
    return name, rest.popleft().text


def _is_nvrtc_flag(name: str) -> bool:
    """Whether NVRTC is known to have this flag."""
    return flags.parse([name])[0].name in TABLE


def _is_flag_or_source(text: str) -> bool:
    """Whether the argument after an unknown flag stands by itself, and so is not that flag's value."""
    return text.startswith("-") or text.endswith(".cu") or (os.path.exists(text) and not os.path.isdir(text))


def _check_for_the_host(receiver: str, words: Iterable[str]) -> None:
    """Refuses a flag for the host compiler that would change device code, which nvcc has that compiler preprocess."""
    if word := next(filter(_REACHES_THE_DEVICE.match, words), None):
        raise ConfigError(
            f"{word}, given to {receiver}, would change device code, but compile runs no host compiler: "
            "remove it, or give compile the flag itself if NVRTC has it"
        )


def _split_lists(word: Word) -> list[str]:
    """Splits a flag whose value is a list in nvcc into the flags that NVRTC takes. Other flags stay as they are."""
    name, value = flags.parse([word.name])[0].name, (word.value or "").strip()
    if name in ("ptxas:", "Xcudafe"):
        items = (re.sub(r"^(-[\w-]+)[,\s]+", r"\1=", item) for item in flags.split_list(value.strip(",")))
        return [f"{word.name}={item}" for item in items if item]
    if name == "define-macro":
        return [f"-D{one_macro(value)}"]
    if name == "undefine-macro":
        return [f"-U{macro}" for macro in value.split(",")]
    if name == "warning-as-error":
        kinds = [kind for kind in value.split(",") if kind not in _HOST_WARNINGS]
        return [f"{word.name}={','.join(kinds)}"] if kinds else []
    return [str(word)]
