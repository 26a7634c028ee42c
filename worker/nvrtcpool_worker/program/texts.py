"""Stops NVRTC where a program's known text ends, and lets the rest be written then.

A program holds one copy of its source and of each in-memory header, and NVRTC reads a copy only as it goes. We point
the program at a copy of ours, in which an unreadable page follows the known text. NVRTC's first look at that page
raises SIGSEGV, and is repeated when the handler returns. So NVRTC sees what is there by then, and never anything else.

NVRTC writes the name expressions into one more text, which it includes after the source. So the program gets *slots*
in their place, and that text is overwritten too. Each lowered name then lies under its slot.

No code is patched. The layout of a program is not documented, but what we use of it is the same from 11.8 to 13.5.
"""

import ctypes
import mmap
import os
import struct
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from ctypes import c_size_t, c_void_p

from ..common.wire import MAX_FORKED_TEXT, Compile, from_c, to_c

_END = b"\xff" * 256  # NVRTC takes this byte for the end of a text, and may look for the end several times
_ROOM, _ROOM_FOR_NAMES = 2 * MAX_FORKED_TEXT, 1 << 18
_UNKNOWN = "this NVRTC holds its text in a way that is not known"

# Offsets in bytes. A std::string begins with its address and its size, and a program begins with its source.
_SIZE, _HEADER_TREE, _HEADER_COUNT, _PROGRAM_END = 8, 80, 104, 384
_LEFT, _RIGHT, _NAME, _TEXT = 16, 24, 32, 64  # in a node of the std::map of headers
_FAULT_ADDRESS = 16  # in a siginfo_t
_SIGSEGV, _ONCE_WITH_INFO = 11, 0xC0000004  # SA_RESETHAND | SA_NODEFER | SA_SIGINFO

_libc, _word = ctypes.PyDLL(None, use_errno=True), c_size_t.from_address
_Handler = ctypes.CFUNCTYPE(None, ctypes.c_int, c_void_p, c_void_p)


def slots_for(expressions: Iterable[str]) -> dict[str, str]:
    """The slot of each name expression. NVRTC takes them in the order of their bytes. The first slot makes the room."""
    ordered = sorted(set(expressions), key=to_c)
    return {each: f"{number:09}".ljust(0 if number else _ROOM_FOR_NAMES, "_") for number, each in enumerate(ordered)}


class Texts:
    """The texts of one program: its source, which is only a beginning, and the `unknown` ones of its headers."""

    def __init__(self, stub: Compile, unknown: Collection[str], stopped: Callable[[str | None], None]) -> None:
        """`stopped` gets the name of the header at which NVRTC has stopped, or None. It must call `fill`."""
        self._stub, self._unknown, self._stopped = stub, unknown, stopped
        self._rooms: dict[str | None, int] = {}  # the address at which each text goes on

    @contextmanager
    def guarding(self, program: int) -> Iterator[None]:
        """Within this block, a compile of the program stops once. Raises OSError if that cannot be arranged."""
        source, headers = self._stub.source, self._stub.headers
        tail_size, count = _word(program + _SIZE).value - len(source), _word(program + _HEADER_COUNT).value
        if not 0 < tail_size < 256 or count != len(headers):  # else no pointer may be followed
            raise OSError(_UNKNOWN)
        strings = {from_c(_read(node + _NAME)): node + _TEXT for node in _nodes(_word(program + _HEADER_TREE).value)}
        if not _read(program).startswith(source) or {name: _read(at) for name, at in strings.items()} != headers:
            raise OSError(_UNKNOWN)
        self._program, self._tail = program, _read(program)[len(source) :]  # NVRTC adds lines of its own
        with ExitStack() as stack:
            self._rooms[None] = stack.enter_context(_redirected(program, source))
            self._rooms |= {name: stack.enter_context(_redirected(strings[name], b"")) for name in self._unknown}
            handler = _Handler(self._on_fault)
            action = struct.pack("P128xIP", ctypes.cast(handler, c_void_p).value, _ONCE_WITH_INFO, 0)
            _check(_libc.sigaction(_SIGSEGV, action, None))
            stack.callback(_libc.signal, _SIGSEGV, None)
            yield

    def fill(self, remainder: bytes, job: Compile | None = None) -> None:
        """Writes the rest of the source, and the job's headers and name expressions. Raises OSError.

        Without a job, each unknown header gets the remainder too, which suits lines that only end the compile.
        """
        for name, room in self._rooms.items():
            text = job.headers[name] if job and name is not None else remainder + self._tail
            size = min(len(text) + len(_END), _ROOM)  # no more, since writable pages count as allocated memory
            _check(_libc.mprotect(c_void_p(room), c_size_t(size), mmap.PROT_READ | mmap.PROT_WRITE))
            _write(room, size, text)
        if job and job.name_expressions:
            slots = _name_map(self._stub.name_expressions)
            strings = range(self._program, self._program + _PROGRAM_END, 8)  # its place depends on the release
            string = next((at for at in strings if _word(at + _SIZE).value == len(slots)), None)
            if not string or _read(string) != slots:
                raise OSError(_UNKNOWN)
            _write(_word(string).value, len(slots), _name_map(job.name_expressions))

    def _on_fault(self, _: int, info: int, __: int) -> None:
        try:
            for name, room in self._rooms.items():
                if 0 <= _word(info + _FAULT_ADDRESS).value - room < _ROOM:
                    return self._stopped(name)
            os.kill(os.getpid(), _SIGSEGV)  # a real crash. The handler has been reset, so this ends the process
        except BaseException as error:  # ctypes would print it, and let NVRTC go on
            os.write(2, f"{type(error).__name__}\n".encode())
            os._exit(1)


@contextmanager
def _redirected(string: int, known: bytes) -> Iterator[int]:
    """Points the string at a copy of the known text. Gives the address of the unreadable room that follows it."""
    edge, fields = -(-len(known) // mmap.PAGESIZE) * mmap.PAGESIZE, (c_size_t * 2).from_address(string)
    with mmap.mmap(-1, edge + _ROOM, mmap.MAP_PRIVATE) as memory:
        memory[edge - len(known) : edge] = known
        room, before = ctypes.addressof(ctypes.c_char.from_buffer(memory, edge)), fields[:]
        _check(_libc.mprotect(c_void_p(room), c_size_t(_ROOM), 0))
        fields[0], fields[1] = room - len(known), len(known) + _ROOM
        try:
            yield room
        finally:
            fields[0], fields[1] = before


def _name_map(expressions: Iterable[str]) -> bytes:
    return b"\n" + b"".join(b"#pragma nv_mangled_name %s\n" % each for each in sorted(set(map(to_c, expressions))))


def _nodes(node: int) -> list[int]:
    return [node, *_nodes(_word(node + _LEFT).value), *_nodes(_word(node + _RIGHT).value)] if node else []


def _read(string: int) -> bytes:
    return ctypes.string_at(_word(string).value, _word(string + _SIZE).value)


def _write(address: int, room: int, text: bytes) -> None:
    if len(text := text + _END) > room:
        raise OSError("it is too long")
    ctypes.memmove(address, text, len(text))


def _check(result: int) -> None:
    if result:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
