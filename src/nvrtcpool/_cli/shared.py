"""The options that several commands take. Each is declared once, for both Typer and argparse."""

import argparse
import inspect
import math
import os
import re
from argparse import Namespace
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from .. import ConfigError, Pool
from .._base.places import Places
from .._joblog import writer
from .._pool.base import BasePool
from .._pool.config import PoolConfig
from .macros import one_macro
from .terminal import complain

Command = Callable[..., None]

DEFAULT_TIMEOUT = 300
RUN_SUMMARY = "Run COMMAND with every NVRTC compile in it going through one pool, and exit as it does."


class Shared(NamedTuple):
    flags: str
    metavar: str | None
    kind: Any
    default: Any
    help: str


SOURCE = {
    "defines": Shared("-D --define", "N=V", list[str], [], "Define a macro."),
    "include_dirs": Shared("-I --include-dir", "DIR", list[str], [], "Search here for headers."),
    "options": Shared("--options", "TEXT", list[str], [], "Such as 'maxnreg=32,fast-math'."),
    "name_expressions": Shared("--name-expression", "EXPR", list[str], [], "Instantiate a template kernel."),
}
POOL = {
    "workers": Shared("-j --jobs", "N", int, None, "The most compiles at once. Default: the CPUs."),
    "timeout": Shared("--timeout", "SECONDS", float, None, f"For each compile, or 'inf'. Default: {DEFAULT_TIMEOUT}."),
    "memory_limit": Shared("--memory-limit", "SIZE", str, "auto", "For each worker: such as 4GiB, 'auto' or 'none'."),
    "cache": Shared("--cache/--no-cache", None, bool, True, "Use the binary cache."),
    "nvrtc": Shared("--nvrtc", "PATH", Path, None, "The library. Default: NVRTC_PATH, or else it is found."),
    "std_headers": Shared("--std-headers", None, bool, False, "Supply <stdint.h>, <utility> and the like."),
    "fallback": Shared("--fallback", None, bool, False, "Try lower optimisation if NVRTC dies on a job."),
}
LOG = {"log": Shared("--log", "FILE", Path, None, "Append a line for each job. Default: NVRTCPOOL_LOG.")}
SERVER = {"server": Shared("--server", "PATH", Path, None, "Use the server on this socket.")}
PACKS = {"packs": Shared("--pack", "FILE", list[str], [], "Take binaries from this pack. It may be repeated.")}
ALL = SOURCE | POOL | LOG | SERVER
ALL["ray"] = Shared("--ray", "ADDRESS", str, None, "Compile on a Ray cluster; 'local' starts a cluster.")
_KNOWN = ALL | PACKS


def takes(*names: str) -> Callable[[Command], Command]:
    """Adds these options to a Typer command. Its first argument gets their values, and the other options' defaults."""
    from typer import Option

    def parameter(name: str) -> inspect.Parameter:
        flags, metavar, kind, default, help = _KNOWN[name]
        option = Option(*flags.split(), metavar=metavar, help=help, min=1 if kind is int else None)
        return inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option]
        )

    def decorate(command: Command) -> Command:
        @wraps(command, assigned=("__name__", "__doc__"))
        def call(**arguments: Any) -> None:
            given = {name: arguments.pop(name) if name in names else each.default for name, each in _KNOWN.items()}
            command(Namespace(**given), **arguments)

        parameters = [*list(inspect.signature(command).parameters.values())[1:], *map(parameter, names)]
        vars(call)["__signature__"] = inspect.Signature(parameters)
        call.__annotations__ = {each.name: each.annotation for each in parameters}
        return call

    return decorate


def add_to(parser: argparse.ArgumentParser, options: Mapping[str, Shared]) -> list[argparse.Action]:
    def add(name: str, flags: str, metavar: str | None, kind: Any, default: Any, help: str) -> argparse.Action:
        how: dict[str, Any] = {"metavar": metavar, **({"action": "append"} if default == [] else {"type": kind})}
        if kind is bool:
            how = {"action": argparse.BooleanOptionalAction if default else "store_true"}
        elif default:
            help = f"{help} Default: {default}."
        return parser.add_argument(*flags.partition("/")[0].split(), dest=name, default=default, help=help, **how)

    return [add(name, *option) for name, option in options.items()]


