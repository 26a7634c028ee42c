"""Works out a link's flags, from its own options, its inputs' options and its pool's. No I/O.

PTX and LTO IR are only half compiled, and nvJitLink does not read from them how to do the rest. So the link takes over
the flags with which they were compiled. It has one set of flags for all inputs, which therefore have to agree.
"""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from nvrtcpool_worker.common.flag_table import DEFAULT_MATH, FAST_MATH, LINKER, NVRTC
from nvrtcpool_worker.common.flags import Flag, parse, ptxas_word, spell

from .._base.errors import ConfigError
from .overrides import overrides, without_lists
from .settings import Given, overruled, parse_options, switched_off

_FAST_MATH = parse([f"--{name}={value}" for name, value in FAST_MATH.items()])
_DEFAULTS = {*DEFAULT_MATH.items(), ("opt-level", "3")}
_REPEATABLE = ("-Xptxas", "-kernels-used", "-variables-used")


class Input(NamedTuple):
    """An input of a link whose compile's flags are known."""

    number: int
    kind: str
    flags: list[Flag]


Choices = list[tuple[Input, list[Flag]]]  # each input's flags for one setting


def linker_flags(merged: list[Flag], options: Given, inputs: Sequence[Input]) -> list[str]:
    """Chooses the flags for nvJitLink. `merged` is the link's own `options` with its pool's. Raises ConfigError."""
    own = parse_options(options)
    settled = {flag.setting for flag in _spelled_out([*own, *switched_off(options)])} | overrides().keys()
    unfinished = [item for item in inputs if item.kind != "cubin"]
    inherited = list(_agreed(unfinished, settled))
    kept = _spelled_out(merged)
    if any(item.kind == "ltoir" for item in inputs):  # it has chosen its math and its -G, if only by naming none
        kept = [flag for flag in kept if not flag.facts.baked or flag.setting in settled]
    words = {}  # nvJitLink refuses a setting that is given twice
    for flag in (*overruled(kept, inherited), *inherited):
        is_unknown = flag in own and flag.name not in NVRTC and not flag.name.startswith("X")
        for word in _translate(flag) or (flag.words if is_unknown else ()):  # a later release may know it
            words[word if word.startswith(_REPEATABLE) else word.partition("=")[0]] = word
    return list(words.values())


def _agreed(inputs: list[Input], settled: Container[str]) -> Iterator[Flag]:
    """The inputs' flags for each setting that is not `settled`. Raises ConfigError if the inputs disagree."""
    settings = [_settings(item.flags) for item in inputs]
    conflicts = []
    for name in (name for name in dict.fromkeys(name for known in settings for name in known) if name not in settled):
        choices = [(item, known.get(name, [])) for item, known in zip(inputs, settings, strict=True)]
        voters = _affected_inputs(choices) if _disagree(choices) else choices
        if _disagree(voters):
            conflicts.append(_describe(name, voters))
        yield from next((flags for _, flags in voters if flags), ())
    if conflicts:
        raise ConfigError(
            f"a link has one setting for all its inputs, and these were compiled differently ({'; '.join(conflicts)}): "
            "compile them alike, or choose in the link's own options"
        )


def _affected_inputs(choices: Choices) -> Choices:
    """Narrows inputs that disagree on a setting to those whose code depends on the link's choice."""
    facts = [flag.facts for _, flags in choices for flag in flags]
    if all(fact.optional for fact in facts):
        return []
    return [choice for choice in choices if choice[0].kind == "ltoir" or not all(fact.baked for fact in facts)]


def _settings(flags: list[Flag]) -> dict[str, list[Flag]]:
    """The flags that a link takes from an input, by what they set. Of a flag that is repeated, the last counts."""
    settings = defaultdict(list)
    for flag in {flag.name: flag for flag in map(_as_for_nvrtc, _spelled_out(flags))}.values():
        if _translate(flag) and not flag.facts.local:
            settings[flag.setting].append(flag)
    return settings


def _disagree(choices: Choices) -> bool:
    return len({_meaning(flags) for _, flags in choices}) > 1


def _meaning(flags: list[Flag]) -> frozenset[tuple[str, str]]:
    """Reduces flags to a value that is equal for two spellings of one choice, and for a default that is spelled out."""
    return frozenset((flag.name.removeprefix("ptxas:"), flag.value) for flag in flags) - _DEFAULTS


def _as_for_nvrtc(flag: Flag) -> Flag:
    """Gives a flag that nvJitLink spells otherwise NVRTC's name and value. An input that was itself linked has such."""
    value = {"1": "true", "0": "false"}.get(flag.value, flag.value) if flag.facts.value == "bool" else flag.value
    return flag._replace(name={"fma": "fmad", "g": "device-debug"}.get(flag.name, flag.name), value=value)


def _describe(name: str, choices: Choices) -> str:
    """Says for an error message which inputs disagree on a setting, and how."""
    firsts = {_meaning(flags): (item.number, " ".join(spell(flags))) for item, flags in reversed(choices)}
    said = (f"input {number} has {words or 'the default'}" for number, words in sorted(firsts.values()))
    return f"for {name.removeprefix('ptxas:')}, {' and '.join(said)}"


def _spelled_out(flags: list[Flag]) -> list[Flag]:
    """Splits the lists for ptxas into single flags, and adds the flags that fast math implies.

    The implied flags come first, so any other flag overrules them.
    """
    implied = _FAST_MATH if any(flag.name == "use_fast_math" for flag in flags) else []
    return [*implied, *(item for flag in flags for item in without_lists(flag))]


def _translate(flag: Flag) -> list[str]:
    """Spells a flag as nvJitLink takes it. The list is empty for a flag about C++, which a link never sees."""
    if flag.facts.link:
        digits = {"true": "1", "false": "0"} if flag.facts.value == "bool" else {}
        return [flag.facts.link.format(digits.get(flag.value, flag.value))]
    if flag.name.startswith("ptxas:"):
        return [f"-Xptxas={ptxas_word(flag)}"]
    return list(flag.words) if flag.name in LINKER else []
