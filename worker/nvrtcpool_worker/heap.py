"""Keeps the memory for a precompiled header from one compile to the next.

For each compile NVRTC maps the header's file privately, in thousands of pieces, writes to most of their pages, and
finally maps fresh memory over them all. The 50,000 page faults take up to half of the compile. Reading the pieces into
pages that stay, and zeroing those afterwards, leaves the same bytes at the same addresses without a fault. No option
asks for that, so for the length of such a compile the library's pointer to `mmap` points here.

Huge pages would need no memory between compiles, but a virtual machine that returns free ones to its host takes a
second to get them back.
"""

import ctypes
import mmap
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import c_int, c_int64, c_size_t, c_ssize_t, c_void_p

_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_MAP_FIXED = 0x10
_FROM_FILE = mmap.MAP_PRIVATE | _MAP_FIXED
_FRESH = _FROM_FILE | mmap.MAP_ANONYMOUS

_libc = ctypes.CDLL(None)
_Mmap = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_size_t, c_int, c_int, c_int, c_int64)
_mmap = _Mmap(("mmap", _libc))
_pread = ctypes.CFUNCTYPE(c_ssize_t, c_int, c_void_p, c_size_t, c_int64)(("pread", _libc))
_mprotect = ctypes.CFUNCTYPE(c_int, c_void_p, c_size_t, c_int)(("mprotect", _libc))


class Heap:
    def __init__(self, library: str) -> None:
        """Some releases fill in the pointer only at their first `mmap`, so a header must have been made already."""
        self._pointer = _find_pointer(library)
        self._callback = _Mmap(self._map)
        self._filled = self._kept = range(0)  # addresses: read into by this compile, and left by the last

    @property
    def size(self) -> int:
        return len(self._kept)

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Surrounds one compile. If the pointer cannot be found or written, NVRTC maps as it always does."""
        self._point_at(self._callback)
        try:
            yield
        finally:
            self._point_at(_mmap)
            self._filled = range(0)

    def release(self) -> None:
        """Due before NVRTC is called for anything else, which may need the memory or move the heap."""
        if self._kept:
            _mmap(self._kept.start, len(self._kept), _READ_WRITE, _FRESH, -1, 0)
            self._kept = range(0)

    def _map(self, address: int | None, size: int, protection: int, flags: int, file: int, offset: int) -> int | None:
        if address is not None and flags & _MAP_FIXED:
            filled, self._filled, end = self._filled, range(0), address + size
            if (protection, flags) == (_READ_WRITE, _FROM_FILE) and _pread(file, address, size, offset) == size:
                self._filled = range(min(filled.start or address, address), max(filled.stop, end))
                return address
            if (protection, flags) == (_READ_WRITE, _FRESH) and address == filled.start and filled.stop < end:
                ctypes.memset(address, 0, len(filled))
                self._kept = filled
                rest = _mmap(filled.stop, end - filled.stop, protection, flags, file, offset)
                if rest == filled.stop:
                    return address
        mapped: int | None = _mmap(address, size, protection, flags, file, offset)
        return mapped

    def _point_at(self, function: "ctypes._FuncPointer") -> None:
        if self._pointer is None:
            return
        address, protection = self._pointer
        page = address - address % mmap.PAGESIZE
        if _mprotect(page, mmap.PAGESIZE, _READ_WRITE) == 0:
            c_void_p.from_address(address).value = ctypes.cast(function, c_void_p).value
            _mprotect(page, mmap.PAGESIZE, protection)


def _find_pointer(library: str) -> tuple[int, int] | None:
    """Where the library's global offset table holds the address of `mmap`, and that page's protection."""
    wanted = struct.pack("P", ctypes.cast(_mmap, c_void_p).value)
    with suppress(OSError):
        for start, end, protection in reversed(list(_data_segments(library))):  # the table lies near the end
            offset = ctypes.string_at(start, end - start).find(wanted)
            if offset >= 0 and offset % len(wanted) == 0:
                return start + offset, protection
    return None


def _data_segments(library: str) -> Iterator[tuple[int, int, int]]:
    protections = {b"r--p": mmap.PROT_READ, b"rw-p": _READ_WRITE}
    path = os.fsencode(os.path.realpath(library))
    with open("/proc/self/maps", "rb") as maps:
        for line in maps:
            span, permissions, *_, name = line.rstrip(b"\n").split(maxsplit=5)
            if name == path and permissions in protections:
                start, end = span.split(b"-")
                yield int(start, 16), int(end, 16), protections[permissions]
