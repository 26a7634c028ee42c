"""The actor on each node: a manager, and the headers that the node has been sent."""

import asyncio
import dataclasses
import os
import socket
import tempfile
import time
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

from nvrtcpool_worker.common import files, printed, wire

from .._base.errors import Error, NvrtcUnavailable
from .._bundle.relocated import RelocatedTree
from .._cache.libraries import digests_of
from .._cache.roots import paths_in
from .._cuda.toolkit import Toolkit, find_toolkit, header_version
from .._model.outcomes import Stats
from .._pack.copy import Copy, check_can_be_copied
from .._pack.jobs import LeftOut
from .._pack.jobs import Tree as PackedTree
from .._pack.trial import Trial
from .._resolve.memory import MemoryLimit
from .._resolve.resolver import ResolvedJob
from .._workers.account import Account, Span
from .._workers.manager import Manager
from .._workers.submission import Death, Reply, Stored, Submission
from .shipping import Tree


class Introduction(NamedTuple):
    library: str
    fingerprint: object
    hello: wire.Hello


@lru_cache(maxsize=4)
def fingerprint(toolkit: Toolkit) -> object:
    """Equal on two machines if they have the same library and the same release of headers."""
    library = digests_of(files.library_files(toolkit.library))
    return library, [header_version(folder) for folder in toolkit.include_dirs]


class NodeReply(NamedTuple):
    reply: Reply
    in_place: bool = False  # it ran among the user's own files, as it does if they are here and it records paths
    spans: tuple[Span, ...] = ()


