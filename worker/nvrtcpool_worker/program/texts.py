"""Stops NVRTC where a program's known text ends, and lets the rest be written then.

A program holds one copy of its source and of each in-memory header, and NVRTC reads a copy only as it goes. We point
the program at a copy of ours, in which an unreadable page follows the known text. NVRTC's first look at that page
raises SIGSEGV, and is repeated when the handler returns. So NVRTC sees what has been written by then, and nothing else.

NVRTC writes the name expressions into one more text, which it includes after the source. So the program gets *slots*
in their place, and that text is overwritten too. Each lowered name then lies under its slot.

The library's code is not patched. The layout of a program is not documented, but these parts of it are the same from
11.8 to 13.5. `trial` tests any other release.
"""

import ctypes
import mmap
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from ctypes import Structure, c_int, c_size_t, c_void_p

from ..common.wire import MAX_FORKED_TEXT, Compile, from_c, to_c

_END = b"\xff" * 256  # NVRTC takes this byte for the end of a text, and may look for the end several times
_ROOM = 2 * MAX_FORKED_TEXT
_LONGEST_TAIL, _ROOM_FOR_NAMES, _PROGRAM_WORDS = 256, 1 << 18, 48
_UNKNOWN = "this NVRTC holds its text in a way that is not known"
_SIGSEGV, _PROT_NONE = 11, 0
_SA_SIGINFO, _SA_NODEFER, _SA_RESETHAND = 0x4, 0x40000000, 0x80000000

_libc = ctypes.PyDLL(None, use_errno=True)


class _String(Structure):  # a std::string
    _fields_ = (("data", c_void_p), ("size", c_size_t), ("capacity", c_size_t * 2))


class _Header(Structure):  # a node of a std::map
    _fields_ = (("above", c_size_t * 2), ("below", c_size_t * 2), ("name", _String), ("text", _String))


class _Program(Structure):
    _fields_ = (("source", _String), ("name", _String), ("map", c_size_t * 5), ("header_count", c_size_t))


class _SignalInfo(Structure):
    _fields_ = (("numbers", c_int * 4), ("address", c_size_t))


_Handler = ctypes.CFUNCTYPE(None, c_int, ctypes.POINTER(_SignalInfo), c_void_p)


class _SignalAction(Structure):
    _fields_ = (("handler", _Handler), ("mask", c_int * 32), ("flags", ctypes.c_uint), ("restorer", c_void_p))


def slots_for(expressions: Iterable[str]) -> dict[str, str]:
    """The slot of each name expression. NVRTC takes them in the order of their bytes. The first slot makes the room."""
    ordered = sorted(set(expressions), key=to_c)
    return {each: f"{number:09}".ljust(0 if number else _ROOM_FOR_NAMES, "_") for number, each in enumerate(ordered)}


