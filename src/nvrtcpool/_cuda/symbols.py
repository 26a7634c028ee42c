"""Finds a kernel by the name that it has in the source."""

import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .cubin import Kernel


class Kernels(Mapping[str, "Kernel"]):
    """Its keys are symbols and name expressions. It also finds a plain name, with or without namespaces."""

    def __init__(self, kernels: Mapping[str, "Kernel"]) -> None:
        self._kernels = dict(kernels)

    def __getitem__(self, name: str) -> "Kernel":
        if name in self._kernels:
            return self._kernels[name]
        names = {kernel.symbol: f"::{plain_name(kernel.symbol)}" for kernel in self._kernels.values()}
        wanted = f"::{str(name).removeprefix('::')}"
        exact = [symbol for symbol, each in names.items() if each == wanted]
        found = exact or [symbol for symbol, each in names.items() if each.endswith(wanted) and name[:2] != "::"]
        if len(found) == 1:
            return self._kernels[found[0]]
        listed = ", ".join(self._described(symbol) for symbol in found or names) or "none"
        raise KeyError(
            f"{name!r} could be any of: {listed}" if found else f"there is no kernel {name!r}; there are: {listed}"
        )

    def __iter__(self) -> Iterator[str]:
        return iter(self._kernels)

    def __len__(self) -> int:
        return len(self._kernels)

    def __repr__(self) -> str:
        return repr(self._kernels)

    def __reduce__(self) -> tuple[type, tuple[dict[str, "Kernel"]]]:
        return dict, (self._kernels,)

    def _described(self, symbol: str) -> str:
        expressions = (name for name, kernel in self._kernels.items() if kernel.symbol == symbol and name != symbol)
        name = next(expressions, plain_name(symbol))
        return name if name == symbol else f"{name} ({symbol})"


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
