"""Arithmetic and comparisons over a configuration. The text is parsed and walked, never run."""

import ast
import operator
import re
from collections.abc import Callable, Collection, Mapping
from functools import lru_cache
from typing import Any

from .. import ConfigError
from .._base.text import macro_text
from ._text import PLACEHOLDER

Config = Mapping[str, str]
_Value = Callable[[Mapping[str, Any]], Any]

_MAX_BITS = 4096
_LISTS = (ast.Tuple, ast.List)
# `not` would bind more loosely than C's !, and ~ binds as it does.
_C_OPERATORS = {"&&": " and ", "||": " or ", "!": "~"}
_C_INTEGER = re.compile(r"([-+]?)(0[xX][0-9a-fA-F]+|0[bB][01]+|0[0-7]*|[1-9]\d*)[uUlL]{0,3}")
_C_FLOAT = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)[fFlL]?")


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(base, int) and base.bit_length() * abs(exponent) > _MAX_BITS:
        raise OverflowError("the power is too large")
    return base**exponent


_ARITHMETIC: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.LShift: lambda a, b: a * _power(2, b),
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_COMPARISONS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda a, b: a in b,
    ast.NotIn: lambda a, b: a not in b,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {"min": min, "max": max, "abs": abs}


def macro_values(defines: Mapping[str, object]) -> Config:
    return {name: "1" if value is None else macro_text(value) for name, value in defines.items()}


@lru_cache(maxsize=4096)
def value_of(text: str) -> int | float | str:
    """The number that the compiler would read (so 010 is 8), or else the text."""
    if match := _C_INTEGER.fullmatch(text):
        sign, digits = match.groups()
        return int(sign + digits, 8 if digits[0] == "0" and digits.isdigit() else 0)
    if match := _C_FLOAT.fullmatch(text):
        return float(match[1])
    return {"true": 1, "false": 0}.get(text, text)


