"""Builds the stand-in for libnvrtc, once for each version of its source, and puts it where programs can load it."""

import ctypes
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import nvrtcpool_shim
from nvrtcpool_worker.common.files import digest_of

from .._base.errors import ToolUnavailable
from .._base.files import PROGRAMS, trusted_folder, write_atomically
from .._base.machine import cache_folder, temporary_folder

# Fortified calls are glibc's own, and a program that is linked with musl must still start.
_FLAGS = "-shared", "-fPIC", "-O2", "-fvisibility=hidden", "-U_FORTIFY_SOURCE"
_MACHINE = os.uname().machine
_OLDEST_PROCESSOR = {"x86_64": ["-march=x86-64"], "aarch64": ["-march=armv8-a"]}.get(_MACHINE, [])
_SOURCES = sorted(Path(nvrtcpool_shim.__file__).parent.glob("*.[ch]"))

# AddressSanitizer ends a program unless "libasan.so" is in the path of its first library, lest another library take the
# calls that it watches. Ours takes none. But the name must be a link's: a static sanitizer refuses a file of that name.
_LINK_SUFFIX = "-may-precede-libasan.so"


def install() -> Path:
    """The path for LD_PRELOAD. The file is never removed, since a process that outlives `run` still needs it."""
    if "CS_GNU_LIBC_VERSION" not in os.confstr_names:
        raise ToolUnavailable("`run` needs a system with glibc, as NVRTC does")
    system = _MACHINE, os.confstr("CS_GNU_LIBC_VERSION"), _FLAGS
    name = digest_of(b"\0".join([repr(system).encode(), *map(Path.read_bytes, _SOURCES)])).hex()
    contents, refusals = b"", []
    for folder in _lasting_folders():
        try:
            library, link = _own_folder(folder) / f"{name}.so", folder / f"{name}{_LINK_SUFFIX}"
            if not _is_whole(library):
                write_atomically(library, contents := contents or _from_cache(library.name) or _build(folder), 0o644)
            with suppress(FileExistsError):
                link.symlink_to(library.name)
            ctypes.CDLL(str(link))  # which fails if the folder is mounted noexec
            _keep_in_cache(library)
            return link
        except OSError as error:
            refusals.append(f"\n  {error}")
    raise ToolUnavailable(f"`run` has no folder for its stand-in for libnvrtc: set XDG_STATE_HOME{''.join(refusals)}")


def _lasting_folders() -> Iterator[Path]:
    """Not the cache, which anyone may clear at any moment."""
    state = os.environ.get("XDG_STATE_HOME", "")
    yield Path(state if os.path.isabs(state) else os.path.expanduser("~/.local/state"), "nvrtcpool")
    yield from (Path(each, f"nvrtcpool-run-{os.geteuid()}") for each in ("/var/tmp", "/tmp", temporary_folder()))


def _own_folder(folder: Path) -> Path:
    """Others may read it, since a command may change its user."""
    if not folder.is_absolute() or set(str(folder)) & set(" :$"):
        raise OSError(f"LD_PRELOAD cannot name {folder}")
    folder.mkdir(0o755, parents=True, exist_ok=True)
    if (info := folder.lstat()).st_uid != os.geteuid() or folder.stat().st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(f"{folder} belongs to the user {info.st_uid}, or others can write to it")
    return folder


def _is_whole(library: Path) -> bool:
    """A power cut can leave a new file empty."""
    return library.exists() and library.stat().st_size > 0


def _from_cache(name: str) -> bytes:
    with suppress(OSError):
        return (trusted_folder(cache_folder() / PROGRAMS) / name).read_bytes()
    return b""


def _keep_in_cache(library: Path) -> None:
    """So that a machine to which the cache travels needs no compiler."""
    with suppress(OSError):
        if not _is_whole(kept := trusted_folder(cache_folder() / PROGRAMS) / library.name):
            write_atomically(kept, library.read_bytes())


def _build(scratch: Path) -> bytes:
    import subprocess
    import tempfile

    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        sources = (str(each) for each in _SOURCES if each.suffix == ".c")
        command = [*_compiler(), *_FLAGS, "-o", f"{folder}/shim.so", *sources]
        failure = f"{command[0]} cannot build the stand-in for libnvrtc: set CC"
        try:
            environment = os.environ | {"TMPDIR": folder}
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=environment)
        except OSError as error:
            raise ToolUnavailable(f"{failure} ({error.strerror})") from None
        if done.returncode:
            raise ToolUnavailable(f"{failure}\n{done.stderr.decode(errors='replace')}".rstrip())
        return Path(folder, "shim.so").read_bytes()


def _compiler() -> list[str]:
    """It builds for any processor of this family, since the result may travel."""
    import importlib.util
    import shlex
    import shutil

    command = shlex.split(os.environ.get("CC", ""))
    if not command and importlib.util.find_spec("ziglang"):
        command = [sys.executable, "-m", "ziglang", "cc"]
    if not (command := command or [*filter(None, map(shutil.which, ("cc", "gcc", "clang")))][:1]):
        raise ToolUnavailable(
            "`run` needs a C compiler once: install one, or pip install 'nvrtcpool[run]', which has one"
        )
    is_zig = any("zig" in os.path.basename(word) for word in command)
    return [*command, *(["-target", f"{_MACHINE}-linux-gnu.2.17"] if is_zig else _OLDEST_PROCESSOR)]
