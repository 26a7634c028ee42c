"""Requests and replies as the fields of docs/internals/protocol.md, in both directions."""

from collections.abc import Iterator
from typing import get_args

from nvrtcpool_worker.common import reasons, wire

from .._base import errors
from .._base.errors import Error, WorkerStartError
from .._cuda.toolkit import STD_HEADERS
from .._model.binary import OUTPUTS
from .._model.outcomes import Stats, WorkerStats
from .._resolve.resolver import Fallbacks
from .._workers.account import Account, Span
from .._workers.submission import Cause, Death, Reply, Submission
from .elsewhere import view_of_files
from .frames import Message, ProtocolError

Fields = Iterator[tuple[str, object]]

_METHODS: dict[str, wire.Method] = {name: name for name in get_args(wire.Method)}
_ORIGINS: dict[str, wire.Origin] = {name: name for name in get_args(wire.Origin)}


def submission_fields(submission: Submission) -> Fields:
    """The fields of the `compile` or `link` message that sends this job to a server."""
    request = submission.job.request
    yield from (("timeout", submission.timeout), ("priority", submission.priority))
    yield from fallback_fields(submission.job.fallbacks or ((),))
    yield from (("flag", flag) for flag in request.flags)
    yield "account", bool(submission.job.log_files)
    if submission.job.for_pack or submission.job.recorded:
        yield from (("dependencies", True), ("recorded", submission.job.recorded))
    for name, value in submission.job.toolkit.nvrtc.variables:
        yield from (("variable_name", name), ("variable", value))
    if isinstance(request, wire.Link):
        yield from (("linker", request.library), ("device_runtime", request.device_runtime))
        for kind, data in request.inputs:
            yield from (("input_kind", kind), ("input", data))
        return
    if request.pch:
        yield "flag", "--pch"
    yield from (("source", request.source), ("name", request.name), ("directory", request.directory))
    yield "view", view_of_files()
    yield from (("name_expression", expression) for expression in request.name_expressions)
    for name, text in request.headers.items():
        yield from (("header_name", name), ("header", text))
    yield from (("accelerate", request.accelerate), ("std_headers", request.std_headers))


def fallback_fields(fallbacks: Fallbacks) -> Fields:
    return (("fallback", "\0".join(flags)) for flags in fallbacks)


def read_fallbacks(message: Message) -> Fallbacks:
    return tuple(tuple(flags.split("\0")) for flags in message.texts("fallback") if flags)


def read_request(message: Message, toolkit_dirs: tuple[str, ...], std_headers: bool) -> wire.Compile | wire.Link:
    """Reads a `compile` or `link` message. `toolkit_dirs` and the default for `std_headers` are the server's."""
    if message.kind == "link":
        inputs = tuple(message.pairs("input_kind", "input"))
        if not all(kind in wire.LINK_INPUTS for kind, _ in inputs):
            raise ProtocolError(f"an input_kind must be one of {', '.join(wire.LINK_INPUTS)}")
        return wire.Link(message.text("linker"), inputs, message.texts("flag"), message.text("device_runtime", ""))
    verbatim = bool(message.number("verbatim", int, 0))
    std_headers = bool(message.number("std_headers", int, int(std_headers)))
    if verbatim:  # the stand-ins need libcu++, which the program may not have on its path
        toolkit_dirs = toolkit_dirs if std_headers else ()
    return wire.Compile(
        source=message.one("source"),
        name=message.text("name", "kernel.cu"),
        headers=dict(message.pairs("header_name", "header")),
        name_expressions=message.texts("name_expression"),
        flags=message.texts("flag"),
        toolkit_dirs=(*toolkit_dirs, STD_HEADERS) if std_headers else toolkit_dirs,
        std_headers=std_headers,
        directory=message.text("directory"),
        accelerate=bool(message.number("accelerate", int, 1)),
        verbatim=verbatim,
    )


def reply_fields(reply: Reply) -> Fields:
    """The fields that tell a client of an error, a death or a result. `read_reply` reads them."""
    if isinstance(reply, Error):
        yield from (("error_kind", type(reply).__name__), ("error", str(reply)))
        return
    yield from (("seconds", reply.seconds), *(("tried", attempt) for attempt in reply.tried))
    yield "pack_miss", reply.pack_miss or None
    if isinstance(reply, Death):
        yield from (("death", reply.cause.name.lower()), ("detail", reply.detail), ("exit_status", reply.exit_status))
        yield "last_output", reply.printed
        return
    yield from (("status", reply.status), ("cached", reply.cached), ("method", reply.method))
    yield from (("origin", reply.origin), ("arch", reply.arch or None))
    yield from (("explanation", reply.explanation), *({"log": reply.log} | reply.outputs).items())
    yield from (("plain_code", reply.plain_code or None), ("saved", reply.saved_seconds or None))
    yield from (("fallback", flag) for flag in reply.fallback or ())
    for expression, symbol in reply.lowered_names.items():
        yield from (("name_expression", expression), ("lowered_name", symbol))
    if reply.read is not None:
        yield "read_all", reply.read_all
        yield from (("read", path) for path in reply.read)


