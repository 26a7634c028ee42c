"""The actor on each node: an ordinary pool, and the headers that it has been sent."""

import hashlib
import os
import socket
import tempfile
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from nvrtcpool_worker.common import files, wire
from nvrtcpool_worker.common.files import builtins_beside
from nvrtcpool_worker.common.wire import from_c

from .._base.errors import ConfigError, Error
from .._bundle.relocated import RelocatedTree
from .._cuda.toolkit import Toolkit, find_toolkit, header_version
from .._model.binary import Binary
from .._model.errors import CompileError
from .._model.job import Job
from .._model.outcomes import Stats
from .._pool.local import Pool
from .._resolve.overrides import variable
from .shipping import Tree


@dataclass(frozen=True, kw_only=True)
class Introduction:
    host: str
    library: str
    fingerprint: str
    hello: wire.Hello


@lru_cache(maxsize=4)
def fingerprint(toolkit: Toolkit) -> str:
    """Equal on two machines if they have the same library and the same release of headers."""
    digest = hashlib.sha256(repr([header_version(folder) for folder in toolkit.include_dirs]).encode())
    for path in (toolkit.library, *sorted(set(map(os.path.realpath, builtins_beside(toolkit.library))))):
        with open(path, "rb") as file:
            while chunk := file.read(1 << 20):
                digest.update(chunk)
    return digest.hexdigest()


class Node:
    async def open(
        self, workers: int, library: str, memory_limit: int | str | None, accelerate: bool
    ) -> Introduction | Error:
        for setting in ("optimization", "lineinfo", "sanitize"):  # the submitter has applied its own
            os.environ.pop(variable(setting), None)
        self._folder = tempfile.TemporaryDirectory(prefix="nvrtcpool-")
        self._root = Path(self._folder.name)
        self._trees: dict[str, Tree] = {}
        self._uncopied: dict[str, OSError] = {}
        self._contents: dict[bytes, bytes] = {}
        try:
            toolkit = find_toolkit(library if os.path.isfile(library) and not os.environ.get("NVRTC_PATH") else None)
            self._pool = Pool(
                workers, memory_limit=memory_limit, cache=False, accelerate=accelerate, nvrtc=toolkit.library
            )
            hello = wire.Hello(self._pool.nvrtc.version, (), ())
        except Error as error:
            return error
        return Introduction(
            host=socket.gethostname(), library=toolkit.library, fingerprint=fingerprint(toolkit), hello=hello
        )

    async def install(self, key: str, tree: Tree, new_contents: dict[bytes, bytes], _after: None) -> None:
        """Ray runs a call after those whose results it is passed, which is all that `_after` is for."""
        self._contents |= new_contents
        self._trees[key] = tree
        try:
            RelocatedTree(self._root / key, tree.directory).write_headers(self._texts(tree.files))
        except OSError as error:
            self._uncopied[key] = error

    async def compile(
        self, request: wire.Compile, key: str, timeout: float, priority: int, in_place: bool, _after: None
    ) -> tuple[Binary | Error, bool]:
        """Also says whether the job ran among the user's own files, which `in_place` asks for where they are here."""
        tree = self._trees[key]
        request = request._replace(headers=self._texts(tree.in_memory))
        in_place = in_place and self._sees(tree)
        try:
            job = self._enter(request, key, timeout, in_place)
        except OSError as error:  # the job's own doing, such as a path that is too long, and no reason to lose a node
            return ConfigError(f"cannot copy the files of {request.name} to {socket.gethostname()}: {error}"), in_place
        try:
            return await self._pool.acompile(job, priority=priority), in_place
        except Error as error:
            error.args = (error.args[0].replace(job.name, request.name),)
            if isinstance(error, CompileError):
                error.log = error.log.replace(job.name, request.name)
                error.job = error._reproducer = None  # the submitter has its own
            return error.with_traceback(None), in_place

    async def stats(self) -> Stats:
        return self._pool.stats()

    async def close(self) -> None:
        if hasattr(self, "_pool"):
            self._pool.close(cancel=True)
        self._folder.cleanup()

    def _enter(self, request: wire.Compile, key: str, timeout: float, in_place: bool) -> Job:
        """Changes to the job's working directory on this node."""
        tree = self._trees[key]
        if in_place:
            os.chdir(tree.directory)
            return Job(
                from_c(request.source),
                name=request.name,
                options=request.flags,
                headers={name: from_c(text) for name, text in request.headers.items()},
                name_expressions=request.name_expressions,
                timeout=timeout,
                std_headers=request.std_headers,
            )
        if key in self._uncopied:
            raise self._uncopied[key]
        relocated = RelocatedTree(self._root / key, tree.directory)
        job = relocated.job(request, self._texts(tree.files), timeout)
        os.chdir(relocated.place(""))
        return job

    def _texts(self, digests: dict[str, bytes]) -> dict[str, bytes]:
        return {name: self._contents[digest] for name, digest in digests.items()}

    def _sees(self, tree: Tree) -> bool:
        expected = [
            (path, digest, None) for path, digest in {**dict.fromkeys(tree.absent, files.ABSENT), **tree.files}.items()
        ]
        return os.access(tree.directory, os.X_OK) and files.unchanged(expected, tree.directory)
