"""Compiles a saved failure again."""

import dataclasses
from contextlib import closing

from nvrtcpool_worker.common.flags import parse, spell, values, with_arch
from nvrtcpool_worker.common.wire import Compile, Link, from_c

from .._base.arch import virtual
from .._headers.copy import Copy, with_label
from .._headers.tree import Tree
from .._model.binary import Binary
from .._model.errors import CompileError
from .._model.job import Job
from .._model.options import Options
from .._pool.local import Pool
from .._resolve.harmless import harmless
from .._resolve.settings import overruled, parse_options
from .bundle import Bundle


def for_front_end(words: tuple[str, ...]) -> tuple[str, ...]:
    """The flags with a virtual architecture, for which NVRTC stops at PTX."""
    return with_arch(words, virtual)


def replay(bundle: Bundle, pool: Pool, options: str = "", arch: str | None = None) -> Binary:
    """Compiles or links a bundle's job on a pool, among an approximate copy of its files. Raises the job's error.

    Flags that are not known to be harmless are dropped, since a bundle may come from anyone. `options` is text for
    `Options.parse`, which overrules the bundle's flags; `arch` is that text's architecture.
    """
    request, timeout = bundle.request, bundle.timeout
    flags = harmless(request.flags)
    if options:
        saved = parse(flags)
        added = parse_options(Options.parse(options, arch or ["native", *values(saved, "gpu-architecture")][-1]))
        flags = spell([*overruled(saved, added), *added])
    if isinstance(request, Link):
        return pool.link([data for _, data in request.inputs], options=flags)
    with closing(Copy(Tree(bundle.files, same=bundle.same), request.directory, exact=False)) as copy:
        moved = copy.relocate(request._replace(flags=flags))
        try:
            # Only the first compile has all the warnings, and only the second has the source's true `__FILE__`.
            log = pool.compile(job_of(moved, timeout)).log
            binary = pool.compile(job_of(with_label(moved, request), timeout))
        except CompileError as error:
            rename_source(error, moved.name, request.name)
            raise
        return dataclasses.replace(binary, log=log.replace(moved.name, request.name))


def rename_source(error: CompileError, moved: str, original: str) -> None:
    """Puts the source's original name in the place of its relocated name, in an error's message and log."""
    error.args, error.log = (error.args[0].replace(moved, original),), error.log.replace(moved, original)


def job_of(request: Compile, timeout: float) -> Job:
    """A request as a `Job` for a pool. A job has no working directory of its own, so relocate the request first."""
    return Job(
        from_c(request.source),
        name=request.name,
        options=request.flags,
        headers={name: from_c(text) for name, text in request.headers.items()},
        name_expressions=request.name_expressions,
        timeout=timeout,
        std_headers=request.std_headers,
    )
