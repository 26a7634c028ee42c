"""Builds the stand-in for libnvrtc, once for each version of its source."""

import hashlib
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import nvrtcpool_shim

from .._base.errors import ToolUnavailable
from .._base.files import PROGRAMS, trusted_folder
from .._base.machine import cache_folder

_FLAGS = "-shared", "-fPIC", "-O2", "-fvisibility=hidden", "-pthread"


def build(scratch: Path) -> Path:
    """It is kept in the cache's folder, or if that cannot be written, in `scratch`."""
    sources = sorted(Path(nvrtcpool_shim.__file__).parent.glob("*.[ch]"))
    system = os.uname().machine, os.confstr("CS_GNU_LIBC_VERSION"), _FLAGS
    name = hashlib.sha1(b"\0".join([repr(system).encode(), *map(Path.read_bytes, sources)])).hexdigest() + ".so"
    folder = scratch
    with suppress(OSError):
        kept = trusted_folder(cache_folder() / PROGRAMS)
        loadable = ":" not in str(kept) and not os.statvfs(kept).f_flag & os.ST_NOEXEC  # LD_AUDIT is a list
        if loadable and (os.access(kept / name, os.R_OK) or os.access(kept, os.W_OK)):
            folder = kept
    if not (library := folder / name).exists():
        temporary = f"{library}.{os.urandom(6).hex()}.tmp"
        command = [*_compiler(), *_FLAGS, "-o", temporary, *(str(each) for each in sources if each.suffix == ".c")]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise ToolUnavailable(
                f"{command[0]} cannot build the stand-in for libnvrtc: set CC\n{done.stderr}".rstrip()
            )
        os.replace(temporary, library)
    return library


def _compiler() -> list[str]:
    if command := shlex.split(os.environ.get("CC", "")):
        return command
    if importlib.util.find_spec("ziglang"):
        return [sys.executable, "-m", "ziglang", "cc"]
    if path := next(filter(None, map(shutil.which, ("cc", "gcc", "clang"))), None):
        return [path]
    raise ToolUnavailable("`run` needs a C compiler once: install one, or pip install 'nvrtcpool[run]', which has one")
