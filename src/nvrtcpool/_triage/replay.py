"""Compiles a saved failure again."""

import tempfile
from pathlib import Path

from nvrtcpool_worker.common.flags import parse, spell, values, with_arch
from nvrtcpool_worker.common.wire import Compile, Link, from_c

from .._base.arch import virtual
from .._bundle.format import Bundle
from .._bundle.harmless import harmless
from .._bundle.relocated import RelocatedTree
from .._model.binary import Binary
from .._model.job import Job
from .._model.options import Options
from .._pool.local import Pool
from .._resolve.settings import overruled, parse_options


def for_front_end(words: tuple[str, ...]) -> tuple[str, ...]:
    """The flags with a virtual architecture, for which NVRTC stops at PTX."""
    return with_arch(words, virtual)


def replay(bundle: Bundle, pool: Pool, options: str = "", arch: str | None = None) -> Binary:
    """`options` is text for `Options.parse`, which overrules the bundle's flags; `arch` is that text's architecture."""
    request, timeout = bundle.request, bundle.timeout
    flags = harmless(request.flags)
    if options:
        saved = parse(flags)
        added = parse_options(Options.parse(options, arch or ["native", *values(saved, "gpu-architecture")][-1]))
        flags = spell([*overruled(saved, added), *added])
    if isinstance(request, Link):
        return pool.link([data for _, data in request.inputs], options=flags)
    with tempfile.TemporaryDirectory(prefix="nvrtcpool-") as root:
        tree = RelocatedTree(Path(root), request.directory)
        tree.write_headers(bundle.files)
        return pool.compile(job_of(tree.request(request._replace(flags=flags), bundle.files), timeout))


def job_of(request: Compile, timeout: float) -> Job:
    return Job(
        from_c(request.source),
        name=request.name,
        options=request.flags,
        headers={name: from_c(text) for name, text in request.headers.items()},
        name_expressions=request.name_expressions,
        timeout=timeout,
        std_headers=request.std_headers,
    )