class Expression:
    takes_other_names = False  # whose values come with each call

    def __init__(self, text: str, names: Collection[str], what: str, constants: Config | None = None) -> None:
        self.what, self._names, self._constants = f"{what} {text!r}", names, constants or {}
        self.used: set[str] = set()
        self.other_names: set[str] = set()
        # C's logical operators, outside strings; and {NAME}, as a name expression has it.
        python = re.sub(r"""('[^']*'|"[^"]*")|&&|\|\||!(?!=)|~""", self._in_python, text)
        python = PLACEHOLDER.sub(r"\1", python)
        try:
            self._value = self._whole(ast.parse(python.strip(), mode="eval").body)
        except ConfigError:
            raise
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise ConfigError(f"{self.what} is not an expression: {getattr(error, 'msg', error)}") from None

    def __call__(self, config: Config, others: Mapping[str, object] | None = None) -> Any:
        try:
            return self._value({**config, **others} if others else config)
        except (ArithmeticError, TypeError, ValueError) as error:
            at = ", ".join(f"{name}={value}" for name, value in config.items() if name in (self.used or config))
            raise ConfigError(f"{self.what} fails at {at}: {error}") from None

    def unknown(self, name: str) -> str:
        known = ", ".join([*self._names, *self._constants]) or "none"
        return f"{self.what} uses {name}, which is not a parameter ({known})"

    def _in_python(self, match: re.Match[str]) -> str:
        if match[0] == "~":
            raise ConfigError(f"{self.what} may hold only arithmetic, comparisons, min, max and abs, not ~")
        return match[1] or _C_OPERATORS[match[0]]

    def _whole(self, node: ast.expr) -> _Value:
        return self._build(node)

    def _build(self, node: ast.expr) -> _Value:
        match node:
            case ast.Constant(value=int() | float() | str() as constant):
                return lambda _: constant
            case ast.Name(id=name) if name in self._names:
                self.used.add(name)
                return lambda config: value_of(config[name])
            case ast.Name(id=name) if name in self._constants:
                return lambda _: value_of(self._constants[name])
            case ast.Name(id="true" | "false" as word):
                return lambda _: value_of(word)
            case ast.Name(id=name) if self.takes_other_names:
                self.other_names.add(name)
                return lambda config: config[name]
            case ast.Name(id=name):
                raise ConfigError(f"{self.unknown(name)}; text needs quotes")
            case ast.Tuple(elts=items) | ast.List(elts=items):
                parts = list(map(self._build, items))
                return lambda config: tuple(part(config) for part in parts)
            case ast.UnaryOp(op=ast.Not() | ast.Invert(), operand=operand):
                inner = self._truth(operand)
                return lambda config: not inner(config)
            case ast.UnaryOp(op=sign, operand=operand) if type(sign) in _ARITHMETIC:
                return self._arithmetic(_ARITHMETIC[type(sign)], [operand])
            case ast.BinOp(op=operation, left=left, right=right) if type(operation) in _ARITHMETIC:
                return self._arithmetic(_ARITHMETIC[type(operation)], [left, right])
            case ast.Call(func=ast.Name(id=name), args=arguments, keywords=[]) if name in _FUNCTIONS:
                return self._arithmetic(_FUNCTIONS[name], arguments)
            case ast.BoolOp(op=logic, values=terms):
                combine = all if isinstance(logic, ast.And) else any
                is_choice = combine is any and isinstance(terms[0], ast.Compare)
                parts = [self._truth(term, is_stray=is_choice) for term in terms]
                return lambda config: combine(part(config) for part in parts)
            case ast.Compare(left=left, ops=ops, comparators=rest) if all(type(op) in _COMPARISONS for op in ops):
                return self._comparison(ops, [left, *rest])
        raise ConfigError(
            f"{self.what} may hold only arithmetic, comparisons, min, max and abs, not {ast.unparse(node)}"
        )

    def _truth(self, node: ast.expr, *, is_stray: bool = False) -> _Value:
        """As in C, a number is true unless it is 0. A list or a text would nearly always be true.

        The 2 of `A == 1 or 2` is stray.
        """
        if isinstance(node, _LISTS) or (isinstance(node, ast.Constant) and (is_stray or isinstance(node.value, str))):
            raise ConfigError(
                f"in {self.what}, {ast.unparse(node)} is neither true nor false: "
                "join conditions with 'and' or 'or', and list values as in 'A in (1, 2)'"
            )
        part = self._build(node)

        def test(config: Config) -> bool:
            if isinstance(value := part(config), str):
                raise TypeError(f"the text {value!r} is neither true nor false: compare it with ==")
            return bool(value)

        return test

    def _comparison(self, ops: list[ast.cmpop], operands: list[ast.expr]) -> _Value:
        for op, left, right in zip(ops, operands, operands[1:], strict=False):
            if isinstance(op, (ast.Eq, ast.NotEq)) and isinstance(left, _LISTS) != isinstance(right, _LISTS):
                raise ConfigError(f"{self.what} compares one value with a list: write 'in' or 'not in'")
            if isinstance(op, (ast.In, ast.NotIn)) and isinstance(getattr(left, "op", None), ast.Invert):
                raise ConfigError(f"in {self.what}, the ! binds more tightly than 'in': write 'A not in (1, 2)'")
        tests, parts = [_COMPARISONS[type(op)] for op in ops], list(map(self._build, operands))
        return lambda config: all(test(parts[i](config), parts[i + 1](config)) for i, test in enumerate(tests))

    def _arithmetic(self, function: Callable[..., Any], operands: list[ast.expr]) -> _Value:
        parts = list(map(self._build, operands))

        def compute(config: Config) -> Any:
            numbers = [part(config) for part in parts]
            for number in numbers:
                if not isinstance(number, (int, float)):
                    raise TypeError(f"{number!r} is not a number")
            return function(*numbers)

        return compute


class Condition(Expression):
    def _whole(self, node: ast.expr) -> _Value:
        return self._truth(node)