class Texts:
    """The texts of one program: its source, which is only a beginning, and the `unknown` ones of its headers."""

    def __init__(self, request: Compile, unknown: Collection[str], stopped: Callable[[str | None], None]) -> None:
        """`stopped` gets the name of the header at which NVRTC has stopped, or None. It must call `fill`."""
        self._request, self._unknown, self._stopped = request, unknown, stopped
        self._rooms: dict[str | None, int] = {}  # the address at which each text goes on
        self._handle, self._tail = 0, b""  # the program's address, and NVRTC's own lines after the source

    @contextmanager
    def guarding(self, handle: int) -> Iterator[None]:
        """Within this block, a compile of the program stops once. Raises OSError if that cannot be arranged."""
        strings, source = self._strings(handle), self._request.source
        self._handle, self._tail = handle, _read(strings[None])[len(source) :]
        with ExitStack() as stack:
            for name in (None, *self._unknown):
                self._rooms[name] = stack.enter_context(_redirected(strings[name], source if name is None else b""))
            action = _SignalAction(_Handler(self._on_fault), flags=_SA_SIGINFO | _SA_NODEFER | _SA_RESETHAND)
            _check(_libc.sigaction(_SIGSEGV, ctypes.byref(action), None))
            stack.callback(_libc.signal, _SIGSEGV, None)
            yield

    def fill(self, remainder: bytes, headers: Mapping[str, bytes], expressions: Iterable[str] = ()) -> None:
        """Writes the rest of the source, and the text of each unknown header. Raises OSError."""
        for name, room in self._rooms.items():
            text = _ended(remainder + self._tail if name is None else headers[name], _ROOM)
            _check(_libc.mprotect(c_void_p(room), c_size_t(len(text)), mmap.PROT_READ | mmap.PROT_WRITE))
            ctypes.memmove(room, text, len(text))
        if expressions:
            text = _ended(_name_map(expressions), _ROOM_FOR_NAMES)
            ctypes.memmove(self._find(_name_map(self._request.name_expressions)).data, text, len(text))

    def end_with(self, lines: bytes) -> None:
        """Has these lines follow in whichever text NVRTC reads next."""
        self.fill(lines, dict.fromkeys(self._unknown, lines))

    def _strings(self, handle: int) -> dict[str | None, _String]:
        """The program's source and headers. No pointer is followed unless the sizes beside it are as expected."""
        program, request = _Program.from_address(handle), self._request
        tail = program.source.size - len(request.source)
        if 1 < tail < _LONGEST_TAIL and program.header_count == len(request.headers):
            headers = {from_c(_read(each.name)): each.text for each in _headers_below(program.map[2])}
            has_headers = {name: _read(text) for name, text in headers.items()} == request.headers
            if has_headers and _read(program.source).startswith(request.source + b"\n"):
                return {None: program.source} | headers
        raise OSError(_UNKNOWN)

    def _find(self, text: bytes) -> _String:
        """A string whose place in the program depends on the release."""
        for word in range(_PROGRAM_WORDS):
            string = _String.from_address(self._handle + word * ctypes.sizeof(c_size_t))
            if string.size == len(text) and _read(string) == text:
                return string
        raise OSError(_UNKNOWN)

    def _on_fault(self, _: int, info: "ctypes._Pointer[_SignalInfo]", __: int) -> None:
        try:
            for name, room in self._rooms.items():
                if 0 <= info.contents.address - room < _ROOM:
                    return self._stopped(name)
            os.kill(os.getpid(), _SIGSEGV)  # a real crash. The handler has been reset, so this ends the process
        except BaseException as error:  # ctypes would print it, and let NVRTC go on
            os.write(2, f"{type(error).__name__}\n".encode())
            os._exit(1)


@contextmanager
def _redirected(string: _String, known: bytes) -> Iterator[int]:
    """Points the string at a copy of the known text. Gives the address of the unreadable room that follows it."""
    edge, before = -(-len(known) // mmap.PAGESIZE) * mmap.PAGESIZE, (string.data, string.size)
    with mmap.mmap(-1, edge + _ROOM, mmap.MAP_PRIVATE) as memory:
        memory[edge - len(known) : edge] = known
        room = ctypes.addressof(ctypes.c_char.from_buffer(memory, edge))
        _check(_libc.mprotect(c_void_p(room), c_size_t(_ROOM), _PROT_NONE))
        string.data, string.size = room - len(known), len(known) + _ROOM
        try:
            yield room
        finally:
            string.data, string.size = before


def _name_map(expressions: Iterable[str]) -> bytes:
    return b"\n" + b"".join(b"#pragma nv_mangled_name %s\n" % each for each in sorted(set(map(to_c, expressions))))


def _ended(text: bytes, room: int) -> bytes:
    if len(text) + len(_END) > room:
        raise OSError("it is too long")
    return text + _END


def _headers_below(address: int) -> Iterator[_Header]:
    if address:
        yield (header := _Header.from_address(address))
        for child in header.below:
            yield from _headers_below(child)


def _read(string: _String) -> bytes:
    return ctypes.string_at(string.data, string.size)


def _check(result: int) -> None:
    if result:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
