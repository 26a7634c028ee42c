"""Reads kernels' resources and constants from a cubin. Asking ptxas (-v) would change the cubin's bytes."""

import hashlib
import math
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from .._base.errors import ConfigError
from .._base.records import public
from .elf import Elf, Symbol
from .hardware import threads_that_fit
from .symbols import plain_name

_ENTRY = 0x10  # in a symbol's `other`
_CONSTANTS = ".nv.constant3"  # the section of the program's own __constant__ variables

# Attributes in the .nv.info sections, under the names that `cuobjdump -elf` prints after EIATTR_.
_MAX_THREADS, _REQNTID, _FRAME_SIZE, _MIN_STACK_SIZE, _REGCOUNT, _NUM_BARRIERS = 0x05, 0x10, 0x11, 0x12, 0x2F, 0x4C
_PARAM_CBANK, _EXTERNS, _MAXREG_COUNT, _CTA_PER_CLUSTER = 0x0A, 0x0F, 0x1B, 0x3D
# A digest covers all of a kernel's attributes but these. Two hold indexes of symbols, which move with the rest of the
# program. The third is the limit on registers that the compiler was given, and a launch needs only those that it used.
_NOT_IN_DIGEST = _PARAM_CBANK, _EXTERNS, _MAXREG_COUNT
_SIZED = 4  # the format of an attribute whose two value bytes give the length of what follows
_UNKNOWN = 0xFFFFFFFF

_RESERVED_SHARED = 1024  # from sm_90, a kernel's section includes the driver's share
_SPILLS = re.compile(r"entry function '(\S+)'|Function properties for (\S+)\n.*?(\d+) bytes spill stores")


@public
@dataclass(frozen=True, kw_only=True)
class Kernel:
    """The resources that one compiled kernel uses."""

    symbol: str
    registers: int  # a thread
    shared_bytes: int  # static, as ptxas reports it
    stack_bytes: int  # a thread, with the functions that it calls
    constant_bytes: int  # the program's __constant__ data
    max_threads: int  # a block: what its launch bounds and its registers allow
    barriers: int
    code_digest: str  # equal for equal machine code, constants and launch attributes, whatever the kernels' names
    spill_bytes: int | None  # spill stores, with the functions that it calls; known only from the log of `verbose`
    cluster_dims: tuple[int, int, int] | None = None  # as `__cluster_dims__` fixes them
    code_bytes: int = 0  # of its machine code. Only a kernel that an earlier release pickled has 0

    @property
    def name(self) -> str:
        """As the source has it, with namespaces and without template arguments."""
        return plain_name(self.symbol)


def read_kernels(cubin: bytes, log: str) -> dict[str, Kernel]:
    """Describes each kernel of a cubin, by its symbol. Spills are known only if ptxas has listed them in the log."""
    spills, entry = {}, ""
    for compiling, function, count in _SPILLS.findall(log):
        entry = compiling or entry
        if function:  # a kernel may have its own copy of a function, whose symbol is then $KERNEL$FUNCTION
            spills[function] = spills[f"${entry}${function}"] = int(count)
    with _reading(cubin) as elf:
        return {kernel.symbol: kernel for kernel in _kernels(elf, spills)}


def read_constants(cubin: bytes) -> dict[str, bytes]:
    """Reads the initial bytes of each `__constant__` variable, by its symbol."""
    with _reading(cubin) as elf:
        data = elf.data(_CONSTANTS)
        return {
            symbol.name: data[symbol.value : symbol.value + symbol.size]
            for symbol in elf.symbols
            if symbol.section and symbol.section.name == _CONSTANTS != symbol.name
        }


@contextmanager
def _reading(cubin: bytes) -> Iterator[Elf]:
    """Parses a cubin, and turns any sign of damage within the block into a ConfigError."""
    try:
        yield Elf(cubin)
    except (ValueError, LookupError, struct.error) as error:
        reason = error if type(error) is ValueError else "its tables contradict each other"
        raise ConfigError(f"the cubin is damaged ({reason}): compile it again") from None


