"""Turns a backend's reply into its caller's `Binary` or error."""

import copy
import logging
import re
from functools import lru_cache
from typing import TypeVar, cast

from nvrtcpool_worker.common import printed, wire
from nvrtcpool_worker.common.flags import after_front_end, parse, spell
from nvrtcpool_worker.common.paths import in_toolkit

from .._base.errors import ConfigError, Error, NvrtcUnavailable, ToolUnavailable
from .._base.records import FrozenMap
from .._base.threads import log
from .._cuda.toolkit import INSTALL_NVRTC, PACKAGES
from .._model.binary import Binary
from .._model.errors import CompileError, CompileOutOfMemory, CompilerCrash, CompileTimeout, FlagRefused
from .._model.job import JobGiven, Work
from .._resolve.resolver import ResolvedJob
from .._system import per_process
from .._system.exits import describe_exit, signal_of
from .._workers.submission import Cause, Death, Reply
from .reproducer import Reproducer

E = TypeVar("E", bound=Error)
R = TypeVar("R", bound=Reply)

NO_PACK = "No pack served it"


def to_result(job: JobGiven | None, resolved: ResolvedJob, reply: Reply, hello: wire.Hello | None) -> Binary | Error:
    """Builds the `Binary` or the error for a reply. A `CompileError` also gets its job, and what `save` needs."""
    outcome: Binary | Error
    read, read_all = (reply.read, reply.read_all) if isinstance(reply, wire.Result) else (None, False)
    if isinstance(reply, Error):
        outcome = _copy(reply)
    elif isinstance(reply, Death):
        in_memory = resolved.request.headers if isinstance(resolved.request, wire.Compile) else {}
        trace, read_all, output = printed.split_trace(reply.printed, resolved.directory, in_memory)
        read = printed.files_in(trace) if reply.printed.startswith(printed.BUILTIN_HEADER.encode()) else None
        outcome = _death(resolved, reply, printed.readable(output), hello)
        outcome._seconds = reply.seconds
    elif reply.status:
        outcome = _failure(resolved, reply, hello)
    else:
        outcome = _binary(job, resolved, reply)
    if not isinstance(reply, Error) and isinstance(outcome, Error):
        _add_to_message(outcome, "No fallback helped", "; ".join(reply.tried))
        _add_to_message(outcome, NO_PACK, reply.pack_miss)
    if isinstance(outcome, CompileError):
        outcome.job = job
        version = hello.version if hello else None
        outcome._reproducer = Reproducer(resolved.request, resolved.timeout, version, read, read_all)
    return outcome


def with_pack_miss(reply: R, why: str) -> R:
    """Has a reply tell why no pack served its job. `why` is empty if no pack was asked."""
    if not why:
        return reply
    if isinstance(reply, Error):
        return _add_to_message(_copy(reply), NO_PACK, why)
    return cast(R, reply._replace(pack_miss=f"{why}; {reply.pack_miss}" if reply.pack_miss else why))


def _copy(error: E) -> E:
    """Copies an error that many jobs may share, since each raise adds to its traceback."""
    copied = copy.copy(error)
    copied.__cause__ = error.__cause__
    return copied


def _add_to_message(error: E, title: str, text: str) -> E:
    """Adds a sentence to the first line of the error's message, unless there is no `text`."""
    if text:
        first, newline, rest = error.args[0].partition("\n")
        error.args = (f"{first}. {title}: {text}{newline}{rest}",)
    return error


def fallback_warning(job: ResolvedJob, fallback: tuple[str, ...]) -> str:
    return f"NVRTC died on {job.name}, so it was compiled with {' '.join(fallback)}"


def wants_log(job: ResolvedJob, outcome: object) -> bool:
    """Whether `write_log` has anything to do: the job has a log level, or a fallback has just compiled it."""
    return bool(job.settings.log_level) or _is_new_fallback(outcome)


def _is_new_fallback(outcome: object) -> bool:
    return isinstance(outcome, Binary) and outcome.fallback is not None and not outcome.cached


def _binary(given: Work | None, job: ResolvedJob, result: wire.Result) -> Binary | ConfigError:
    outputs = {kind: data for kind, data in result.outputs.items() if kind != wire.SUPPLEMENT}
    if (newest := job.settings.ptx_version) and (isa := _ptx_version(outputs.get("ptx", b""))) > newest:
        outputs = {kind: data for kind, data in outputs.items() if kind != "ptx"}
        if not outputs:
            with per_process.importing:
                from . import advice
            return ConfigError(advice.ptx_too_new(isa, newest))
    own_headers = None
    if isinstance(request := job.request, wire.Compile) and result.read is not None:
        own = (path for path in result.read if not in_toolkit(path, request.toolkit_dirs))
        own_headers = tuple(path for path in own if path not in request.headers)
    return Binary(
        **outputs,
        arch=result.arch or job.arch,
        log=result.log,
        lowered_names=FrozenMap(result.lowered_names or (given._lowered_names() if given else ())),
        seconds=result.seconds,
        cached=result.cached,
        origin=result.origin,
        method=result.method,
        explanation=result.explanation,
        fallback=result.fallback,
        _headers=own_headers,
        _wanted_arch=result.arch and job.arch,
        _supplement=result.outputs.get(wire.SUPPLEMENT, b""),
        _flags=_back_end_flags(job.settings.flags, result.fallback or ()),
    )


