"""Takes a compile down its ladder of fallbacks.

A rescued binary stands in for failures. So the cache may keep it only if each of them would happen again, and only for
as long as the files that they read are unchanged.
"""

import dataclasses
from signal import SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGTRAP

from nvrtcpool_worker.common import printed, wire

from .._base.errors import ConfigError, Error
from .._model.errors import CompileError, CompileOutOfMemory, CompilerCrash, CompileTimeout
from .._resolve.backend import Death, Reply
from .._resolve.fallbacks import with_fallback
from .._resolve.resolver import ResolvedJob
from .in_flight import SharedCompile
from .results import to_result, with_tried

_HOW: dict[type, str] = {CompilerCrash: "crashed", CompileTimeout: "timed out", CompileOutOfMemory: "ran out of memory"}
_FAIR_SHARE = 0.9  # of a core. With less, a time-out may be the fault of a busy machine
_SIGNALS_OF_A_BUG = SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGTRAP  # any other came from outside


def final_reply(compile: SharedCompile, reply: Reply) -> Reply | None:
    """None if the compile has become its next fallback, and must be submitted again."""
    ladder, failures = compile.original.fallbacks, compile.failures
    if not ladder or not (failures or _died(reply)):
        return reply
    if isinstance(reply, wire.Result) and not reply.status:
        return reply._replace(fallback=ladder[len(failures) - 1])
    if isinstance(reply, Error) and not isinstance(reply, (CompileError, ConfigError)):  # a broken machine
        return reply
    failures.append(reply)
    for rung in ladder[len(failures) - 1 :]:
        if not isinstance(fallback := with_fallback(compile.original, rung), str):
            compile.fall_back(_after_failure(fallback, compile.job, reply))
            return None
        failures.append(fallback)
    first, *others = failures
    assert not isinstance(first, str)
    tried = tuple(f"{' '.join(rung)} {_fate(compile.job, each)}" for rung, each in zip(ladder, others, strict=True))
    if not isinstance(first, Error):
        return first._replace(tried=tried)
    first.args = (with_tried(first.args[0], tried),)
    return first


def _died(reply: Reply) -> bool:
    """A server that has tried the fallbacks itself says so."""
    if isinstance(reply, Error):
        return type(reply) in _HOW
    return not reply.tried and (isinstance(reply, Death) or reply.status == wire.OUT_OF_MEMORY)


def _fate(job: ResolvedJob, failure: Reply | str) -> str:
    if isinstance(failure, str):
        return f"was passed over, since it {failure}"
    return _HOW.get(type(to_result(None, job, failure, None)), "did not compile")


def _after_failure(fallback: ResolvedJob, attempt: ResolvedJob, failure: Reply) -> ResolvedJob:
    new, old = fallback.request, attempt.request
    assert isinstance(new, wire.Compile) and isinstance(old, wire.Compile)
    track = new.track and old.track and _would_recur(attempt, failure)
    failed = *old.failed, (old.flags, _files_read(old, failure))
    return dataclasses.replace(fallback, request=new._replace(track=track, failed=failed))


def _would_recur(job: ResolvedJob, failure: Reply) -> bool:
    error = to_result(None, job, failure, None)
    if isinstance(error, CompileTimeout):
        return isinstance(failure, Death) and failure.cpu_seconds >= _FAIR_SHARE * job.timeout
    if isinstance(error, CompileOutOfMemory):  # a limit that the workers share depends on the other jobs
        return job.memory_limit.each is not None
    return not isinstance(error, CompilerCrash) or error.signal in _SIGNALS_OF_A_BUG or error.exit_code is not None


def _files_read(request: wire.Compile, failure: Reply) -> wire.Trace | None:
    if not isinstance(failure, Death) or not failure.printed.startswith(printed.BUILTIN_HEADER.encode()):
        return None
    trace, complete, other_output = printed.split_trace(failure.printed, request.directory, request.headers)
    return trace if complete or not (other_output or printed.is_cut_off(failure.printed)) else None
