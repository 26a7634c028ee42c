"""What a compile made."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol, runtime_checkable

from .._base.errors import ConfigError, ToolUnavailable
from .._base.records import FrozenMap, V, public
from .._system import per_process

if TYPE_CHECKING:
    from .._cuda.cubin import Kernel
    from .diagnostics import Diagnostic

OUTPUTS = ("cubin", "ptx", "ltoir", "optixir", "tileir")


@public
@dataclass(frozen=True, kw_only=True)
class Binary:
    """The result of a compile or a link. Each output is as NVRTC made it (PTX without its final NUL), or None.

    A hit keeps the compile's `seconds`, `method`, `explanation` and `fallback`.
    """

    arch: str
    cubin: bytes | None = field(default=None, repr=False)
    ptx: bytes | None = field(default=None, repr=False)
    ltoir: bytes | None = field(default=None, repr=False)
    optixir: bytes | None = field(default=None, repr=False)
    tileir: bytes | None = field(default=None, repr=False)
    log: str = ""
    lowered_names: Mapping[str, str] = field(default_factory=FrozenMap)
    seconds: float = field(default=0.0, compare=False)
    cached: bool = field(default=False, compare=False)
    origin: Literal["compiled", "cache", "pack"] = field(default="compiled", compare=False)
    method: Literal["plain", "minimal", "checkpoint"] = field(default="plain", compare=False)
    explanation: str = field(default="", compare=False)
    fallback: tuple[str, ...] | None = field(default=None, compare=False)  # the flags added after NVRTC died
    _headers: tuple[str, ...] | None = field(default=None, repr=False, compare=False)  # the user's, if known
    # Its flags for the stages after the front end, which a link or an assembler needs again. None if not known.
    _flags: tuple[str, ...] | None = field(default=None, repr=False, compare=False)
    _wanted_arch: str = field(default="", repr=False, compare=False)  # its job's, if a pack served a lower one
    _supplement: bytes = field(default=b"", repr=False, compare=False)  # what its diagnostics need beside the log

    def __getstate__(self) -> dict[str, Any]:
        return _pickled_fields(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self)["origin"] = "cache" if state["cached"] else "compiled"  # which earlier releases did not pickle
        vars(self).update(_pickled_fields(state))  # the first release pickled the kernels that it had read, too

    @property
    def diagnostics(self) -> tuple[Diagnostic, ...]:
        """The log's warnings and remarks as records, in order."""
        return read_diagnostics(self.log, self._supplement)

    @property
    def kernels(self) -> Mapping[str, Kernel]:
        """Each kernel's resources, by symbol, name expression or plain name, read from the cubin. Empty without one."""
        with per_process.importing:
            from .._cuda.cubin import read_kernels
        return self._by_name("kernel", lambda cubin: read_kernels(cubin, self.log))

    @property
    def constants(self) -> Mapping[str, bytes]:
        """The initial bytes of each `__constant__` variable, by the same kinds of name as `kernels`."""
        with per_process.importing:
            from .._cuda.cubin import read_constants
        return self._by_name("constant", read_constants)

    def _by_name(self, kind: str, read: Callable[[bytes], Mapping[str, V]]) -> Mapping[str, V]:
        with per_process.importing:
            from .._cuda.symbols import ByName
        # Not cached_property, whose lock (before Python 3.12) a fork could leave held.
        found: Mapping[str, V] | None = vars(self).get(f"_{kind}s")
        if found is None:
            by_symbol = {} if self.cubin is None else read(self.cubin)
            found = vars(self)[f"_{kind}s"] = ByName(kind, by_symbol, self.lowered_names)
        return found

    def disassemble(self) -> str:
        """The machine code as SASS. PTX alone is assembled first, with the flags that the job had for ptxas."""
        with per_process.importing:
            from .._cuda.tools import assemble, disassemble
        if self.cubin is not None:
            return disassemble(self.cubin)
        if self.ptx is not None:
            return disassemble(assemble(self.ptx, self.arch, self._flags or ()))
        raise ConfigError("there is neither a cubin nor PTX to disassemble: link LTO IR first, with Pool.link")

    def to_object_code(self) -> Any:
        """Wraps the binary in a `cuda.core.ObjectCode`, whose `get_kernel` takes name expressions too."""
        try:
            from cuda.core import ObjectCode
        except ImportError as error:
            raise ToolUnavailable(f"to_object_code needs cuda.core ({error}): pip install cuda-core") from error

        names = {name: symbol.encode() for name, symbol in self.lowered_names.items()}
        for kind in ("cubin", "ptx", "ltoir"):
            if (code := getattr(self, kind)) is not None:
                return getattr(ObjectCode, f"from_{kind}")(code, symbol_mapping=names)
        raise ConfigError("cuda.core takes a cubin, PTX or LTO IR, and this binary has none of them")


@runtime_checkable
class ObjectCode(Protocol):
    """Stands in for `cuda.core.ObjectCode`, which takes half a second to import."""

    @property
    def code(self) -> Any: ...  # its bytes, or the path of its file

    @property
    def symbol_mapping(self) -> Mapping[str, Any]: ...


LinkInput = Binary | ObjectCode | bytes | str | os.PathLike[str]


def read_diagnostics(log: str, supplement: bytes) -> tuple[Diagnostic, ...]:
    with per_process.importing:
        from .diagnostics import diagnostics_of
    return diagnostics_of(log, supplement)


def _pickled_fields(state: Mapping[str, Any]) -> dict[str, Any]:
    """Picks the fields that a pickle keeps. The rest is of this machine, or can be read from the cubin again."""
    kept = "_flags", "_supplement", "_wanted_arch"
    return {name: value for name, value in state.items() if name in kept or not name.startswith("_")}
