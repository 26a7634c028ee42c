"""Compiles the shim, the preloaded library that stands in for libnvrtc.

`CC` is often meant for the command, as in `CC=... nvrtcpool run make`, while the shim serves all later commands. So the
shim is built without instrumentation, for any processor of this family, and is loaded once before it is kept.
"""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from .._base.errors import ToolUnavailable

# Fortified calls are glibc's own, and a program that is linked with musl must still start.
_FLAGS = "-shared", "-fPIC", "-O2", "-fvisibility=hidden", "-U_FORTIFY_SOURCE", "-x", "c"
_INSTRUMENTATION = "-fsanitize", "-fprofile", "-finstrument", "-fcoverage", "--coverage", "-coverage", "-pg"
_MACHINE = os.uname().machine
_OLDEST_PROCESSOR = {"x86_64": ["-march=x86-64"], "aarch64": ["-march=armv8-a"]}.get(_MACHINE, [])


def build(sources: Sequence[Path], scratch: Path) -> bytes:
    """Returns the shim as built by the first compiler that can, in a folder under `scratch`. Raises ToolUnavailable."""
    failures = []
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        library, files = Path(folder, "shim.so"), [str(source) for source in sources if source.suffix == ".c"]
        for compiler in _compilers():
            is_zig = any("zig" in os.path.basename(word) for word in compiler)
            target = ["-target", f"{_MACHINE}-linux-gnu.2.17"] if is_zig else _OLDEST_PROCESSOR
            failure = _failure([*compiler, *target, *_FLAGS, "-o", str(library), *files], TMPDIR=folder)
            # The dynamic linker only complains of a library that it cannot preload, so we load it by name as well.
            trial = [sys.executable, "-I", "-S", "-c", "import ctypes, sys; ctypes.CDLL(sys.argv[1])", str(library)]
            if not (failure := failure or _failure(trial, LD_PRELOAD=str(library))):
                return library.read_bytes()
            failures.append(f"\n{compiler[0]} cannot build the stand-in for libnvrtc: {failure}")
    cure = "install one and set CC, or pip install 'nvrtcpool[run]', which has one"
    raise ToolUnavailable(f"`run` needs a C compiler once: {cure}{''.join(failures)}")


def _compilers() -> Iterator[list[str]]:
    """The command of each C compiler to try, in order: `CC`, Zig from the extra `run`, and those on the PATH."""
    with suppress(ValueError):  # a quote is not closed
        if words := [word for word in shlex.split(os.environ.get("CC", "")) if not word.startswith(_INSTRUMENTATION)]:
            yield words
    if importlib.util.find_spec("ziglang"):
        yield [sys.executable, "-m", "ziglang", "cc"]
    yield from ([path] for path in map(shutil.which, ("cc", "gcc", "clang")) if path)


def _failure(command: list[str], **variables: str) -> str:
    """Runs a command with further variables, and returns why it failed. The result is empty if it succeeded."""
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=os.environ | variables)
    except OSError as error:
        return str(error)
    return done.stderr.decode(errors="replace").strip() or f"status {done.returncode}" if done.returncode else ""
