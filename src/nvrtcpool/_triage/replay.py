"""Compiles a saved failure again."""

import tempfile
from pathlib import Path

from nvrtcpool_worker.flags import parse, spell
from nvrtcpool_worker.wire import Link

from .._bundle.format import Bundle
from .._bundle.relocated import RelocatedTree
from .._model.binary import Binary
from .._pool.local import Pool
from .._resolve.settings import may_write_files


def replay(bundle: Bundle, pool: Pool, timeout: float) -> Binary:
    """A bundle may come from anyone, so flags that could write a file are left out."""
    request = bundle.request
    flags = spell(flag for flag in parse(request.flags) if not may_write_files(flag))
    if isinstance(request, Link):
        return pool.link([data for _, data in request.inputs], options=flags)
    with tempfile.TemporaryDirectory(prefix="nvrtcpool-") as root:
        tree = RelocatedTree(Path(root), request.directory)
        tree.write_headers(bundle.files)
        return pool.compile(tree.job(request._replace(flags=flags), bundle.files, timeout))
