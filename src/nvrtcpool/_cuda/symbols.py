"""Finds a kernel or a variable by the name that it has in the source."""

import re
from collections.abc import Iterable, Mapping

from .._base.records import FrozenMap, V


class ByName(FrozenMap[str, V]):
    """Kernels or constants by symbol or name expression. It also finds a plain name, with or without namespaces."""

    def __init__(self, kind: str, by_symbol: Mapping[str, V], lowered_names: Mapping[str, str]) -> None:
        expressions = {name: symbol for name, symbol in lowered_names.items() if symbol in by_symbol}
        super().__init__({**by_symbol, **{name: by_symbol[symbol] for name, symbol in expressions.items()}})
        self._kind, self._symbols, self._expressions = kind, list(by_symbol), expressions

    def __getitem__(self, name: str) -> V:
        if name in self._items:
            return self._items[name]
        found = _named(str(name), self._symbols)
        if len(found) == 1:
            return self._items[found[0]]
        listed = ", ".join(map(self._described, found or self._symbols)) or "none"
        problem = f"{name!r} could be any of" if found else f"there is no {self._kind} {name!r}; there are"
        raise KeyError(f"{problem}: {listed}")

    def __reduce__(self) -> tuple[type, tuple[dict[str, V]]]:
        return dict, (self._items,)

    def _described(self, symbol: str) -> str:
        """A symbol as an error message lists it: by its name in the source, and then the symbol if that differs."""
        expressions = (name for name, lowered in self._expressions.items() if lowered == symbol != name)
        name = next(expressions, plain_name(symbol))
        return name if name == symbol else f"{name} ({symbol})"


def _named(name: str, symbols: Iterable[str]) -> list[str]:
    """The symbols that a plain name fits best.

    The whole name fits best. Next, it may leave out outer namespaces or inner ones, since a symbol does not say which
    of them are inline. Last, it may leave out both.
    """
    parts = [re.escape(part) for part in name.removeprefix("::").split("::")]
    whole, with_gaps = "::".join(parts), "::(?:.+::)?".join(parts)
    outer = "" if name.startswith("::") else "(?:.+::)?"
    names = {symbol: plain_name(symbol) for symbol in symbols}
    for pattern in whole, f"{outer}{whole}|{with_gaps}", outer + with_gaps:
        if found := [symbol for symbol, plain in names.items() if re.fullmatch(pattern, plain)]:
            return found
    return []


def first_kernel(ptx: bytes) -> str:
    """The symbol of the first kernel in the PTX, or "" if it has none."""
    return found[1].decode() if (found := re.search(rb"\.entry ([\w$]+)", ptx)) else ""


def plain_name(symbol: str) -> str:
    """Demangles a symbol's name and namespaces, without templates or parameters: `ns::axpy` for `_ZN2ns4axpyIfEEvPT_`.

    That is simple, because nothing but namespaces precedes a kernel's name, or a variable's.
    """
    if not (start := re.search(r"^(?:__nv_static_\w+?_)?_Z(N?)", symbol)):
        return symbol
    parts: list[str] = []
    position = start.end()
    while (start[1] or not parts) and (length := re.match(r"L?(\d+)", symbol[position:])):
        position += length.end() + int(length[1])
        parts.append(symbol[position - int(length[1]) : position])
    return "::".join(part for part in parts if not part.startswith(("_INTERNAL_", "_GLOBAL__N_"))) or symbol
