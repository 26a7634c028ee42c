"""Stands in for the private modules that the first release's pickles name."""

import sys
from typing import Any

from nvrtcpool_worker.common import wire

_MODULES = ("_cubin", "_evidence", "_frozen", "_target", "_task")


def install() -> None:
    sys.modules.update({f"nvrtcpool.{name}": sys.modules[__name__] for name in _MODULES})
    sys.modules["nvrtcpool_worker.wire"] = wire


class Evidence:
    """It was a named tuple."""

    def __new__(cls, request: Any, timeout: float, version: Any, read: tuple[str, ...]) -> Any:
        return __getattr__("Reproducer")(request, timeout, version, read or None)


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(sys.modules["nvrtcpool"], name)
