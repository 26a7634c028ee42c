"""A client's job as the server sees it. The client has merged its options, so the server only checks them."""

import os
import time
from functools import lru_cache

from nvrtcpool_worker.common import wire
from nvrtcpool_worker.common.flag_table import LINK
from nvrtcpool_worker.common.flags import parse, spell, values

from .._base.errors import ConfigError
from .._cuda.toolkit import library_alone
from .._model.job import MAX_TEXT_BYTES
from .._pool.config import PoolConfig
from .._pool.fallbacks import checked_fallbacks
from .._pool.results import fallback_warning, to_result
from .._resolve.resolver import ResolvedJob, check_words
from .._resolve.settings import Settings, lane, settings_of, without_automatic_pch
from .._workers.submission import Death, Reply
from . import messages
from .frames import Message, ProtocolError


def resolve(message: Message, config: PoolConfig, client: int) -> ResolvedJob:
    ours = config.resolver
    if (timeout := message.number("timeout", float, ours.timeout)) <= 0:
        raise ProtocolError("the timeout is not positive")
    request = messages.read_request(message, ours.toolkit.include_dirs, config.arguments["std_headers"])
    toolkit = library_alone(library) if (library := message.text("library", "")) else ours.toolkit
    if not toolkit.library:
        raise ConfigError("this server has no NVRTC of its own: start it with NVRTC_PATH")
    flags, arch, settings = _read_flags(request.flags, isinstance(request, wire.Link))
    if isinstance(request, wire.Link):
        return ResolvedJob(request, arch, timeout, settings, toolkit, (), ours.limit, client)
    check_words((request.name, request.directory, *flags, *request.name_expressions, *request.headers))
    if len(request.source) + sum(map(len, request.headers.values())) > MAX_TEXT_BYTES:
        raise ConfigError(f"the source and headers are over the limit of {MAX_TEXT_BYTES >> 20} MiB")
    if not os.path.isabs(request.directory):
        raise ConfigError(f"the directory must be absolute, and {request.directory!r} is not")
    request = request._replace(flags=flags, track=ours.track and settings.cacheable, submitted_ns=time.time_ns())
    fallbacks = checked_fallbacks(messages.read_fallbacks(message)) if "fallback" in message else ours.fallbacks
    return ResolvedJob(request, arch, timeout, settings, toolkit, fallbacks, ours.limit, client)


def as_nvrtc_would(job: ResolvedJob, reply: Reply, hello: wire.Hello | None) -> Reply:
    """To a program that thinks it is calling NVRTC, a death is a failed compile, and the log says the rest."""
    if not (isinstance(job.request, wire.Compile) and job.request.verbatim and isinstance(reply, (wire.Result, Death))):
        return reply
    if isinstance(reply, Death) or reply.status in (wire.OUT_OF_MEMORY, wire.REPLY_TOO_LARGE):
        log = f"{job.name}: error: {to_result(None, job, reply, hello)}\n\0".encode(errors="replace")
        return wire.Result("NVRTC_ERROR_COMPILATION", "", {"log": log, "ptx": b"\0"}, {}, reply.seconds)
    if reply.fallback and not reply.cached:
        warning = f"nvrtcpool: {fallback_warning(job, reply.fallback)}\n".encode(errors="replace")
        return reply._replace(outputs=reply.outputs | {"printed": reply.outputs.get("printed", b"") + warning})
    return reply


@lru_cache(maxsize=256)
def _read_flags(words: tuple[str, ...], is_link: bool) -> tuple[tuple[str, ...], str, Settings]:
    check_words(words)
    flags = without_automatic_pch(parse(words))
    arch = ["the default architecture", *values(flags, "gpu-architecture")][-1]
    settings = settings_of([flag for flag in flags if flag.name != "gpu-architecture"])
    return spell(flags), arch, settings._replace(lane=lane(flags, LINK)) if is_link else settings
