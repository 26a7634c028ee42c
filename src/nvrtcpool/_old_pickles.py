"""Opens the first release's pickles, by standing in for the private modules that they name."""

import sys
from typing import Any

from nvrtcpool_worker.common import wire

_MODULES = (
    *(f"nvrtcpool._{name}" for name in ("cubin", "evidence", "frozen", "target", "task")),
    "nvrtcpool_worker.wire",
)

Link = wire.Link


def install() -> None:
    sys.modules.update(dict.fromkeys(_MODULES, sys.modules[__name__]))


class Compile:
    """It had one more field at its end."""

    def __new__(cls, *fields: Any) -> Any:
        return wire.Compile(*fields[:-1])


class Evidence:
    """It was a named tuple."""

    def __new__(cls, request: Any, timeout: float, version: Any, read: tuple[str, ...]) -> Any:
        return __getattr__("Reproducer")(request, timeout, version, read or None)


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(sys.modules["nvrtcpool"], name)
