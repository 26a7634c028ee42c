"""The configurations of a sweep. They are made one at a time, and never held."""

import copy
import math
import os
import random
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path

from .. import ConfigError
from .._base.text import macro_text
from ._configs import NAME, read_configs
from ._expression import Condition, macro_values
from ._text import as_in_cpp

_DRAWS, _ENOUGH_KEPT = 100_000, 30  # for an estimate
_MAX_DRAWS = 1_000_000  # for a sample
_RANGE = re.compile(r"(-?\d+)\s*\.\.\s*(-?\d+)\s*(?:([:*])\s*(\d+))?")


class Space:
    """Every combination of `params`, with every one of `configs`, for which `where` is true. Values are text.

    Args:
        params: Each parameter's values: a sequence, or text such as "16,32", "1..8", "32..256:32" or "16..256*2".
        configs: Whole configurations: a sequence of mappings, or the path of a CSV, JSON or JSON Lines file.
        where: Arithmetic and comparisons over the parameters, such as "BX * BY <= 1024".
        templates: Like `params`, but they only fill {NAME}, and are no macros. None marks a column of `configs`.
        constants: Further names for `where`, such as the job's `defines`.
    """

    def __init__(
        self,
        params: Mapping[str, str | Iterable[object]] | None = None,
        *,
        configs: str | os.PathLike[str] | Iterable[Mapping[str, object]] | None = None,
        where: str | None = None,
        templates: Mapping[str, str | Iterable[object] | None] | None = None,
        constants: Mapping[str, object] | None = None,
    ) -> None:
        self._params = {name: _values(name, values) for name, values in (params or {}).items()}
        self._templates = tuple(templates or ())
        for name, values in (templates or {}).items():
            if name in self._params:
                raise ConfigError(f"{name} is both a macro and a template parameter: keep one")
            if values is not None:
                self._params[name] = _values(name, values)
        self._configs: Path | list[dict[str, str]] = [{}]
        self._file: Path | None = None  # of the configurations, also in a sample
        if isinstance(configs, (str, os.PathLike)):
            self._configs = self._file = Path(configs).absolute()
            if self._configs.exists() and not self._configs.is_file():
                raise ConfigError(f"{configs} is read more than once, so it must be a file")
        elif configs is not None:
            self._configs = [{name: macro_text(value) for name, value in config.items()} for config in configs]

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
        if missing := [name for name in self._templates if name not in self._names]:
            raise ConfigError(
                f"the template parameter {missing[0]} has no values, and is no column of the configurations"
            )
        self._where = Condition(where, self._names, "the condition", macro_values(constants or {})) if where else None

    @property
    def names(self) -> tuple[str, ...]:
        return self._names

    @property
    def templates(self) -> tuple[str, ...]:
        return self._templates

    def count(self, effort: float = math.inf) -> int | None:
        """The number of configurations, or None if `where` would have to be tried more than `effort` times."""
        used = self._where.used if self._where else ()
        free = math.prod(_size(runs) for name, runs in self._params.items() if name not in used)
        bound = [(name, runs) for name, runs in self._params.items() if name in used]
        given = sum(1 for _ in self._given())
        if self._where is None:
            return given * free
        if given * math.prod(_size(runs) for _, runs in bound) > effort:
            return None
        return free * sum(bool(self._where(config)) for each in self._given() for config in _product(each, bound))

    def estimate(self, draws: int = _DRAWS) -> int:
        """About what `count` would give, from the share of random combinations that `where` keeps."""
        total, kept = self._tried(draws)
        return total * kept // draws

    def sample(self, size: int, seed: int = 0) -> "Space":
        """A space of `size` configurations drawn evenly from this space, or of all if it has fewer."""
        if size < 1:
            raise ConfigError(f"a sample must have at least one configuration, not {size}")
        total, combination = self._numbered()
        numbers = islice(_shuffled(total, random.Random(seed)), _MAX_DRAWS + size)
        drawn = list(islice(filter(self._where or (lambda _: True), map(combination, numbers)), size))
        if len(drawn) < size and total > _MAX_DRAWS + size:
            raise ConfigError(f"the condition kept only {len(drawn)} of {_MAX_DRAWS:,} draws: narrow the parameters")
        sample = copy.copy(self)
        sample._params, sample._configs, sample._where = {}, drawn, None
        return sample

    def _size_in_words(self, effort: float) -> str:
        """Where few draws are kept, an estimate is mostly chance. The bound holds 999 times in 1,000."""
        if (exact := self.count(effort)) is not None:
            return str(exact)
        total, kept = self._tried(_DRAWS)
        if kept >= _ENOUGH_KEPT:
            return f"about {total * kept // _DRAWS}"
        return f"probably at most {total * math.ceil(kept + 3 * math.sqrt(kept) + 7) // _DRAWS}"

    def _tried(self, draws: int) -> tuple[int, int]:
        """How many combinations there are before `where`, and how many random ones it keeps."""
        total, combination = self._numbered()
        generator, where = random.Random(0), self._where or (lambda _: True)
        return total, total and sum(bool(where(combination(generator.randrange(total)))) for _ in range(draws))

    def _numbered(self) -> tuple[int, Callable[[int], dict[str, str]]]:
        """How many combinations there are before `where`, and the way from a number to one of them."""
        given, sizes = list(self._given()), [_size(runs) for runs in self._params.values()]

        def combination(number: int) -> dict[str, str]:
            number, position = divmod(number, len(given))
            config = dict(given[position])
            for (name, runs), size in zip(self._params.items(), sizes, strict=True):
                number, position = divmod(number, size)
                config[name] = macro_text(_value_at(runs, position))
            return config

        return len(given) * math.prod(sizes), combination

    def __iter__(self) -> Iterator[dict[str, str]]:
        for given in self._given():
            yield from filter(self._where or (lambda _: True), _product(given, list(self._params.items())))

    def _given(self) -> Iterator[dict[str, str]]:
        return read_configs(self._configs) if isinstance(self._configs, Path) else iter(self._configs)


def _size(runs: list[Sequence[object]]) -> int:
    """`len` fails on a range that is longer than a machine word can count."""
    return sum(run.index(run[-1]) + 1 if run and isinstance(run, range) else len(run) for run in runs)


def _value_at(runs: list[Sequence[object]], position: int) -> object:
    for run in runs:
        if position < (size := _size([run])):
            break
        position -= size
    return run[position]


def _shuffled(total: int, generator: random.Random) -> Iterator[int]:
    """A Fisher-Yates shuffle of range(total) that holds only the positions it has touched."""
    moved: dict[int, int] = {}
    for done in range(total):
        position = generator.randrange(done, total)
        yield moved.get(position, position)
        moved[position] = moved.pop(done, done)


def _product(config: dict[str, str], params: list[tuple[str, list[Sequence[object]]]]) -> Iterator[dict[str, str]]:
    """Unlike itertools.product, this does not unroll a range."""
    if not params:
        yield config
        return
    (name, runs), *rest = params
    for run in runs:
        for value in run:
            yield from _product({**config, name: macro_text(value)}, rest)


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
        return [as_in_cpp(item)]
    first, last, step = int(match[1]), int(match[2]), int(match[4] or 1)
    if first > last or step < 1 or (match[3] == "*" and (step < 2 or first < 1)):
        raise ConfigError(f"the range {item} of {name} never gets from its first value to its last")
    if match[3] != "*":
        return range(first, last + 1, step)
    return [value for power in range(last.bit_length()) if (value := first * step**power) <= last]
