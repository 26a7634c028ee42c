"""Typed options. Each field says how its value is checked and how it is spelled; None leaves NVRTC's default."""

from __future__ import annotations

import dataclasses
import logging
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from nvrtcpool_worker.common.flag_table import LEVEL_OF_OFAST, TO_PTXAS

from .._base.arch import NATIVE, normalise
from .._base.errors import ConfigError
from .._base.numbers import whole_number
from .._base.records import public
from .options_text import read_fields

# Turns a value, or its text, into what the field holds. Raises ValueError, saying what it would take.
Check = Callable[[Any], Any]


def _boolean(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("true or false")
    return value


def _between(low: int, high: int) -> Check:
    return lambda value: whole_number(value, "it", low, high)


def _one_of(*choices: object) -> Check:
    def check(value: Any) -> object:
        if isinstance(value, (bool, float)) or value not in choices:
            raise ValueError(f"one of {', '.join(map(repr, choices))}")
        return choices[choices.index(value)]

    return check


def _standard(value: Any) -> object:
    spelled = f"c++{value:02}" if isinstance(value, int) else value
    return _one_of("c++03", "c++11", "c++14", "c++17", "c++20", "c++23")(spelled)


def _ofast_level(value: Any) -> object:
    return _one_of("0", "min", "mid", "max")("0" if value == 0 and value is not False else value)


def _block(value: Any) -> int | tuple[int, ...]:
    """Checks the size of a block: a number of threads, or the sizes along up to three axes."""
    if not isinstance(value, (tuple, list)):
        return int(_between(1, 1024)(value))
    sizes = tuple(map(_between(1, 1024), value))
    if not 1 <= len(sizes) <= 3 or math.prod(sizes) > 1024:
        raise ValueError("up to three sizes, of 1024 threads in all at most")
    return sizes


def _symbols(value: Any) -> str | tuple[str, ...]:
    """Checks a kernel's symbol, or a sequence of symbols."""
    names = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    if not names or not all(isinstance(name, str) and re.fullmatch(r"[\w$,]+", name) for name in names):
        raise ValueError("a kernel's symbol, or a sequence of them")
    return value if isinstance(value, str) else names


def _raw_flags(value: Any) -> tuple[str, ...]:
    if not isinstance(value, (tuple, list)) or not all(isinstance(flag, str) for flag in value):
        raise ValueError("a sequence of flags, such as ['--restrict']")
    return tuple(value)


def _log_level(value: Any) -> int:
    level = logging.getLevelName(value.upper()) if isinstance(value, str) else value
    if isinstance(level, bool) or not isinstance(level, int) or level < 0:
        raise ValueError("a level of the logging module, such as 'debug', 'info' or 'warning'")
    return level


def _field(check: Check, flag: str | None = None) -> Any:
    """Declares an option, with the check for its value and the template for its flag.

    In `flag`, NAME is the field's name with dashes and {} its value. A flag without {} is a switch.
    """
    return dataclasses.field(default=None, metadata={"check": check, "flag": flag})


def _ptxas(check: Check | None = None) -> Any:
    """Declares an option that is passed on to ptxas. Without a `check`, it is a switch."""
    return _field(check or _boolean, f"{TO_PTXAS}--NAME" + ("={}" if check else ""))


_LOAD_MODE = _one_of("ca", "cg", "cs", "lu", "cv")
_STORE_MODE = _one_of("wb", "cg", "cs", "wt")
_REGISTERS = _between(1, 255)

_EXCLUSIVE = (
    ("rdc", "extensible_whole_program"),
    ("def_load_cache", "force_load_cache"),
    ("def_store_cache", "force_store_cache"),
    ("sanitize", "compile_as_tools_patch"),
    ("g_tensor_memory_access_check", "gno_tensor_memory_access_check"),
)


@public
@dataclass(frozen=True, kw_only=True, repr=False)
class Options:
    """NVRTC's and ptxas's options, checked when made."""

    arch: str | int | None = _field(normalise)
    std: str | int | None = _field(_standard, "--std={}")
    fast_math: bool | None = _field(_boolean, "--use_fast_math")
    ftz: bool | None = _field(_boolean, "--NAME={}")
    prec_div: bool | None = _field(_boolean, "--NAME={}")
    prec_sqrt: bool | None = _field(_boolean, "--NAME={}")
    fmad: bool | None = _field(_boolean, "--NAME={}")
    rdc: bool | None = _field(_boolean, "--relocatable-device-code={}")
    lto: bool | None = _field(_boolean, "--dlink-time-opt")
    ofast_compile: Literal["0", "min", "mid", "max"] | None = _field(_ofast_level, "--Ofast-compile={}")
    split_compile: int | None = _field(_between(0, 4096), "--NAME={}")
    extensible_whole_program: bool | None = _field(_boolean, "--NAME")
    device_stack_protector: bool | None = _field(_boolean, "--NAME={}")

    allow_expensive_optimizations: bool | None = _ptxas(_boolean)
    compile_as_tools_patch: bool | None = _ptxas()
    compile_only: bool | None = _ptxas()
    def_load_cache: str | None = _ptxas(_LOAD_MODE)
    def_store_cache: str | None = _ptxas(_STORE_MODE)
    force_load_cache: str | None = _ptxas(_LOAD_MODE)
    force_store_cache: str | None = _ptxas(_STORE_MODE)
    device_function_maxrregcount: int | None = _ptxas(_REGISTERS)
    disable_optimizer_constants: bool | None = _ptxas()
    disable_warnings: bool | None = _ptxas()
    dont_merge_basicblocks: bool | None = _ptxas()
    entry: str | Sequence[str] | None = _ptxas(_symbols)
    maxrregcount: int | None = _ptxas(_REGISTERS)
    maxntid: int | Sequence[int] | None = _ptxas(_block)
    minnctapersm: int | None = _ptxas(_between(1, 32))
    override_directive_values: bool | None = _ptxas()
    position_independent_code: bool | None = _ptxas(_boolean)
    preserve_relocs: bool | None = _ptxas()
    return_at_end: bool | None = _ptxas()
    make_errors_visible_at_exit: bool | None = _ptxas()
    suppress_async_bulk_multicast_advisory_warning: bool | None = _ptxas()
    suppress_stack_size_warning: bool | None = _ptxas()
    verbose: bool | None = _ptxas()
    warn_on_double_precision_use: bool | None = _ptxas()
    warn_on_local_memory_usage: bool | None = _ptxas()
    warn_on_spills: bool | None = _ptxas()
    warning_as_error: bool | None = _ptxas()
    g_tensor_memory_access_check: bool | None = _ptxas()
    gno_tensor_memory_access_check: bool | None = _ptxas()

    extra: Sequence[str] = dataclasses.field(default=(), metadata={"check": _raw_flags, "flag": None})

    # The settings that the environment can override. Their flags come last, in this order, and so do the overrides'.
    optimization: Literal[0, 1, 2, 3, "debug"] | None = _field(_one_of(0, 1, 2, 3, "debug"))
    lineinfo: bool | None = _field(_boolean, "--generate-line-info")
    sanitize: Literal["memcheck"] | None = _ptxas(_one_of("memcheck"))

    ptx_version: int | None = _field(_between(10, 999))
    sm_count: int | None = _field(_between(1, 65535))
    log_level: int | str | None = _field(_log_level)

    def __post_init__(self) -> None:
        for name, field in FIELDS.items():
            if (value := getattr(self, name)) is not field.default:
                try:
                    object.__setattr__(self, name, field.metadata["check"](value))
                except ConfigError as error:
                    raise ConfigError(re.sub("^it ", f"{name} ", str(error))) from None
                except ValueError as wanted:
                    raise ConfigError(f"{name} must be {wanted}, not {value!r}") from None
        for one, other in _EXCLUSIVE:
            if getattr(self, one) and getattr(self, other):
                raise ConfigError(f"{one} and {other} exclude each other: set one of them")
        if self.lto and self.rdc is False:
            raise ConfigError("lto needs relocatable code, so it excludes rdc=False")
        level = LEVEL_OF_OFAST.get(self.ofast_compile or "")
        if level is not None and self.optimization not in (None, level):
            raise ConfigError(
                f"ofast_compile={self.ofast_compile!r} sets the optimization level to {level}, so it excludes "
                f"optimization={self.optimization!r}"
            )

    def __repr__(self) -> str:
        given = (f"{name}={getattr(self, name)!r}" for name, f in FIELDS.items() if getattr(self, name) != f.default)
        return f"Options({', '.join(given)})"

    def flags(self) -> list[str]:
        """Spells the options as NVRTC's flags. An architecture of "native" is left for the pool to fill in."""
        flags = [f"--gpu-architecture={self.arch}"] if self.arch not in (None, NATIVE) else []
        for name in FIELDS:
            value = getattr(self, name)
            if name == "lineinfo" and self.optimization == "debug" and self.warning_as_error:
                continue  # debug information has the lines already, and ptxas warns of the pair
            flags += spell_field(name, value)
        return flags

    def _switched_off(self) -> list[str]:
        """The flags that would switch on each switch that is set to False."""
        off = (name for name in FIELDS if is_boolean(name) and getattr(self, name) is False)
        return [word for name in off for word in spell_field(name, True)]

    @classmethod
    def parse(cls, text: str, arch: str | int | None = None) -> Options:
        """Reads the form "capability=sm_90,maxnreg=32,warn-on-spills". It, or `arch`, must name the architecture."""
        fields = read_fields(text, {name: is_boolean(name) for name in FIELDS})
        if arch is not None and normalise(fields.setdefault("arch", arch)) != normalise(arch):
            raise ConfigError(f"the options name the architecture {fields['arch']}, but {arch} was given beside them")
        if "arch" not in fields:
            raise ConfigError("the options name no architecture: add one, as in 'capability=sm_90', or pass arch")
        return cls(**fields)


FIELDS = {field.name: field for field in dataclasses.fields(Options)}


def is_boolean(name: str) -> bool:
    return FIELDS[name].metadata["check"] is _boolean


def spell_field(name: str, value: Any) -> list[str]:
    """The flags that give one field of `Options` this value. Some fields and values need none."""
    template: str | None = FIELDS[name].metadata["flag"]
    if value is None:
        return []
    if name == "extra":
        return list(value)
    if name == "optimization":
        return (
            ["--device-debug", f"{TO_PTXAS}--opt-level=0"] if value == "debug" else [f"{TO_PTXAS}--opt-level={value}"]
        )
    if template is None or (value is False and "{}" not in template):
        return []
    if isinstance(value, tuple):
        value = ",".join(map(str, value))
    return [template.replace("NAME", name.replace("_", "-")).format(str(value).lower() if is_boolean(name) else value)]
