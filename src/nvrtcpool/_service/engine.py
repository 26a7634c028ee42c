"""The pool behind a server. It takes jobs that a client has resolved, and gives replies as the workers do."""

import dataclasses
import os
import time
from functools import lru_cache, partial
from typing import Any, NamedTuple

from nvrtcpool_worker.common import wire
from nvrtcpool_worker.common.flag_table import LINK
from nvrtcpool_worker.common.flags import parse, spell, values

from .._base.errors import ConfigError
from .._base.machine import usable_cpus
from .._cuda.toolkit import Toolkit, library_alone
from .._model.job import MAX_TEXT_BYTES, Job
from .._pool.config import PoolConfig
from .._pool.futures import JobFuture
from .._pool.results import rescue_warning, to_result
from .._pool.with_workers import PoolWithWorkers
from .._resolve.backend import Death, Reply
from .._resolve.fallbacks import checked_fallbacks
from .._resolve.resolver import Ladder, ResolvedJob, check_words
from .._resolve.settings import Settings, lane, settings_of, without_automatic_pch
from .._workers import Manager, Program

_FAILED = "NVRTC_ERROR_COMPILATION"
_OUR_STATUSES = wire.OUT_OF_MEMORY, wire.REPLY_TOO_LARGE


class Answer(NamedTuple):
    reply: Reply
    hello: wire.Hello | None


class Engine(PoolWithWorkers[Manager]):
    def __init__(self, config: PoolConfig) -> None:
        self.width, self.toolkit = config.workers or usable_cpus(), config.toolkit
        program = Program(config.table.store.folder if config.table else None)
        super().__init__(config, partial(Manager, self.width, config.toolkit.library, config.limit, program), _answer)

    def start(
        self,
        request: wire.Compile | wire.Link,
        library: str | None,
        timeout: float | None,
        fallbacks: Ladder | None,
        priority: Any,
        client: int,
    ) -> JobFuture:
        """The future's result is an `Answer`."""
        toolkit = library_alone(library) if library else self.toolkit
        if not toolkit.library:
            raise ConfigError("this server has no NVRTC of its own: start it with NVRTC_PATH")
        resolved = self._resolve(request, toolkit, self._resolver.timeout if timeout is None else timeout, client)
        if isinstance(request, wire.Compile):
            ladder = self._config.fallbacks if fallbacks is None else checked_fallbacks(fallbacks)
            resolved = dataclasses.replace(resolved, fallbacks=ladder)
        future = JobFuture(None, self._delivery().in_flight)
        self._launch_resolved(future, resolved, priority)
        return future

    def warm_some(self, count: int) -> wire.Hello:
        return self._warm(count)

    def _resolve(self, request: wire.Compile | wire.Link, toolkit: Toolkit, timeout: float, client: int) -> ResolvedJob:
        flags, arch, settings = _read_flags(request.flags, isinstance(request, wire.Link))
        if isinstance(request, wire.Compile):
            check_words((request.name, request.directory, *flags, *request.name_expressions, *request.headers))
            if len(request.source) + sum(map(len, request.headers.values())) > MAX_TEXT_BYTES:
                raise ConfigError(f"the source and headers are over the limit of {MAX_TEXT_BYTES >> 20} MiB")
            if not os.path.isabs(request.directory):
                raise ConfigError(f"the directory must be absolute, and {request.directory!r} is not")
            track = self._config.table is not None and settings.cacheable
            request = request._replace(flags=flags, track=track, submitted_ns=time.time_ns())
        if toolkit.library != self.toolkit.library:
            settings = settings._replace(lane=f"{toolkit.library} {settings.lane}")
        return ResolvedJob(request, arch, timeout, settings, toolkit, memory_limit=self._config.limit, client=client)


@lru_cache(maxsize=256)
def _read_flags(words: tuple[str, ...], is_link: bool) -> tuple[tuple[str, ...], str, Settings]:
    check_words(words)
    flags = without_automatic_pch(parse(words))
    arch = ["the default architecture", *values(flags, "gpu-architecture")][-1]
    settings = settings_of([flag for flag in flags if flag.name != "gpu-architecture"])
    return spell(flags), arch, settings._replace(lane=lane(flags, LINK)) if is_link else settings


def _answer(_: Job | None, resolved: ResolvedJob, reply: Reply, hello: wire.Hello | None) -> Answer:
    """To a program that thinks it is calling NVRTC, a death is a failed compile, and the log says the rest."""
    if isinstance(reply, wire.Result) and reply.fallback and not reply.cached and "log" in reply.outputs:
        warning = f"nvrtcpool: {rescue_warning(resolved, reply.fallback)}\n".encode(errors="replace")
        reply = reply._replace(outputs=reply.outputs | {"printed": reply.outputs.get("printed", b"") + warning})
    died = isinstance(reply, Death) or (isinstance(reply, wire.Result) and reply.status in _OUR_STATUSES)
    if died and isinstance(resolved.request, wire.Compile) and resolved.request.verbatim:
        log = f"{resolved.name}: error: {to_result(None, resolved, reply, hello)}\n\0".encode(errors="replace")
        reply = wire.Result(_FAILED, "", {"log": log, "ptx": b"\0"}, {}, getattr(reply, "seconds", 0.0))
    return Answer(reply, hello)