def _kernels(elf: Elf, spills: dict[str, int]) -> Iterator[Kernel]:
    """Yields each entry function of the cubin, with the figures from its attributes and sections."""
    figures: dict[tuple[int, int], int] = {}
    for attribute, value in _attributes(elf.data(".nv.info")):
        if attribute in (_REGCOUNT, _FRAME_SIZE, _MIN_STACK_SIZE):
            index, figure = struct.unpack("<II", value)
            figures[attribute, index] = figure

    for index, symbol in enumerate(elf.symbols):
        if not (symbol.other & _ENTRY and symbol.section and symbol.section.name == f".text.{symbol.name}"):
            continue
        own = dict(_attributes(elf.data(f".nv.info.{symbol.name}")))
        registers = figures[_REGCOUNT, index]
        shared = elf.size(f".nv.shared.{symbol.name}")
        if elf.sm >= 90 and not elf.relocatable:
            shared = max(shared - _RESERVED_SHARED, 0)
        stack = figures.get((_MIN_STACK_SIZE, index), _UNKNOWN)
        bounds = [
            math.prod(struct.unpack("<3I", own[attribute]))
            for attribute in (_MAX_THREADS, _REQNTID)
            if attribute in own
        ]
        yield Kernel(
            symbol=symbol.name,
            registers=registers,
            shared_bytes=shared,
            stack_bytes=figures.get((_FRAME_SIZE, index), 0) if stack == _UNKNOWN else stack,
            constant_bytes=elf.size(_CONSTANTS),
            max_threads=min([threads_that_fit(elf.sm, registers), *bounds]),
            barriers=own[_NUM_BARRIERS][0] if _NUM_BARRIERS in own else symbol.section.flags >> 20 & 0x1F,
            code_bytes=symbol.section.size,
            code_digest=_digest(elf, symbol.name, registers, shared),
            spill_bytes=_spills(elf, symbol.name, spills),
            cluster_dims=struct.unpack("<3I", own[_CTA_PER_CLUSTER]) if _CTA_PER_CLUSTER in own else None,
        )


def _spills(elf: Elf, kernel: str, spills: dict[str, int]) -> int | None:
    """Adds up the spilled bytes of a kernel and of all the functions that it calls.

    None if the log lacks the kernel.
    """
    if kernel not in spills:
        return None
    reached = [kernel]
    for name in reached:  # which grows as we go
        callees = (symbol.name for _, _, symbol, _ in elf.relocations(f".text.{name}"))
        reached += (
            callee for callee in dict.fromkeys(callees) if callee not in reached and f".text.{callee}" in elf.sections
        )
    copies = (symbol.name for symbol in elf.symbols if symbol.name.startswith(f"${kernel}$"))
    return sum(spills.get(name, 0) for name in (*reached, *copies))


def _attributes(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Yields the number and the value of each attribute in an .nv.info section."""
    position = 0
    while position < len(data):
        form, attribute, size = struct.unpack_from("<BBH", data, position)
        start, end = (position + 4, position + 4 + size) if form == _SIZED else (position + 2, position + 4)
        if not 1 <= form <= _SIZED or end > len(data):
            raise ValueError("an attribute is malformed")
        yield attribute, data[start:end]
        position = end


def _digest(elf: Elf, kernel: str, registers: int, shared: int) -> str:
    """Identifies what a launch of the kernel does.

    It covers the attributes by which the driver launches the kernel, its code, the constant banks, and all that
    relocations in them lead to: functions, and initial data.
    """
    attributes = [pair for pair in _attributes(elf.data(f".nv.info.{kernel}")) if pair[0] not in _NOT_IN_DIGEST]
    banks = [name for name in elf.sections if re.fullmatch(rf"\.nv\.constant\d+(\.{re.escape(kernel)})?", name)]
    reached = [f".text.{kernel}", *sorted(banks)]

    def location(symbol: Symbol) -> tuple[int, int] | str:
        if symbol.section is None:
            return symbol.name
        if symbol.section.name not in reached:
            reached.append(symbol.section.name)
        return reached.index(symbol.section.name), symbol.value

    digest = hashlib.sha256(ascii((registers, shared, attributes)).encode())
    for name in reached:  # which grows as we go
        links = [(offset, kind, location(symbol), addend) for offset, kind, symbol, addend in elf.relocations(name)]
        digest.update(ascii((elf.size(name), links)).encode() + elf.data(name))
    return digest.hexdigest()
