"""Compiles a saved failure again."""

import re
import tempfile
from pathlib import Path

from nvrtcpool_worker.flags import Flag, parse, spell
from nvrtcpool_worker.wire import Link

from .._bundle.format import Bundle
from .._bundle.relocated import RelocatedTree
from .._cuda.options import LINKER, NVRTC, WITH_FILES
from .._model.binary import Binary
from .._pool.local import Pool
from .._resolve.lanes import CLEAN

# A bundle may come from anyone, so only flags that are known to touch no file are replayed.
_HARMLESS = {
    *NVRTC,
    *LINKER,
    *CLEAN,
    *(f"ptxas:{name}" for name in ("device-debug", "Ofast-compile", "sanitize", "compile-as-tools-patch")),
    *(f"ptxas:{name}-tensor-memory-access-check" for name in ("g", "gno")),
    "ptxas:suppress-async-bulk-multicast-advisory-warning",
} - set(WITH_FILES)
_FREE_TEXT = ("define-macro", "undefine-macro", "include-path", "pre-include")


def dropped_flags(bundle: Bundle) -> tuple[str, ...]:
    return spell(flag for flag in parse(bundle.request.flags) if not _is_harmless(flag))


def replay(bundle: Bundle, pool: Pool, timeout: float) -> Binary:
    request = bundle.request
    flags = spell(filter(_is_harmless, parse(request.flags)))
    if isinstance(request, Link):
        return pool.link([data for _, data in request.inputs], options=flags)
    with tempfile.TemporaryDirectory(prefix="nvrtcpool-") as root:
        tree = RelocatedTree(Path(root), request.directory)
        tree.write_headers(bundle.files)
        return pool.compile(tree.job(request._replace(flags=flags), bundle.files, timeout))


def _is_harmless(flag: Flag) -> bool:
    """A value can hold further flags, which an inner tool would split off."""
    if flag.name in _FREE_TEXT:
        return bool(flag.value)
    return flag.name in _HARMLESS and re.fullmatch(r"(?:[\w$+]+(?:[-,][\w$+]+)*)?", flag.value) is not None
