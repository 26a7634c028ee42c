"""The messages between a pool and a worker, and their framing. This module does no I/O.

A worker opens with `Hello`, or with `Unavailable` and exits. It then answers each request with `Started` and one
`Result`. It may send `Holding` at any time.

A frame is a magic number, the payload's length, its CRC-32, and the payload: a msgpack array of the message's index in
`_MESSAGES` and its fields. Both ends always come from one release, so the format has no version.
"""

import struct
import zlib
from typing import Any, NamedTuple

import msgpack

MAX_PAYLOAD = 1 << 30
MAX_PRINTED = 8 << 20

# Where a worker finds its descriptors. NVRTC prints to 1 and 2, so the pipes cannot be there.
REQUEST_FD, REPLY_FD, PROGRAM_FD = 3, 4, 5

# A path, the digest of what was there, and the `stat` figures that vouch for the digest (or None).
Dependency = tuple[str, bytes, tuple[int, ...] | None]


class Compile(NamedTuple):
    source: bytes
    name: str
    headers: dict[str, bytes]
    name_expressions: tuple[str, ...]
    flags: tuple[str, ...]
    toolkit_dirs: tuple[str, ...]  # searched after the folders in `flags`
    directory: str  # what relative paths start from
    accelerate: bool
    track: bool  # whether the result should list its dependencies
    submitted_ns: int
    more_waiting: bool = False  # whether other jobs with the same includes are queued


class Link(NamedTuple):
    library: str
    inputs: tuple[tuple[str, bytes], ...]  # each a kind ("cubin", "ptx" or "ltoir") and its bytes
    flags: tuple[str, ...]


class Precompile(NamedTuple):
    """Precompile the includes of the job that the worker has just finished."""

    folder: str


class Hello(NamedTuple):
    version: tuple[int, int]
    architectures: tuple[int, ...]
    identity: tuple[int, ...]


class Unavailable(NamedTuple):
    reason: str


class Started(NamedTuple):
    """The request arrived whole. Only from here on can a worker's death be the job's fault."""


class Holding(NamedTuple):
    """The bytes of precompiled headers that the worker holds, by family."""

    sizes: dict[bytes, int]


class Result(NamedTuple):
    status: str | None  # the library's name for the failure, or None for success
    log: str
    outputs: dict[str, bytes]
    lowered_names: dict[str, str]
    seconds: float
    dependencies: tuple[Dependency, ...] | None = None  # None where they cannot be known
    offer: tuple[float, int, bool] | None = None  # see `precompiled.Offer`


Request = Compile | Link | Precompile
Message = Request | Hello | Unavailable | Started | Holding | Result

# Statuses of the worker's own, beside those of the libraries.
OUT_OF_MEMORY = "NVRTC_ERROR_OUT_OF_MEMORY"
LINKER_UNAVAILABLE = "LINKER_UNAVAILABLE"
REPLY_TOO_LARGE = "REPLY_TOO_LARGE"

_MESSAGES = (Compile, Link, Precompile, Hello, Unavailable, Started, Holding, Result)
_HEADER = struct.Struct("<4sII")
_MAGIC = b"NVRP"


class FrameError(Exception):
    """The bytes are not a frame, or the message does not fit in one."""


def pack(value: object) -> bytes:
    """Like msgpack's, but a path that is not UTF-8 survives."""
    packed: bytes = msgpack.packb(value, unicode_errors="surrogateescape")
    return packed


def unpack(payload: bytes | memoryview) -> Any:
    return msgpack.unpackb(payload, use_list=False, unicode_errors="surrogateescape")


def encode(message: Message) -> bytes:
    payload = pack((_MESSAGES.index(type(message)), *message))
    if len(payload) > MAX_PAYLOAD:
        raise FrameError(f"a message of {len(payload):,} bytes is over the limit of {MAX_PAYLOAD:,}")
    return _HEADER.pack(_MAGIC, len(payload), zlib.crc32(payload)) + payload


class Decoder:
    """Turns bytes, however they are cut, into messages. After a `FrameError` the stream is lost."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    @property
    def mid_frame(self) -> bool:
        return bool(self._buffer)

    def feed(self, data: bytes) -> list[Message]:
        self._buffer += data
        messages = []
        while (message := self._take()) is not None:
            messages.append(message)
        return messages

    def _take(self) -> Message | None:
        if not _MAGIC.startswith(self._buffer[: len(_MAGIC)]):
            raise FrameError(f"it begins with {bytes(self._buffer[:16])!r}")
        if len(self._buffer) < _HEADER.size:
            return None
        _, length, checksum = _HEADER.unpack_from(self._buffer)
        if length > MAX_PAYLOAD:
            raise FrameError(f"it claims {length:,} bytes, over the limit of {MAX_PAYLOAD:,}")
        end = _HEADER.size + length
        if len(self._buffer) < end:
            return None
        with memoryview(self._buffer)[_HEADER.size : end] as payload:
            message = _decode(payload, checksum)
        del self._buffer[:end]
        return message


def _decode(payload: memoryview, checksum: int) -> Message:
    if zlib.crc32(payload) != checksum:
        raise FrameError("its checksum is wrong")
    try:
        index, *fields = unpack(payload)
        message: Message = _MESSAGES[index](*fields)
    except (ValueError, TypeError, IndexError) as error:
        raise FrameError(f"it holds no message ({error})") from None
    return message