def pool_arguments(given: Namespace) -> dict[str, Any]:
    return {
        "workers": given.workers,
        "timeout": DEFAULT_TIMEOUT if given.timeout is None else None if given.timeout == math.inf else given.timeout,
        "memory_limit": None if given.memory_limit.lower() == "none" else given.memory_limit,
        "cache": given.cache,
        "nvrtc": given.nvrtc,
        "fallbacks": "auto" if given.fallback else (),
    }


def pool_options_in(given: Namespace) -> list[str]:
    """The names of the pool's options that are not at their defaults."""
    return [name for name, option in POOL.items() if getattr(given, name) != option.default]


def places_of(given: Namespace) -> Places:
    """The files that the shared options name. A command adds its own before it writes anything."""
    places = Places()
    places.reads("the NVRTC library", given.nvrtc)
    places.reads("a pack", *getattr(given, "packs", ()))
    if given.log:
        places.writes("the log", given.log)
    else:  # as an input it is kept from other outputs, yet a variable that names a source stops no command
        places.reads("the log", os.environ.get(writer.VARIABLE))
    return places


def configure_log(given: Namespace) -> None:
    """A variable that is set for a whole shell must not stop every command in it."""
    try:
        if path := given.log or os.environ.get(writer.VARIABLE):
            writer.configure_log(path)
    except OSError as error:
        message = f"cannot write the log {path}: {error.strerror}"
        if given.log:
            raise ConfigError(message) from None
        complain(message)
        del os.environ[writer.VARIABLE]


def server_config(given: Namespace, record: str | None = None) -> PoolConfig:
    arguments: dict[str, Any] = pool_arguments(given) | {"std_headers": given.std_headers, "packs": tuple(given.packs)}
    return PoolConfig(**arguments, clients_bring_nvrtc=True, record=record)


def open_pool(given: Namespace, *, has_fallbacks: bool = True) -> BasePool:
    """Unless `has_fallbacks`, not even a server's are used."""
    configure_log(given)
    if given.server:
        return _connect(given, has_fallbacks)
    if given.ray is None:
        return Pool(**pool_arguments(given))
    try:
        from ..ray import RayPool
    except ImportError as error:
        raise ConfigError(str(error)) from None
    return RayPool(given.ray, **pool_arguments(given))


def _connect(given: Namespace, has_fallbacks: bool) -> BasePool:
    from .. import connect

    if given.ray:
        raise ConfigError("--server and --ray each say where to compile: give one of them")
    if theirs := [name for name in pool_options_in(given) if name not in ("timeout", "std_headers", "fallback")]:
        flag = POOL[theirs[0]].flags.split()[0].rpartition("/")[2]
        raise ConfigError(f"with --server, {flag} is for the server to set: give it to `nvrtcpool serve`")
    arguments = pool_arguments(given)
    wanted = {"timeout": given.timeout is not None, "fallbacks": given.fallback or not has_fallbacks}
    return connect(given.server, **{name: arguments[name] for name, is_wanted in wanted.items() if is_wanted})


def job_fields(given: Namespace) -> dict[str, Any]:
    """The value of "-D A=1" or "-I inc", given as one word, begins with a space."""
    parts = [one_macro(define).partition("=") for define in given.defines]
    fields = {
        "include_dirs": [each.lstrip() for each in given.include_dirs],
        "name_expressions": given.name_expressions,
    }
    fields["std_headers"] = given.std_headers or (None if given.server else False)  # None leaves it to the server
    return fields | {"defines": {name: value if equals else None for name, equals, value in parts}}


def listed(values: Iterable[str] | None) -> list[str]:
    """The items of an option that may be repeated, and may have commas."""
    return [each for text in values or () for each in text.split(",")]


def arch_in(options: str) -> str | None:
    match = re.search(r"(?:^|,)\s*-*(?:arch|capability|gpu[-_]name)\s*=([^,]*)", options, re.IGNORECASE)
    return match[1].strip() if match else None
