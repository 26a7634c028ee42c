"""The little of 64-bit ELF that reading a cubin takes. Raises ValueError or struct.error for a damaged file."""

import struct
from dataclasses import dataclass

from nvrtcpool_worker.common.wire import from_c

_HEADER = struct.Struct("<4sBBBBB7xHHIQQQIHHHHHH")
_SECTION = struct.Struct("<IIQQQQIIQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_RELOCATABLE, _CUDA = 1, 190
_SYMBOL_TABLE, _NO_BITS = 2, 8


@dataclass(frozen=True, kw_only=True)
class Section:
    """One section of an ELF file. If it takes no room in the file, it has a size but no data."""

    name: str
    flags: int
    size: int
    data: bytes


@dataclass(frozen=True, kw_only=True)
class Symbol:
    """One entry of the symbol table. Its `section` is None if no section of this file defines it."""

    name: str
    other: int
    section: Section | None
    value: int
    size: int


class Elf:
    """A cubin's sections and symbols. A section that is missing reads as empty."""

    def __init__(self, image: bytes) -> None:
        if not image.startswith(b"\x7fELF\x02\x01"):
            raise ValueError("it is not a 64-bit ELF file")
        _, _, _, _, _, abi, kind, machine, _, _, _, table, flags, _, _, _, _, count, names = _HEADER.unpack_from(image)
        if machine != _CUDA:
            raise ValueError("it is not for a GPU")
        self.relocatable: bool = kind == _RELOCATABLE
        self.sm: int = (flags >> 8 if abi >= 8 else flags) & 0xFF

        def cut(offset: int, size: int) -> bytes:
            if offset + size > len(image):
                raise ValueError("it is cut short")
            return image[offset : offset + size]

        headers = list(_SECTION.iter_unpack(cut(table, count * _SECTION.size)))
        contents = [b"" if header[1] == _NO_BITS else cut(header[4], header[5]) for header in headers]
        sections = [
            Section(name=_string(contents[names], header[0]), flags=header[2], size=header[5], data=data)
            for header, data in zip(headers, contents, strict=True)
        ]
        self.sections = {section.name: section for section in sections}

        tables = [(data, contents[h[6]]) for h, data in zip(headers, contents, strict=True) if h[1] == _SYMBOL_TABLE]
        if not tables:
            raise ValueError("it has no symbol table")
        symbols, strings = tables[0]
        self.symbols = [
            Symbol(
                name=_string(strings, name),
                other=other,
                section=sections[index] if 0 < index < count else None,
                value=value,
                size=size,
            )
            for name, _, other, index, value, size in _SYMBOL.iter_unpack(symbols)
        ]

    def data(self, name: str) -> bytes:
        return self.sections[name].data if name in self.sections else b""

    def size(self, name: str) -> int:
        return self.sections[name].size if name in self.sections else 0

    def relocations(self, name: str) -> list[tuple[int, int, Symbol, int]]:
        """The offset, type, symbol and addend of each relocation within a section."""
        plain = [(*entry, 0) for entry in struct.iter_unpack("<QII", self.data(f".rel{name}"))]
        entries = [*plain, *struct.iter_unpack("<QIIq", self.data(f".rela{name}"))]
        return [(offset, kind, self.symbols[symbol], addend) for offset, kind, symbol, addend in entries]


def _string(table: bytes, offset: int) -> str:
    return from_c(table[offset : table.index(0, offset)])
