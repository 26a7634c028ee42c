"""The framing of docs/internals/protocol.md. This module does no I/O.

A frame is a length and a run of fields. A field is a name, a NUL, a length, a value and a NUL. Lengths have 32 bits,
little-endian. A list is a name that comes several times.
"""

import os
import struct
from collections.abc import Iterable, Iterator
from typing import TypeVar

from nvrtcpool_worker.common.wire import from_c, to_c

VERSION = 1
MAX_FRAME = 1 << 30
MAX_GREETING = 1 << 10  # a client's first frame
_MAX_FIELDS = 400_000
_LENGTH = struct.Struct("<I")

N = TypeVar("N", int, float)


class ProtocolError(Exception):
    """The bytes are no frame, or the frame is no message. The stream is lost."""


def encode(kind: str, fields: Iterable[tuple[str, object]] = ()) -> bytes:
    """Makes the frame for a message. Values other than bytes are sent as text, and None is left out."""
    parts: list[bytes] = []
    for name, value in (("type", kind), *fields):
        if value is not None:
            data = value if isinstance(value, bytes) else to_c(str(int(value) if isinstance(value, bool) else value))
            parts += name.encode(), b"\0", _LENGTH.pack(len(data)), data, b"\0"
    if (size := sum(map(len, parts))) > MAX_FRAME:
        raise ProtocolError(f"a message of {size:,} bytes is over the limit of {MAX_FRAME:,}")
    return b"".join([_LENGTH.pack(size), *parts])


class Message:
    """The fields of one frame, by name. A getter raises ProtocolError if a field is not as it requires."""

    def __init__(self, payload: bytes) -> None:
        self.size = len(payload)
        self._fields: dict[str, list[bytes]] = {}
        position = count = 0
        while position < len(payload):
            start = payload.find(b"\0", position) + 1 + _LENGTH.size
            if not position + _LENGTH.size < start <= len(payload) or (count := count + 1) > _MAX_FIELDS:
                raise ProtocolError("a field has no length, or there are too many")
            end = start + _LENGTH.unpack_from(payload, start - _LENGTH.size)[0]
            if payload[end : end + 1] != b"\0":
                raise ProtocolError("a field does not end where its length says")
            name = payload[position : start - _LENGTH.size - 1].decode("latin-1")
            self._fields.setdefault(name, []).append(payload[start:end])
            position = end + 1
        self.kind = self.text("type")

    def __contains__(self, name: str) -> bool:
        return name in self._fields

    def all(self, name: str) -> list[bytes]:
        return self._fields.get(name, [])

    def one(self, name: str, default: bytes | None = None) -> bytes:
        """The value of a field that must be there exactly once, unless it has a default."""
        found = self.all(name) or ([] if default is None else [default])
        if len(found) != 1:
            raise ProtocolError(f"the field {name} must be there once")
        return found[0]

    def texts(self, name: str) -> tuple[str, ...]:
        return tuple(from_c(value) for value in self.all(name))

    def text(self, name: str, default: str | None = None) -> str:
        return from_c(self.one(name, None if default is None else os.fsencode(default)))

    def number(self, name: str, kind: type[N], default: N | None = None) -> N:
        try:
            number = default if name not in self and default is not None else kind(self.one(name))
        except ValueError:
            raise ProtocolError(f"the field {name} must be a number") from None
        if number != number:
            raise ProtocolError(f"the field {name} must be a number")
        return number

    def pairs(self, key: str, value: str) -> list[tuple[str, bytes]]:
        """Pairs each value of the field `key` with the value of the field `value` that has the same position."""
        if len(self.all(key)) != len(self.all(value)):
            raise ProtocolError(f"each {key} must have its {value}")
        return list(zip(self.texts(key), self.all(value), strict=True))


class Decoder:
    """Turns bytes, however they are cut, into messages."""

    def __init__(self, limit: int = MAX_FRAME) -> None:
        self.limit = limit
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[Message]:
        self._buffer += data
        while len(self._buffer) >= _LENGTH.size:
            (size,) = _LENGTH.unpack_from(self._buffer)
            if size > self.limit:
                raise ProtocolError(f"a frame claims {size:,} bytes, over the limit of {self.limit:,}")
            if len(self._buffer) < (end := _LENGTH.size + size):
                return
            payload = bytes(self._buffer[_LENGTH.size : end])
            del self._buffer[:end]
            yield Message(payload)