class Node:
    async def open(self, workers: int, library: str, memory_limit: int | str | None) -> Introduction | Error:
        self._folder = tempfile.TemporaryDirectory(prefix="nvrtcpool-")
        self._trees: dict[str, Tree] = {}
        self._uncopied: dict[str, OSError] = {}
        self._copies: WeakValueDictionary[str, Copy] = WeakValueDictionary()
        self._contents: dict[bytes, bytes] = {}
        try:
            is_here = os.path.isfile(library) and not os.environ.get("NVRTC_PATH")
            self._toolkit = find_toolkit(library if is_here else None)
            self._manager = Manager(workers, self._toolkit.nvrtc, MemoryLimit.parse(memory_limit), None)
            self._manager.request(partial(self._manager.warm, 1))
        except Error as error:
            return error
        return Introduction(self._toolkit.library, fingerprint(self._toolkit), *self._manager.hellos.values())

    async def install(self, key: str, tree: Tree, new_contents: dict[bytes, bytes], _after: None) -> None:
        """Ray runs a call after the calls whose results it is passed, which is all that `_after` is for."""
        self._contents |= new_contents
        self._trees[key] = tree
        try:
            self._copy_of(key).write_headers(self._texts(tree.files))
        except OSError as error:
            self._uncopied[key] = error

    async def compile(self, job: ResolvedJob, key: str, priority: int, _after: None) -> NodeReply:
        assert isinstance(job.request, wire.Compile)
        tree = self._trees[key]
        folders = self._toolkit.folders(job.request.std_headers) if job.request.toolkit_dirs else ()  # as under `run`
        request = job.request._replace(headers=self._texts(tree.in_memory), toolkit_dirs=folders, track=False)
        if job.for_pack:
            return await self._compile_for_pack(job, request, key, priority)
        try:
            if not (in_place := job.settings.records_paths and tree.is_here()):
                if key in self._uncopied:
                    raise self._uncopied[key]
                request = self._copy_of(key).request(request, self._texts(tree.files))
        except OSError as error:  # the job's own doing, such as a path that is too long, and no reason to lose a node
            message = f"cannot copy the files of {job.name} to {socket.gethostname()}: {error}"
            return NodeReply(files_unavailable(message))
        account = Account()
        reply = await self._run(dataclasses.replace(job, request=request, toolkit=self._toolkit), priority, account)
        if isinstance(reply, wire.Result) and reply.status:
            reply = reply._replace(read=None)
        return NodeReply(self._for_submitter(reply, request, job.name), in_place, tuple(account.spans))

    async def _compile_for_pack(self, job: ResolvedJob, request: wire.Compile, key: str, priority: int) -> NodeReply:
        """A pack needs just the paths on which a result depends, so the worker lists them, as in a local pool."""
        assert isinstance(job.request, wire.Compile)
        here, account = dataclasses.replace(job, request=request, toolkit=self._toolkit), Account()
        reply: Reply | None = None
        try:
            trial = None if self._trees[key].is_here() else Trial(self._exact_copy_of(key, job), here)
            while reply is None:
                sent = trial.job if trial else here
                assert isinstance(sent.request, wire.Compile)
                request = sent.request._replace(track=True, submitted_ns=time.time_ns())
                reply = await self._run(dataclasses.replace(sent, request=request), priority, account)
                reply = trial.after(reply) if trial and isinstance(reply, wire.Result) else reply
            if isinstance(reply, wire.Result):
                reply = _with_toolkit(reply, dict(zip(request.toolkit_dirs, job.request.toolkit_dirs, strict=True)))
        except (OSError, LeftOut) as error:
            reply = files_unavailable(f"{job.name} cannot be packed on {socket.gethostname()}: {error}")
        return NodeReply(self._for_submitter(reply, request, job.name), spans=tuple(account.spans))

    def _for_submitter(self, reply: Reply, request: wire.Compile, name: str) -> Reply:
        """Our paths and our speed mean nothing to the submitter."""
        if isinstance(reply, Death):
            output = printed.split_trace(reply.printed, request.directory, request.headers)[2]
            return reply._replace(printed=output.replace(wire.to_c(request.name), wire.to_c(name)), cpu_seconds=0.0)
        if isinstance(reply, wire.Result) and reply.status == wire.NO_BUILTINS:
            return NvrtcUnavailable(f"{self._toolkit.library} cannot load its libnvrtc-builtins")
        if isinstance(reply, wire.Result) and reply.status:
            return reply._replace(log=reply.log.replace(request.name, name))
        return reply

    async def stats(self) -> Stats:
        return self._manager.stats()

    async def close(self) -> None:
        if hasattr(self, "_manager"):
            self._manager.stop()
            self._manager.join()
        self._folder.cleanup()

    async def _run(self, job: ResolvedJob, priority: int, account: Account) -> Reply:
        replies: asyncio.Queue[Reply | Stored] = asyncio.Queue()
        loop = asyncio.get_running_loop()
        submission = Submission(job, priority, lambda reply: loop.call_soon_threadsafe(replies.put_nowait, reply))
        submission.account = account
        self._manager.submit(submission)
        try:
            reply = await replies.get()
        except asyncio.CancelledError:
            self._manager.withdraw(submission)
            raise
        assert isinstance(reply, (wire.Result, Death, Error))  # it has no claim
        return reply

    def _copy_of(self, key: str) -> RelocatedTree:
        return RelocatedTree(Path(self._folder.name, key), self._trees[key].directory)

    def _exact_copy_of(self, key: str, job: ResolvedJob) -> Copy:
        check_can_be_copied(job, "this node cannot see them")
        if (copy := self._copies.get(key)) is None:
            tree = self._trees[key]
            copy = self._copies[key] = Copy(
                PackedTree(self._texts(tree.files), same=tree.same), tree.directory, tree.folders
            )
        return copy

    def _texts(self, digests: dict[str, bytes]) -> dict[str, bytes]:
        return {name: self._contents[digest] for name, digest in digests.items()}


def _with_toolkit(result: wire.Result, folders: dict[str, str]) -> wire.Result:
    """`folders` leads from each of our toolkit's folders to the submitter's."""
    moves = {f"{ours}/": f"{theirs}/" for ours, theirs in folders.items() if ours != theirs}
    if result.dependencies is None or paths_in(result, moves):
        return result._replace(dependencies=None)

    def moved(path: str) -> str:
        return next((theirs + path[len(ours) :] for ours, theirs in moves.items() if path.startswith(ours)), path)

    dependencies = tuple((moved(path), digest, None) for path, digest, _ in result.dependencies)
    return result._replace(dependencies=dependencies, read=result.read and tuple(map(moved, result.read)))


def files_unavailable(message: str) -> wire.Result:
    return wire.Result(wire.FILES_UNAVAILABLE, message, {}, {}, 0.0)
