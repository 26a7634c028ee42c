"""Turns the way that a task ended into its caller's `Binary` or error."""

import copy
import logging
import re

from nvrtcpool_worker import printed, wire

from . import _advice
from ._binary import Binary
from ._errors import (
    CompileError,
    CompileOutOfMemory,
    CompilerCrash,
    CompileTimeout,
    ConfigError,
    Error,
    NvrtcUnavailable,
    ToolUnavailable,
)
from ._evidence import Evidence
from ._frozen import FrozenMap
from ._job import Job
from ._resolve import Plan
from ._task import Cause, Death, Ending, Hit, describe_exit, signal_of
from ._toolkit import INSTALL_NVRTC, PACKAGES

_log = logging.getLogger("nvrtcpool")


def conclude(job: Job | None, plan: Plan, ending: Ending, hello: wire.Hello | None) -> Binary | Error:
    outcome: Binary | Error
    traced: tuple[str, ...] = ()
    if isinstance(ending, Hit):
        outcome = _binary(plan, ending.result, cached=True)
    elif isinstance(ending, Error):
        outcome = copy.copy(ending)  # many jobs may share one, and each raise adds to its traceback
    elif isinstance(ending, Death):
        outcome, traced = _death(plan, ending, hello)
        outcome._seconds = ending.seconds
    elif ending.status:
        outcome = _failure(plan, ending, hello)
    else:
        outcome = _binary(plan, ending, cached=False)
    if isinstance(outcome, CompileError):
        outcome.job = job
        outcome._evidence = Evidence(plan.request, plan.timeout, hello.version if hello else None, traced)
    if plan.settings.log_level:
        _write_log(plan, outcome)
    return outcome


def _binary(plan: Plan, result: wire.Result, *, cached: bool) -> Binary | ConfigError:
    outputs = result.outputs
    if (newest := plan.settings.ptx_version) and (isa := _ptx_version(outputs.get("ptx", b""))) > newest:
        outputs = {kind: data for kind, data in outputs.items() if kind != "ptx"}
        if not outputs:
            return ConfigError(_advice.ptx_too_new(isa, newest))
    return Binary(
        **outputs,
        arch=plan.arch,
        log=result.log,
        lowered_names=FrozenMap(result.lowered_names),
        seconds=result.seconds,
        cached=cached,
        method=result.method,
        explanation=result.explanation,
    )


def _ptx_version(ptx: bytes) -> int:
    match = re.search(rb"^\.version (\d+)\.(\d)", ptx, re.MULTILINE)
    return int(match[1] + match[2]) if match else 0


def _failure(plan: Plan, result: wire.Result, hello: wire.Hello | None) -> Error:
    request, kind = plan.request, CompileError
    if result.status == "NVRTC_ERROR_BUILTIN_OPERATION_FAILURE":
        return NvrtcUnavailable(
            f"{plan.toolkit.library} cannot load the libnvrtc-builtins that belongs beside it: set NVRTC_PATH to a "
            f"complete library, or {INSTALL_NVRTC}\n{result.log}"
        )
    if isinstance(request, wire.Link) and result.status == wire.LINKER_UNAVAILABLE:
        return ToolUnavailable(f"cannot load {request.library} ({result.log}): install {PACKAGES['nvJitLink']}")
    if result.status == wire.OUT_OF_MEMORY:
        kind = CompileOutOfMemory
        message = f"{_actor(plan)} ran out of memory {_doing(plan)}: shrink the kernel, or raise memory_limit"
    elif isinstance(request, wire.Compile):
        if hello and (mistake := _advice.misconfiguration(request, plan.arch, result.log, hello)):
            return ConfigError(mistake)
        message = f"{request.name} did not compile for {plan.arch} ({result.status}){_advice.hint(request, result.log)}"
    else:
        message = f"the link for {plan.arch} failed ({result.status})"
    error = kind(message, log=result.log, status=result.status)
    error._seconds = result.seconds
    return error


def _death(plan: Plan, death: Death, hello: wire.Hello | None) -> tuple[CompileError, tuple[str, ...]]:
    """The error, and the files that the compile had read by then."""
    in_memory = plan.request.headers if isinstance(plan.request, wire.Compile) else {}
    trace, _, output = printed.split_trace(death.printed, plan.directory, in_memory)
    log = printed.readable(output)
    fate = "was stopped" if death.detail else describe_exit(death.exit_status)
    message = f"{_actor(plan)} {fate} while {_doing(plan)}"
    if death.detail:
        message += f": {death.detail}"
    if hello and death.cause is Cause.CRASH:
        message += " (NVRTC {}.{})".format(*hello.version)

    error: CompileError
    if death.cause is Cause.TIMEOUT:
        error = CompileTimeout(message, log=log)
    elif death.cause is Cause.MEMORY:
        error = CompileOutOfMemory(message if death.detail else f"{message}: it ran out of memory", log=log)
    else:
        status = death.exit_status
        code = status if status is not None and status >= 0 else None
        error = CompilerCrash(message, log=log, signal=signal_of(status), exit_code=code)
    return error, tuple(dict.fromkeys(path for _, path in trace))


def _actor(plan: Plan) -> str:
    return "NVRTC" if isinstance(plan.request, wire.Compile) else "nvJitLink"


def _doing(plan: Plan) -> str:
    return (
        f"compiling {plan.name} for {plan.arch}"
        if isinstance(plan.request, wire.Compile)
        else f"linking for {plan.arch}"
    )


def _write_log(plan: Plan, outcome: Binary | Error) -> None:
    def write(level: int, text: str) -> None:
        if level >= plan.settings.log_level:
            _log.log(level, "%s: %s", plan.name, text)

    if isinstance(plan.request, wire.Compile):
        write(logging.DEBUG, f"source:\n{printed.readable(plan.request.source)}")
    write(logging.INFO, f"flags: {' '.join(plan.request.flags)}")
    if isinstance(outcome, Error):
        write(logging.ERROR, str(outcome))
        return
    write(logging.INFO, "served from the cache" if outcome.cached else f"compiled in {outcome.seconds:.3f} s")
    if outcome.log:
        write(logging.WARNING, outcome.log.rstrip())
