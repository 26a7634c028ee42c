"""Writing files that other processes may read at any moment."""

import grp
import os
import pwd
import stat
from contextlib import suppress
from pathlib import Path

from .errors import ConfigError
from .text import TRUTH

# The cache's folder for the stand-in for libnvrtc, and for the worker program where it cannot run from memory.
PROGRAMS = "programs-v1"


def write_atomically(path: str | os.PathLike[str], data: bytes, mode: int | None = None) -> None:
    """A reader sees the old file or the new file. A killed writer leaves only a file named PATH.<random>.tmp."""
    temporary = f"{path}.{os.urandom(6).hex()}.tmp"
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode or file_mode()), "wb") as file:
            file.write(data)
        os.replace(temporary, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(temporary)
        raise


def is_shared() -> bool:
    """Whether the cache is a team's."""
    text = os.environ.get("NVRTCPOOL_CACHE_SHARED") or "0"
    if (shared := TRUTH.get(text.strip().lower())) is None:
        raise ConfigError(f"NVRTCPOOL_CACHE_SHARED is {text!a}: it must be 1, 0 or unset")
    return shared


def file_mode() -> int:
    return 0o666 if is_shared() else 0o600


def folder_mode() -> int:
    return 0o777 if is_shared() else 0o700


def trusted_folder(folder: Path) -> Path:
    """Makes a folder of the cache if need be. Whoever can write there chooses the code that we run."""
    for each in (folder.parent, folder):
        each.mkdir(folder_mode() & ~stat.S_IWOTH, parents=True, exist_ok=True)
        check_trusted(each)
    return folder


def check_trusted(folder: Path) -> None:
    info = folder.stat()
    if info.st_mode & stat.S_IWOTH:
        raise PermissionError(f"{folder} can be written by another user: by anyone, in fact")
    by_group = info.st_mode & stat.S_IWGRP and not _is_own_group(info.st_gid)
    if (info.st_uid not in (os.geteuid(), 0) or by_group) and not is_shared():
        raise PermissionError(
            f"{folder} can be written by another user; if you trust them, set NVRTCPOOL_CACHE_SHARED=1"
        )


def _is_own_group(gid: int) -> bool:
    """Many systems give each user a group of the same name, and a umask that lets it write."""
    with suppress(KeyError):
        group = grp.getgrgid(gid)
        return group.gr_name == pwd.getpwuid(os.geteuid()).pw_name and set(group.gr_mem) <= {group.gr_name}
    return False
