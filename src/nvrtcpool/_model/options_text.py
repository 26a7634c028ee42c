"""The text form of `Options`: comma-separated keys, each with a value or standing for true."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from .._base.errors import ConfigError
from .._base.text import TRUTH
from .._system import per_process

_ALIASES = {
    "capability": "arch",
    "gpu_name": "arch",
    "device_as_default_execution_space": "default_device",
    "maxnreg": "maxrregcount",
    "opt_level": "optimization",
    "generate_line_info": "lineinfo",
}
_DEBUG = "device_debug"  # not a field: it is optimization="debug"
_DEFAULT_DEVICE = "default_device"  # nor is this: it goes into `extra`
_REPEATABLE = ("extra", "entry")


def read_fields(text: str, is_boolean: Mapping[str, bool]) -> dict[str, Any]:
    """Parses the text form into keyword arguments for `Options`. Raises ConfigError."""
    if not isinstance(text, str):
        raise ConfigError(f"the options must be text such as 'capability=sm_90,maxnreg=32', not {text!r}")
    fields: dict[str, Any] = {}
    # A comma before a digit lies within a value, as in maxntid=32,4,1.
    for item in filter(None, map(str.strip, re.split(r",(?!\s*\d)", text))):
        key, equals, written = map(str.strip, item.partition("="))
        name = _field_name(key, is_boolean)
        value = _value(name, key, written if equals else None, is_boolean.get(name, True))
        if name in _REPEATABLE:
            fields[name] = (*fields.get(name, ()), value)
        elif fields.setdefault(name, value) != value:
            raise ConfigError(f"{name} is given twice in the options, as {fields[name]!r} and as {value!r}")
    if len(fields.get("entry", ())) == 1:
        (fields["entry"],) = fields["entry"]
    if fields.pop(_DEFAULT_DEVICE, False):
        fields["extra"] = (*fields.get("extra", ()), "--device-as-default-execution-space")
    if fields.pop(_DEBUG, False):
        if fields.get("optimization", 0) not in (0, "debug"):
            raise ConfigError(
                f"device-debug excludes opt-level={fields['optimization']}, because ptxas cannot debug optimised code: "
                f"use opt-level=0, or generate-line-info in place of device-debug"
            )
        fields["optimization"] = "debug"
    return fields


def _field_name(key: str, fields: Iterable[str]) -> str:
    """The field that a key names. Raises ConfigError, with the nearest known key, if there is none."""
    name = key.lstrip("-").replace("-", "_").lower()
    known = [*fields, *_ALIASES, _DEBUG, _DEFAULT_DEVICE]
    if name not in known:
        with per_process.importing:
            import difflib  # which only a mistake needs
        (nearest,) = difflib.get_close_matches(name, known, n=1, cutoff=0)
        raise ConfigError(f"there is no option {key!r}: did you mean {nearest.replace('_', '-')!r}?")
    return _ALIASES.get(name, name)


def _value(name: str, key: str, written: str | None, is_boolean: bool) -> object:
    """Converts a field's value from text. `written` is None for a key without an equals sign."""
    if is_boolean:
        if written is not None and written.lower() not in TRUTH:
            raise ConfigError(f"{key} must be true or false, not {written!r}")
        return written is None or TRUTH[written.lower()]
    if not written:
        raise ConfigError(f"{key} needs a value, as in {key}=...")
    if name in _REPEATABLE or name == "arch":
        return written
    if name == "sanitize" and written.lower() in ("none", "false"):
        return None
    if re.fullmatch(r"-?\d+(\s*,\s*\d+)*", written, re.ASCII):
        numbers = tuple(map(int, written.split(",")))
        return numbers if len(numbers) > 1 else numbers[0]
    return written.lower()
