"""The configurations of a sweep. They are made one at a time, and never held."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from .. import ConfigError
from ._configs import NAME, read_configs
from ._expression import Expression
from ._text import value_text

_RANGE = re.compile(r"(-?\d+)\s*\.\.\s*(-?\d+)\s*(?:([:*])\s*(\d+))?")


class Space:
    """Every combination of `params`, with every one of `configs`, for which `where` is true. Values are text.

    Args:
        params: Each parameter's values: a sequence, or text such as "16,32", "1..8", "32..256:32" or "16..256*2".
        configs: Whole configurations: a sequence of mappings, or the path of a CSV, JSON or JSON Lines file.
        where: Arithmetic and comparisons over the parameters, such as "BX * BY <= 1024".
    """

    def __init__(
        self,
        params: Mapping[str, str | Iterable[object]] | None = None,
        *,
        configs: str | os.PathLike[str] | Iterable[Mapping[str, object]] | None = None,
        where: str | None = None,
    ) -> None:
        self._params = {name: _values(name, values) for name, values in (params or {}).items()}
        self._configs: Path | list[dict[str, str]] = [{}]
        if isinstance(configs, (str, os.PathLike)):
            self._configs = Path(configs).absolute()
            if self._configs.exists() and not self._configs.is_file():
                raise ConfigError(f"{configs} is read more than once, so it must be a file")
        elif configs is not None:
            self._configs = [{name: value_text(value) for name, value in config.items()} for config in configs]

        given = self._given()
        first = next(given, {})
        for config in given:  # to the end, so that a fault on the last line is heard of before the first compile
            if config.keys() != first.keys():
                raise ConfigError(f"the configurations {first} and {config} do not have the same parameters")
        self._names = (*first, *self._params)
        for name in self._names:
            if not isinstance(name, str) or not NAME.fullmatch(name):
                raise ConfigError(f"{name!r} cannot be a parameter, because it cannot be a macro's name")
            if self._names.count(name) > 1:
                raise ConfigError(f"{name} is both a parameter and a column of the configurations: keep one")
        self._where = Expression(where, self._names, "the condition") if where else None

    @property
    def names(self) -> tuple[str, ...]:
        return self._names

    def __iter__(self) -> Iterator[dict[str, str]]:
        for given in self._given():
            yield from filter(self._where or (lambda _: True), _product(given, list(self._params.items())))

    def _given(self) -> Iterator[dict[str, str]]:
        return read_configs(self._configs) if isinstance(self._configs, Path) else iter(self._configs)


def _product(config: dict[str, str], params: list[tuple[str, list[Sequence[object]]]]) -> Iterator[dict[str, str]]:
    """Unlike itertools.product, this does not unroll a range."""
    if not params:
        yield config
        return
    (name, runs), *rest = params
    for run in runs:
        for value in run:
            yield from _product({**config, name: value_text(value)}, rest)


def _values(name: str, values: str | Iterable[object]) -> list[Sequence[object]]:
    runs: list[Sequence[object]]
    if isinstance(values, str):
        runs = [_run(name, item.strip()) for item in _split(values)]
    elif isinstance(values, Iterable):
        runs = [values if isinstance(values, range) else list(values)]
    else:
        runs = [[values]]
    if not any(runs):
        raise ConfigError(f"the parameter {name} has no values")
    return runs


def _split(text: str) -> list[str]:
    """At the commas outside brackets, so that pair<int,float> is one value."""
    items, depth = [""], 0
    for piece in re.findall(r'"[^"]*"|<<|.', text, re.DOTALL):
        depth = max(depth + (piece in ("(", "<", "{", "[")) - (piece in (")", ">", "}", "]")), 0)
        if piece == "," and not depth:
            items.append("")
        else:
            items[-1] += piece
    return text.split(",") if depth else items


def _run(name: str, item: str) -> Sequence[object]:
    if not (match := _RANGE.fullmatch(item)):
        if not item or re.match(r"-?\d+\s*(\.\.|:)", item):
            raise ConfigError(
                f"{name} has the value {item!r}: write values like 16,32 and ranges like 1..8, 32..256:32 or 16..256*2"
            )
        return [item]
    first, last, step = int(match[1]), int(match[2]), int(match[4] or 1)
    if first > last or step < 1 or (match[3] == "*" and (step < 2 or first < 1)):
        raise ConfigError(f"the range {item} of {name} never gets from its first value to its last")
    if match[3] != "*":
        return range(first, last + 1, step)
    return [value for power in range(last.bit_length()) if (value := first * step**power) <= last]