@lru_cache(maxsize=1024)
def _back_end_flags(words: tuple[str, ...], fallback: tuple[str, ...]) -> tuple[str, ...]:
    return spell(after_front_end(parse((*words, *fallback))))


def _ptx_version(ptx: bytes) -> int:
    match = re.search(rb"^\.version (\d+)\.(\d)", ptx, re.MULTILINE)
    return int(match[1] + match[2]) if match else 0


def _failure(job: ResolvedJob, result: wire.Result, hello: wire.Hello | None) -> Error:
    """Chooses the error, and its wording, for a result whose status is a failure."""
    with per_process.importing:
        from . import advice
    request, kind = job.request, CompileError
    if result.status == wire.NO_BUILTINS:
        return NvrtcUnavailable(
            f"{job.toolkit.library} cannot load the libnvrtc-builtins that belongs beside it: set NVRTC_PATH to a "
            f"complete library, or {INSTALL_NVRTC}\n{result.log}"
        )
    if result.status == wire.FILES_UNAVAILABLE:
        return ConfigError(result.log)
    if isinstance(request, wire.Link) and result.status == wire.LINKER_UNAVAILABLE:
        return ToolUnavailable(f"cannot load {request.library} ({result.log}): install {PACKAGES['nvJitLink']}")
    if result.status == wire.OUT_OF_MEMORY:
        kind = CompileOutOfMemory
        message = f"{_library_name(job)} ran out of memory {_activity(job)}: shrink the kernel, or raise memory_limit"
    elif (
        isinstance(request, wire.Compile)
        and hello
        and (wrong := advice.misconfiguration(request, job.arch, result, hello))
    ):
        return ConfigError(wrong)
    elif advice.refuses_a_flag(result):
        kind, hint = FlagRefused, advice.flag_hint(result.log, is_link=isinstance(request, wire.Link))
        message = f"{_library_name(job)} refused a flag while {_activity(job)} ({result.status}){hint}"
    elif isinstance(request, wire.Compile):
        message = f"{request.name} did not compile for {job.arch} ({result.status}){advice.hint(request, result.log)}"
    else:
        message = f"the link for {job.arch} failed ({result.status})"
    error = kind(message, log=result.log, status=result.status)
    error.cached, error._seconds = result.cached, result.seconds
    error._supplement = result.outputs.get(wire.SUPPLEMENT, b"")
    return error


def _death(job: ResolvedJob, death: Death, output: str, hello: wire.Hello | None) -> CompileError:
    fate = "was stopped" if death.detail else describe_exit(death.exit_status)
    message = f"{_library_name(job)} {fate} while {_activity(job)}"
    if death.detail:
        message += f": {death.detail}"
    if hello and death.cause is Cause.CRASH:
        message += " (NVRTC {}.{})".format(*hello.version)

    error: CompileError
    if death.cause is Cause.TIMEOUT:
        error = CompileTimeout(message, log=output)
    elif death.cause is Cause.MEMORY:
        error = CompileOutOfMemory(message if death.detail else f"{message}: it ran out of memory", log=output)
    else:
        status = death.exit_status
        code = status if status is not None and status >= 0 else None
        error = CompilerCrash(message, log=output, signal=signal_of(status), exit_code=code)
    return error


def _library_name(job: ResolvedJob) -> str:
    return "NVRTC" if isinstance(job.request, wire.Compile) else "nvJitLink"


def _activity(job: ResolvedJob) -> str:
    return (
        f"compiling {job.name} for {job.arch}" if isinstance(job.request, wire.Compile) else f"linking for {job.arch}"
    )


def write_log(job: ResolvedJob, outcome: Binary | Error) -> None:
    """Logs a job's source, flags and outcome at the job's log level, and warns if a fallback was needed."""

    def write(level: int, text: str) -> None:
        if level >= job.settings.log_level > 0:
            log.log(level, "%s: %s", job.name, text)

    if isinstance(outcome, Binary) and _is_new_fallback(outcome):
        log.warning("%s", fallback_warning(job, outcome.fallback or ()))
    if isinstance(job.request, wire.Compile):
        write(logging.DEBUG, f"source:\n{printed.readable(job.request.source)}")
    write(logging.INFO, f"flags: {' '.join(job.request.flags)}")
    if isinstance(outcome, Error):
        write(logging.ERROR, str(outcome))
        return
    write(
        logging.INFO, f"served from the {outcome.origin}" if outcome.cached else f"compiled in {outcome.seconds:.3f} s"
    )
    if outcome.log:
        write(logging.WARNING, outcome.log.rstrip())