def dependency_fields(reply: Reply | None) -> Fields:
    """The fields that list a result's dependencies, if they are known."""
    if isinstance(reply, wire.Result) and reply.dependencies is not None:
        yield "dependencies", True
        for path, digest, _ in reply.dependencies:
            yield from (("dependency_path", path), ("dependency", digest))


def read_reply(message: Message) -> Reply:
    if "error" in message:
        return read_error(message)
    seconds, tried, pack_miss = message.number("seconds", float), message.texts("tried"), message.text("pack_miss", "")
    if "death" in message:
        status = message.number("exit_status", int) if "exit_status" in message else None
        cause = Cause[message.text("death").upper()]
        return Death(cause, message.text("detail"), status, message.one("last_output"), seconds, tried, 0.0, pack_miss)
    dependencies = tuple((*pair, None) for pair in message.pairs("dependency_path", "dependency"))
    return wire.Result(
        dependencies=dependencies if "dependencies" in message else None,
        status=message.text("status", "") or None,
        log=message.text("log"),
        outputs={kind: message.one(kind) for kind in (*OUTPUTS, wire.SUPPLEMENT) if kind in message},
        lowered_names=dict(zip(message.texts("name_expression"), message.texts("lowered_name"), strict=True)),
        seconds=seconds,
        method=_METHODS[message.text("method")],
        explanation=message.text("explanation"),
        read=message.texts("read") if "read_all" in message else None,
        read_all=bool(message.number("read_all", int, 0)),
        fallback=message.texts("fallback") or None,
        tried=tried,
        origin=_ORIGINS[message.text("origin")],
        arch=message.text("arch", ""),
        pack_miss=pack_miss,
        plain_code=message.text("plain_code", ""),
        saved_seconds=message.number("saved", float, 0.0),
    )


def account_fields(account: Account) -> Fields:
    """The fields that give a client the job's account, for its log."""
    miss = reasons.joined(account.misses) or wire.Reason("", "")
    yield from (("miss", miss.text), ("miss_code", miss.code), ("shared", account.shared))
    for span in account.spans:
        yield "span", f"{span.what} {span.worker} {span.began} {span.ended or 'inf'} {span.pool}"


def read_account(message: Message, account: Account) -> None:
    """Fills in a job's account from its reply. A reply has one only if the job asked for it, and reached the queue."""
    if code := message.text("miss_code", ""):
        account.misses = (wire.Reason(code, message.text("miss")),)
    account.shared = bool(message.number("shared", int, 0))
    for what, worker, began, ended, pool in (span.split(" ", 4) for span in message.texts("span")):
        account.spans.append(Span(what, pool, int(worker), float(began), float(ended)))


def read_error(message: Message) -> Error:
    """Rebuilds the error that a reply carries. An unknown kind becomes a WorkerStartError."""
    kind: type[Error] = getattr(errors, message.text("error_kind", ""), WorkerStartError)
    return kind(message.text("error"))


def hello_fields(hello: wire.Hello | None) -> Fields:
    if hello:
        yield "nvrtc", "{}.{}".format(*hello.version)
        yield from (("architecture", number) for number in hello.architectures)


def read_hello(message: Message) -> wire.Hello | None:
    if "nvrtc" not in message:
        return None
    major, minor = map(int, message.text("nvrtc").split("."))
    return wire.Hello((major, minor), tuple(map(int, message.all("architecture"))), ())


def stats_fields(stats: Stats) -> Fields:
    yield from ((name, value) for name, value in vars(stats).items() if name != "workers")
    yield from (("worker", f"{worker.pid} {int(worker.busy)} {worker.rss}") for worker in stats.workers)


def read_stats(message: Message) -> Stats:
    rows = (map(int, row.split()) for row in message.all("worker"))
    workers = tuple(WorkerStats(pid=pid, busy=bool(busy), rss=rss) for pid, busy, rss in rows)
    counts = {name: message.number(name, int) for name in vars(Stats()) if name != "workers"}
    return Stats(workers=workers, **counts)
