"""Stops NVRTC where a program's known text ends, and lets the rest be written then.

A program holds one copy of its source and of each in-memory header, and NVRTC reads a copy only as it goes. We point
the program at a copy of ours, in which an unreadable page follows the known text. NVRTC's first look at that page
raises SIGSEGV, and is repeated when the handler returns. So NVRTC sees what is there by then, and never anything else.
Meanwhile it has copied each text's address and size into several *references*. We search its memory for them, and put
the true sizes there.

NVRTC reads the name expressions from a header of its own, unless the program has one of that name. So we give it one,
and give the program *slots* in place of the expressions. Each lowered name then lies under its slot.

No code is patched. The layout of a program is not documented, but what we use of it is the same from 11.8 to 13.5.
"""

import ctypes
import mmap
import os
import re
import struct
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from ctypes import c_size_t, c_void_p

from ...common.linux import checked
from ...common.printed import NAME_MAP
from ...common.wire import MAX_FORKED_TEXT, Compile, from_c, to_c

_ROOM = 2 * MAX_FORKED_TEXT
_CLAIMED_SIZE = _ROOM + 0x5A17  # of a text that is not whole yet. Any rare number above a prefix's size would do
# The fewest references that a text has: the program's and the front end's. A text that is being read has one more.
_REFERENCES = 2

# Offsets in bytes. A std::string begins with its address and its size, and a program begins with its source.
_SIZE, _HEADER_TREE, _HEADER_COUNT = 8, 80, 104
_LEFT, _RIGHT, _NAME, _TEXT = 16, 24, 32, 64  # in a node of the std::map of headers
_FAULT_ADDRESS = 16  # in a siginfo_t
_SIGSEGV, _ONCE_WITH_INFO = 11, 0xC0000004  # SA_RESETHAND | SA_NODEFER | SA_SIGINFO

_libc, _word, _pair = ctypes.PyDLL(None, use_errno=True), c_size_t.from_address, (c_size_t * 2).from_address
_find_int = ctypes.PYFUNCTYPE(c_void_p, c_void_p, ctypes.c_uint32, c_size_t)(("wmemchr", _libc))
_Handler = ctypes.CFUNCTYPE(None, ctypes.c_int, c_void_p, c_void_p)


class UnknownLayout(OSError):
    """NVRTC's memory is not laid out as expected, so its texts cannot be changed safely."""

    def __str__(self) -> str:
        return "this NVRTC holds its text in a way that is not known"


def slots_for(expressions: Iterable[str]) -> dict[str, str]:
    """Gives each name expression a slot: a number that stands in for it. NVRTC orders expressions by their bytes."""
    return {expression: f"{number:09}" for number, expression in enumerate(sorted(set(expressions), key=to_c))}


def headers_of(job: Compile) -> dict[str, bytes]:
    """The job's in-memory headers, and the list of its name expressions. A job's own such list wins, as in NVRTC."""
    lines = "".join(f"#pragma nv_mangled_name {expression}\n" for expression in slots_for(job.name_expressions))
    return ({NAME_MAP: to_c(f"\n{lines}")} | job.headers) if lines else job.headers


