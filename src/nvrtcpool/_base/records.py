"""What the public values need in order to be immutable, and to be pickled under lasting names."""

from collections.abc import ItemsView, Iterable, Iterator, Mapping, ValuesView
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


def public(definition: V) -> V:
    """Labels a definition as `nvrtcpool`'s, so that tracebacks and pickles name no private module, which may move."""
    definition.__module__ = "nvrtcpool"
    return definition


@public
class FrozenMap(Mapping[K, V]):
    """An immutable mapping. Unlike `MappingProxyType`, it can be pickled and hashed."""

    def __init__(self, items: Mapping[K, V] | Iterable[tuple[K, V]] = ()) -> None:
        self._items: dict[K, V] = dict(items)

    def __getitem__(self, key: K) -> V:
        return self._items[key]

    def __iter__(self) -> Iterator[K]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def items(self) -> ItemsView[K, V]:  # `Mapping`'s own views are slow, and every job uses these
        return self._items.items()

    def values(self) -> ValuesView[V]:
        return self._items.values()

    def __hash__(self) -> int:
        return hash(frozenset(self._items.items()))

    def __repr__(self) -> str:
        return repr(self._items)
