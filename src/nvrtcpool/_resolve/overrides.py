"""The environment's last word on optimisation, line information and sanitising, for wrappers that debug a program."""

import os
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from nvrtcpool_worker.common.flag_table import TO_PTXAS
from nvrtcpool_worker.common.flags import Flag, parse, read_ptxas, split_list

from .._base.errors import ConfigError
from .._base.text import TRUTH
from .._system import per_process

# In the order in which `Options` spells them, so that a typed option and an equal override give the same flags.
_VALUES: dict[str, Mapping[str, Any]] = {
    "optimization": {"0": 0, "1": 1, "2": 2, "3": 3, "debug": "debug"},
    "lineinfo": TRUTH,
    "sanitize": {"memcheck": "memcheck", "none": None},
}


def variable(setting: str) -> str:
    return f"NVRTCPOOL_{setting.upper()}"


VARIABLES = tuple(map(variable, _VALUES))


@cache
def overrides() -> Mapping[str, Any]:
    """The overrides in our own environment, which is read once in each process."""
    return read(os.environ)


def read(environment: Mapping[str, str]) -> dict[str, Any]:
    """The value of each setting that an environment overrides. Raises ConfigError."""
    found = {}
    for setting, values in _VALUES.items():
        if text := environment.get(variable(setting)):
            if text.strip().lower() not in values:
                raise ConfigError(f"{variable(setting)} is {text!a}: it must be one of {', '.join(values)}, or unset")
            found[setting] = values[text.strip().lower()]
    return found


def apply(flags: list[Flag], settings: Mapping[str, Any]) -> list[Flag]:
    """Applies the overrides: removes the job's flags for each overridden setting, and adds the override's own."""
    if not settings:
        return flags
    with per_process.importing:
        from .._model.options import spell_field
    flags = [single for flag in flags for single in without_lists(flag)]
    debugging = settings.get("optimization") == "debug"
    flags = [flag for flag in flags if flag.facts.sets not in settings and not (debugging and flag.name == "dopt")]

    order = list(_VALUES)
    for setting, value in settings.items():
        later, index = order[order.index(setting) + 1 :], len(flags)
        while index and flags[index - 1].facts.sets in later:
            index -= 1
        flags[index:index] = parse(spell_field(setting, value))
    return _without_refused_pairs(flags)


def without_lists(flag: Flag) -> Iterator[Flag]:
    """Splits a list such as `-Xptxas=-O3,-v`, which nvcc's users write, into single flags."""
    written = flag.words[-1] if len(flag.words) > 1 else flag.words[0].partition("=")[2]
    items = split_list(written.strip())
    if flag.name.startswith("ptxas:") and len(items) > 1:
        yield from (Flag(*read_ptxas(item), (TO_PTXAS + item,)) for item in items)
    else:
        yield flag


def _without_refused_pairs(flags: list[Flag]) -> list[Flag]:
    """Drops a flag that ptxas would ignore with a warning, if the job has made warnings errors."""
    names, ignored = {flag.name for flag in flags}, set()
    if "ptxas:warning-as-error" in names:
        if names & {"device-debug", "ptxas:device-debug"}:
            ignored.add("lineinfo")
        if "ptxas:compile-as-tools-patch" in names:
            ignored.add("sanitize")
    return [flag for flag in flags if flag.facts.sets not in ignored]
