"""Turns a job into the request that a worker will get. All that depends on the caller's state is fixed here."""

import math
import os
import re
import time
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache

from nvrtcpool_worker.common.environment import recorded_path
from nvrtcpool_worker.common.wire import Compile, Link

from .._base.arch import NATIVE
from .._base.errors import ConfigError
from .._base.text import MAX_TEXT_BYTES, for_nvrtc, macro_text
from .._cuda import devices
from .._cuda.toolkit import Toolkit
from .._model.job import DEFAULT_NAME, AnyOptions, Job
from .._model.options import Options
from .headers import with_kept_sources, with_relative_includes
from .memory import MemoryLimit
from .settings import Given, Settings, agreed_arch, merge

MAX_WORDS = 100_000  # flags, name expressions and headers
MAX_WORD_BYTES = 16 << 20
DEFAULT_ARCH = "the default architecture"  # of a program under `run` that names none

Fallbacks = tuple[tuple[str, ...], ...]  # the flags of each fallback

_MACRO = re.compile(r"(?:[^\W\d]|\$)[\w$]*(?:\([\w\s,.]*\))?")
_merge = lru_cache(maxsize=1024)(merge)


@dataclass(frozen=True, slots=True)
class ResolvedJob:
    request: Compile | Link
    arch: str
    timeout: float
    settings: Settings
    toolkit: Toolkit
    fallbacks: Fallbacks = ()
    memory_limit: MemoryLimit = MemoryLimit()
    client: int = 0  # in a server, whose job it is
    log_files: tuple[str, ...] = ()  # the job logs that get its line
    for_pack: bool = False  # its result should list its dependencies, even if it is a hit or comes from a server
    submitted: float = field(default_factory=time.time)

    @property
    def identity(self) -> Hashable:
        """Equal for jobs that one compile can answer. Every field counts, except the client, the logs and the time."""
        request = self.request
        if isinstance(request, Compile):
            request = request._replace(submitted_ns=0, headers=tuple(request.headers.items()))  # type: ignore[arg-type]
        return replace(self, request=request, client=0, log_files=(), submitted=0.0)

    @property
    def directory(self) -> str:
        return self.request.directory if isinstance(self.request, Compile) else "/"

    @property
    def name(self) -> str:
        return self.request.name if isinstance(self.request, Compile) else "the link"


class Resolver:
    def __init__(
        self,
        defaults: Job,
        toolkit: Toolkit,
        limit: MemoryLimit,
        *,
        accelerate: bool,
        track: bool,
        fallbacks: Fallbacks,
        log_files: tuple[str, ...] = (),
    ) -> None:
        """`defaults` holds the pool's arguments that apply to every job."""
        self.toolkit, self.limit, self.log_files = toolkit, limit, log_files
        self.timeout = math.inf if defaults.timeout is None else float(defaults.timeout)
        self._options = given(defaults.options)
        self._arch = agreed_arch(defaults.arch, self._options)
        self._include_dirs = defaults.include_dirs
        self._std_headers = defaults.std_headers
        self._headers = _encode_headers(defaults.headers)
        self._accelerate, self.track, self.fallbacks = bool(accelerate), track, fallbacks
        check_words(self.settings(None, ()).flags)  # a bad override, too, is best heard of when the pool is made

    def settings(self, arch: object, options: AnyOptions, include_dirs: object = ()) -> Settings:
        arch = arch if arch is None else str(arch)
        return _merge(arch, given(options), include_dirs, self._options, self._include_dirs, self._arch)

    def resolve(self, job: Job, arch: str | None = None) -> ResolvedJob:
        """`arch` overrules the architecture of the job and of the pool."""
        if len(job.source) + sum(map(len, job.headers.values())) > MAX_TEXT_BYTES:
            raise ConfigError(f"the source and headers of {job.name} are over the limit of {MAX_TEXT_BYTES >> 20} MiB")
        if isinstance(job.options, tuple):
            check_words(job.options)
        settings = self.settings(job.arch, job.options, job.include_dirs)
        arch = arch or (settings.arch if settings.arch and settings.arch != NATIVE else devices.gpu(0).arch)
        flags = (f"--gpu-architecture={arch}", *settings.flags, *(_define(*item) for item in job.defines.items()))
        headers = self._headers | _encode_headers(job.headers) if job.headers else self._headers
        name, std_headers = _name(job), bool(self._std_headers if job.std_headers is None else job.std_headers)
        check_words((name, *flags, *job.name_expressions, *headers))
        request = Compile(
            for_nvrtc(job.source, name),
            name,
            with_relative_includes(headers),
            tuple(job.name_expressions),
            flags,
            self.toolkit.folders(std_headers),
            recorded_path(_working_directory(), os.environ) if settings.records_paths else _working_directory(),
            self._accelerate,
            self.track and settings.cacheable,
            time.time_ns(),
            std_headers=std_headers,
            pch=settings.asks_for_pch and self._accelerate,
        )
        if settings.has_lines and (folder := os.environ.get("NVRTCPOOL_KEEP_SOURCES")):
            request = with_kept_sources(request, folder)
        timeout = self.timeout if job.timeout is None else float(job.timeout)
        toolkit = self.toolkit.under(os.environ)
        return ResolvedJob(
            request, arch, timeout, settings, toolkit, self.fallbacks, self.limit, log_files=self.log_files
        )


def check_words(words: tuple[str, ...]) -> None:
    if len(words) > MAX_WORDS or sum(map(len, words)) > MAX_WORD_BYTES:
        raise ConfigError(
            f"the options, defines and names are over the limit of {MAX_WORDS:,} items or {MAX_WORD_BYTES >> 20} MiB"
        )
    text = "".join(words)
    if "\0" in text:
        word = next(word for word in words if "\0" in word)
        raise ConfigError(f"{word!r:.200} has a NUL, where NVRTC would silently cut it off: remove it")
    if not text.isascii():
        for_nvrtc(text, "an option or name")


def given(options: AnyOptions) -> Given:
    if isinstance(options, (tuple, Options)):
        return options
    try:
        return tuple(map(os.fsdecode, options.as_bytes("nvrtc")))  # type: ignore[union-attr]
    except Exception as error:
        raise ConfigError(f"these ProgramOptions do not suit NVRTC: {error}") from error


def _name(job: Job) -> str:
    """`ProgramOptions` carries a name too."""
    name = job.name if job.name != DEFAULT_NAME else getattr(job.options, "name", None)
    return name if name and name != "default_program" else job.name


def _define(name: str, value: object) -> str:
    if not (name.isidentifier() or _MACRO.fullmatch(name)):
        raise ConfigError(f"{name!r} in defines is not a macro's name: write the name alone, as in {{'TILE': 64}}")
    return f"-D{name}" if value is None else f"-D{name}={macro_text(value)}"


def _encode_headers(headers: Mapping[str, str | bytes]) -> dict[str, bytes]:
    return {name: for_nvrtc(text, f"the header {name!r}") for name, text in headers.items()}


def _working_directory() -> str:
    try:
        return os.getcwd()
    except OSError:  # it has been deleted
        return "/"
