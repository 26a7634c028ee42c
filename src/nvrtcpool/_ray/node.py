"""The actor on each node: a manager, and the headers that the node has been sent."""

import asyncio
import dataclasses
import os
import socket
import tempfile
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

from nvrtcpool_worker.common import files, printed, wire

from .._base.errors import Error, NvrtcUnavailable
from .._bundle.relocated import RelocatedTree
from .._cache.libraries import digests_of
from .._cuda.toolkit import Toolkit, find_toolkit, header_version
from .._model.outcomes import Stats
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
        if isinstance(reply, Death):  # our paths and our speed mean nothing to the submitter
            output = printed.split_trace(reply.printed, request.directory, request.headers)[2]
            output = output.replace(wire.to_c(request.name), wire.to_c(job.name))
            reply = reply._replace(printed=output, cpu_seconds=0.0)
        elif isinstance(reply, wire.Result) and reply.status == wire.NO_BUILTINS:
            reply = NvrtcUnavailable(f"{self._toolkit.library} cannot load its libnvrtc-builtins")
        elif isinstance(reply, wire.Result) and reply.status:
            reply = reply._replace(log=reply.log.replace(request.name, job.name), read=None)
        return NodeReply(reply, in_place, tuple(account.spans))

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

    def _texts(self, digests: dict[str, bytes]) -> dict[str, bytes]:
        return {name: self._contents[digest] for name, digest in digests.items()}


def files_unavailable(message: str) -> wire.Result:
    return wire.Result(wire.FILES_UNAVAILABLE, message, {}, {}, 0.0)