class Texts:
    """The texts of one program: its source, which is only a beginning, and the `unknown` ones of its headers."""

    def __init__(self, stub: Compile, unknown: Collection[str], stopped: Callable[[str | None], None]) -> None:
        """`stopped` gets the name of the header at which NVRTC has stopped, or None. It must call `fill`."""
        self._stub, self._unknown, self._stopped = stub, unknown, stopped
        self._texts: dict[str | None, range] = {}  # the addresses of what is known of each. Its room follows
        self._stopped_at: str | None = None  # the header, or None for the source
        self._references: list[int] = []  # their addresses, when NVRTC stopped

    @contextmanager
    def guarding(self, program: int) -> Iterator[None]:
        """Arranges that a compile of the program within this block stops once, where its known text ends.

        `program` is the address of NVRTC's program. Raises OSError if the stop cannot be arranged.
        """
        source, headers = self._stub.source, self._stub.headers
        tail_size, count = _word(program + _SIZE).value - len(source), _word(program + _HEADER_COUNT).value
        if not 0 < tail_size < 256 or count != len(headers):  # else no pointer may be followed
            raise UnknownLayout
        strings = {from_c(_read(node + _NAME)): node + _TEXT for node in _nodes(_word(program + _HEADER_TREE).value)}
        if not _read(program).startswith(source) or {name: _read(at) for name, at in strings.items()} != headers:
            raise UnknownLayout
        self._tail = _read(program)[len(source) :]  # NVRTC adds lines of its own
        with ExitStack() as stack:
            self._texts[None] = stack.enter_context(_redirected(program, source))
            self._texts |= {name: stack.enter_context(_redirected(strings[name], b"")) for name in self._unknown}
            handler = _Handler(self._on_fault)
            action = struct.pack("P128xIP", ctypes.cast(handler, c_void_p).value, _ONCE_WITH_INFO, 0)
            checked(_libc.sigaction(_SIGSEGV, action, None))
            stack.callback(_libc.signal, _SIGSEGV, None)
            yield

    def fill(self, remainder: bytes, job: Compile | None = None) -> None:
        """Writes the rest of the source, and the job's headers and name expressions. Raises OSError.

        Without a job, each swept header gets the remainder too, which suits lines that only end the compile.
        """
        headers = headers_of(job) if job else {NAME_MAP: b"\n"}
        for name, known in self._texts.items():
            rest = remainder + self._tail if name is None else headers.get(name, remainder)
            is_being_read, unchanged = name == self._stopped_at, [known.start, _CLAIMED_SIZE]
            references = [at for at in self._references if _pair(at)[:] == unchanged]  # a freed one has changed
            if len(references) < _REFERENCES + is_being_read:
                raise UnknownLayout
            if len(rest) > _ROOM or (is_being_read and not rest):  # a read that has begun needs its byte
                raise OSError("it is too long" if rest else f"{name} is empty, and needs at least a line break")
            # Only as much as is needed, since writable pages count as allocated memory.
            checked(_libc.mprotect(c_void_p(known.stop), c_size_t(len(rest)), mmap.PROT_READ | mmap.PROT_WRITE))
            ctypes.memmove(known.stop, rest, len(rest))
            for at in references:
                _pair(at)[1] = len(known) + len(rest)

    def _on_fault(self, _: int, info: int, __: int) -> None:
        """Handles SIGSEGV. When it returns, NVRTC repeats the read that has failed."""
        try:
            for name, text in self._texts.items():
                if 0 <= _word(info + _FAULT_ADDRESS).value - text.stop < _ROOM:
                    self._stopped_at = name
                    self._references = [*_references_to({known.start for known in self._texts.values()})]
                    return self._stopped(name)
            os.kill(os.getpid(), _SIGSEGV)  # a real crash. The handler has been reset, so this ends the process
        except BaseException as error:  # ctypes would print it, and let NVRTC go on
            os.write(2, f"{type(error).__name__}\n".encode())
            os._exit(1)


@contextmanager
def _redirected(string: int, known: bytes) -> Iterator[range]:
    """Points the `std::string` at a copy of the known text, followed by unreadable memory. Yields the copy's range."""
    edge, fields = -(-len(known) // mmap.PAGESIZE) * mmap.PAGESIZE, _pair(string)
    with mmap.mmap(-1, edge + _ROOM, mmap.MAP_PRIVATE) as memory:
        memory[edge - len(known) : edge] = known
        room, before = ctypes.addressof(ctypes.c_char.from_buffer(memory, edge)), fields[:]
        checked(_libc.mprotect(c_void_p(room), c_size_t(_ROOM), 0))
        fields[0], fields[1] = room - len(known), _CLAIMED_SIZE
        try:
            yield range(fields[0], room)
        finally:
            fields[0], fields[1] = before


def _references_to(starts: Collection[int]) -> Iterator[int]:
    """Yields the address of each pair of words that holds one of these starts and then the claimed size.

    It searches all that `malloc` can have handed out: the writable memory that no file backs, but not the stack.
    `wmemchr` looks for the low half of the size, which comes first on every processor that NVRTC runs on.
    """
    with open("/proc/self/maps", "rb") as maps:
        allocated = re.findall(rb"(?m)^(\w+)-(\w+) rw-p \S+ \S+ 0 *(?:\[heap\])?$", maps.read())
    for at, end in ((int(start, 16), int(end, 16)) for start, end in allocated):
        while at := _find_int(at + _SIZE, _CLAIMED_SIZE, max(end - at - _SIZE, 0) // 4):
            if _word(at - _SIZE).value in starts:
                yield at - _SIZE


def _nodes(node: int) -> list[int]:
    """The addresses of a `std::map`'s nodes, from this one down."""
    return [node, *_nodes(_word(node + _LEFT).value), *_nodes(_word(node + _RIGHT).value)] if node else []


def _read(string: int) -> bytes:
    """The contents of the `std::string` at this address."""
    return ctypes.string_at(_word(string).value, _word(string + _SIZE).value)
