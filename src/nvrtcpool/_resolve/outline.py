"""What the pool needs to know of a job to tell which others could share a checkpoint with it.

The hashes here only propose. A fork compares the texts themselves before it compiles.
"""

import os
from collections import Counter
from typing import NamedTuple

from nvrtcpool_worker.common import prefix, remainder, scanner, wire
from nvrtcpool_worker.common.flags import parse, values

from .._cuda.toolkit import Library

_MAX_SOURCE_BYTES = 4 << 20  # scanning more could hold up a server's other clients for seconds
_NO_INCLUDES = "it includes nothing outside conditionals"


class Outline(NamedTuple):
    family: int  # equal for jobs that could share their first cut
    prefixes: tuple[int, ...]  # for each cut, a hash of the text before it without the macros' values
    usable: range  # the cuts whose remainder does not depend on being in the main file
    macros: dict[str, tuple[bytes, int]]  # each macro's value, and the first cut that it precedes

    def shares(self, other: "Outline", cut: int) -> bool:
        return self.family == other.family and cut in other.usable and self.prefixes[cut] == other.prefixes[cut]

    def differences(self, other: "Outline", cut: int) -> set[str]:
        """The macros before a cut that both share, in whose values they differ."""
        return {name for name, macro in self.macros.items() if macro[1] <= cut and macro != other.macros.get(name)}


def outline_of(job: wire.Compile | wire.Link, library: Library) -> Outline | str:
    """A string is the reason why no checkpoint can serve the job."""
    if isinstance(job, wire.Link):
        return "it is a link"
    if not job.accelerate:
        return "accelerate is off"
    if not scanner.mentions_include(job):  # as most generated kernels do not
        return _NO_INCLUDES
    if len(job.source) > _MAX_SOURCE_BYTES:
        return "its source is too long for its includes to matter"
    flags = parse(job.flags)
    pre_included = bool(values(flags, "pre-include"))
    cuts, in_source = prefix.shape(job.source, pre_included=pre_included)
    if not cuts:
        return _NO_INCLUDES
    if job.toolkit_dirs and not pre_included and not scanner.hides_names(job.source):
        return "its includes are too small for a checkpoint, and --minimal does not suit it"
    words = scanner.words_of(job, flags)
    if obstacle := remainder.flag_obstacle(flags) or _text_obstacle(job, words):
        return obstacle
    first, end = len(cuts), len(job.source)
    while first and not remainder.depends_on_main_file(job.source[cuts[first - 1].end : end]):
        first, end = first - 1, cuts[first - 1].end
    if first == len(cuts) or remainder.depends_on_main_file(words):
        return "the text after its includes could tell that it is an included file"

    in_source = tuple(macro for macro in in_source if macro.start < cuts[-1].end)
    defined = Counter([*(flag.macro for flag in flags), *(macro.name for macro in in_source)])
    macros, settings = {}, []
    for flag in flags:
        if (macro := prefix.flag_macro(flag)) and defined[macro.name] == 1:
            macros[macro.name] = macro.value, 0
            settings.append((macro.name,))
        else:
            settings.append(flag.words)  # type: ignore[arg-type]
    prefixes, position = [], 0
    key = hash(
        (library, job.directory, os.path.dirname(job.name), *values(flags, "include-path"), *job.headers.items())
    )
    for index, cut in enumerate(cuts):
        for macro in in_source:
            if position < macro.start < cut.end and defined[macro.name] == 1:
                macros[macro.name] = macro.value, index
                key, position = hash((key, job.source[position : macro.start])), macro.start + len(macro.value)
        key, position = hash((key, job.source[position : cut.end] or tuple(values(flags, "pre-include")))), cut.end
        prefixes.append(key)
    names = len(set(job.name_expressions)) if prefix.has_slots(job) else job.name_expressions
    return Outline(
        hash((prefixes[0], job.name, job.verbatim, names, *settings)), tuple(prefixes), range(first, len(cuts)), macros
    )


def _text_obstacle(job: wire.Compile, words: bytes) -> str | None:
    if not (job.name.isascii() and job.name.isprintable()) or set(job.name) & set('"\\?') or not job.name:
        return "its name cannot be written in a #line"
    text = b"\n".join((job.source, words))
    if scanner.hidden_inputs(text).unknowable:
        return "it depends on the clock, on #embed or on a computed __has_include"
    return remainder.text_obstacle(job.name, text)
