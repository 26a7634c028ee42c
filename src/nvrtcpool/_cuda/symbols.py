"""Finds a kernel by the name that it has in the source."""

import re
from typing import TYPE_CHECKING

from .._base.records import FrozenMap

if TYPE_CHECKING:
    from .cubin import Kernel


class Kernels(FrozenMap[str, "Kernel"]):
    """Its keys are symbols and name expressions. It also finds a plain name, with or without namespaces."""

    def __getitem__(self, name: str) -> "Kernel":
        if name in self._items:
            return self._items[name]
        names = {kernel.symbol: f"::{plain_name(kernel.symbol)}" for kernel in self._items.values()}
        wanted = f"::{str(name).removeprefix('::')}"
        exact = [symbol for symbol, each in names.items() if each == wanted]
        found = exact or [symbol for symbol, each in names.items() if each.endswith(wanted) and name[:2] != "::"]
        if len(found) == 1:
            return self._items[found[0]]
        listed = ", ".join(self._described(symbol) for symbol in found or names) or "none"
        raise KeyError(
            f"{name!r} could be any of: {listed}" if found else f"there is no kernel {name!r}; there are: {listed}"
        )

    def __reduce__(self) -> tuple[type, tuple[dict[str, "Kernel"]]]:
        return dict, (self._items,)

    def _described(self, symbol: str) -> str:
        expressions = (name for name, kernel in self._items.items() if kernel.symbol == symbol and name != symbol)
        name = next(expressions, plain_name(symbol))
        return name if name == symbol else f"{name} ({symbol})"


def first_kernel(ptx: bytes) -> str:
    """Its symbol, or nothing."""
    return found[1].decode() if (found := re.search(rb"\.entry ([\w$]+)", ptx)) else ""


def plain_name(symbol: str) -> str:
    """`ns::axpy` for `_ZN2ns4axpyIfEEvPT_`. A kernel is never a member, so nothing but namespaces precedes its name."""
    if not (start := re.search(r"^(?:__nv_static_\w+?_)?_Z(N?)", symbol)):
        return symbol
    parts: list[str] = []
    position = start.end()
    while (start[1] or not parts) and (length := re.match(r"L?(\d+)", symbol[position:])):
        position += length.end() + int(length[1])
        parts.append(symbol[position - int(length[1]) : position])
    return "::".join(part for part in parts if not part.startswith(("_INTERNAL_", "_GLOBAL__N_"))) or symbol
