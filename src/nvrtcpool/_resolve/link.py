"""Resolves a link: tells its inputs apart, and settles its architecture and its flags."""

import os
import re
import struct
from collections.abc import Iterable
from typing import Any

from nvrtcpool_worker.common.flag_table import LINK
from nvrtcpool_worker.common.flags import parse
from nvrtcpool_worker.common.wire import Link

from .._base.arch import real
from .._base.errors import ConfigError
from .._base.text import MAX_TEXT_BYTES
from .._model.binary import Binary, LinkInput
from .._model.job import AnyOptions, checked_options
from .link_flags import Input, linker_flags
from .resolver import ResolvedJob, Resolver, check_words, given, or_native
from .settings import agreed_arch, lane

_ELF, _RELOCATABLE = b"\x7fELF", struct.pack("<H", 1)
_FOR_A_GPU = struct.pack("<H", 190)
_CONTAINERS = {b"\x50\xed\x55\xba": "fatbin", b"!<arch>\n": "archive"}
_LTO_IR = (b"\xed\x43\x4e\x7f", b"BC\xc0\xde", b"\xde\xc0\x17\x0b")
_PTX = re.compile(rb"^[ \t]*\.version\s+\d", re.MULTILINE)


def checked_inputs(inputs: Iterable[LinkInput]) -> list[LinkInput]:
    """Lists the inputs of a link. Raises ConfigError unless they are a sequence of at least one input."""
    if (
        isinstance(inputs, (Binary, bytes, str, os.PathLike))
        or not isinstance(inputs, Iterable)
        or not (items := list(inputs))
    ):
        raise ConfigError("link takes a sequence of one or more inputs, each a Binary, bytes or a path")
    return items


def resolve_link(resolver: Resolver, items: list[LinkInput], arch: object, options: AnyOptions) -> ResolvedJob:
    """Turns the arguments of `link` into a job for a worker. Raises ConfigError or ToolUnavailable."""
    parts = tuple(_kind_and_bytes(item, index) for index, item in enumerate(items))
    if sum(len(data) for _, data in parts) > MAX_TEXT_BYTES:
        raise ConfigError(f"the inputs of the link are over the limit of {MAX_TEXT_BYTES >> 20} MiB")

    options = checked_options(options)
    settings = resolver.settings(arch, options)
    named = agreed_arch(arch, given(options))
    of_inputs = {real(item.arch) for item in items if isinstance(item, Binary)}
    target = or_native(named or (of_inputs.pop() if len(of_inputs) == 1 else settings.arch))

    compiled = [
        Input(index, kind, parse(item._flags))
        for index, (item, (kind, _)) in enumerate(zip(items, parts, strict=True))
        if isinstance(item, Binary) and item._flags is not None
    ]
    flags = [f"-arch={target}", *linker_flags(parse(settings.flags), given(options), compiled)]
    if any(kind == "ltoir" for kind, _ in parts) and "-lto" not in flags:
        flags.append("-lto")
    elif all(kind in ("ptx", "cubin") for kind, _ in parts) and "-lto" in flags:
        flags.remove("-lto")
    check_words(tuple(flags))
    settings = settings._replace(flags=tuple(flags[1:]), lane=lane(parse(flags), LINK))
    request = Link(resolver.toolkit.linker(), parts, tuple(flags), resolver.toolkit.device_runtime())
    return resolver.complete(request, target, settings)


def _kind_and_bytes(item: Any, index: int) -> tuple[str, bytes]:
    """Reads one input of a link, and tells its kind from its contents. Raises ConfigError."""
    if isinstance(item, Binary):
        # A finished cubin cannot be linked again, so its PTX stands in.
        relocatable = item.cubin if item.cubin and item.cubin[16:18] == _RELOCATABLE else None
        item = item.ltoir or relocatable or item.ptx or item.cubin
    elif isinstance(item, (str, os.PathLike)):
        try:
            with open(item, "rb") as file:
                item = file.read(MAX_TEXT_BYTES + 1)
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            raise ConfigError(
                f"cannot read {item!r:.200}, input {index} of the link ({reason}): give code as bytes"
            ) from None
    if isinstance(item, (bytes, bytearray, memoryview)):
        data = bytes(item)
        if data.startswith(_ELF):
            return "cubin" if data[18:20] == _FOR_A_GPU else "object", data
        if kind := next((kind for magic, kind in _CONTAINERS.items() if data.startswith(magic)), None):
            return kind, data
        if data.startswith(_LTO_IR):
            return "ltoir", data
        if _PTX.search(data) and b"\0" not in (text := data.rstrip(b"\0")):
            return "ptx", text
    raise ConfigError(
        f"input {index} of the link is not PTX, a cubin, LTO IR, a fatbin, an object or an archive: {item!r:.60}"
    )
