"""Takes a compile down its ladder of fallbacks."""

from nvrtcpool_worker import wire

from .._base.errors import ConfigError, Error
from .._model.errors import CompileError, CompileOutOfMemory, CompilerCrash, CompileTimeout
from .._resolve.backend import Death, Reply
from .._resolve.fallbacks import with_fallback
from .in_flight import SharedCompile
from .results import to_result, with_tried

_HOW = {CompilerCrash: "crashed", CompileTimeout: "timed out", CompileOutOfMemory: "ran out of memory"}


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
    if len(failures) <= len(ladder):
        compile.fall_back(with_fallback(compile.original, ladder[len(failures) - 1]))
        return None
    first, *others = failures
    kinds = (type(to_result(None, compile.job, each, None)) for each in others)
    tried = tuple(
        f"{' '.join(rung)} {_HOW.get(kind, 'did not compile')}" for rung, kind in zip(ladder, kinds, strict=True)
    )
    if not isinstance(first, Error):
        return first._replace(tried=tried)
    first.args = (with_tried(first.args[0], tried),)
    return first


def _died(reply: Reply) -> bool:
    """A server that has tried the fallbacks itself says so."""
    if isinstance(reply, Error):
        return type(reply) in _HOW
    return not reply.tried and (isinstance(reply, Death) or reply.status == wire.OUT_OF_MEMORY)
