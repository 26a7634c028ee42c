"""Writing files that other processes may read at any moment."""

import grp
import os
import pwd
import stat
from contextlib import suppress
from pathlib import Path

# The cache's folder for the worker program, on systems where it cannot run from memory.
PROGRAMS = "programs-v1"


def write_atomically(path: str | os.PathLike[str], data: bytes, mode: int = 0o600) -> None:
    """A reader sees the old file or the new one. A killed writer leaves only a file named PATH.<random>.tmp."""
    temporary = f"{path}.{os.urandom(6).hex()}.tmp"
    try:
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(data)
        os.replace(temporary, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(temporary)
        raise


def private_folder(folder: Path) -> Path:
    """Makes `folder` if need be. Whoever can write there chooses the code that we run, so nobody else may."""
    folder.parent.mkdir(0o700, parents=True, exist_ok=True)
    folder.mkdir(0o700, exist_ok=True)
    check_private(folder.parent)
    check_private(folder)
    return folder


def check_private(folder: Path) -> None:
    info = folder.stat()
    by_group = info.st_mode & stat.S_IWGRP and not _is_own_group(info.st_gid)
    if info.st_uid not in (os.geteuid(), 0) or info.st_mode & stat.S_IWOTH or by_group:
        raise PermissionError(f"{folder} can be written by another user")


def _is_own_group(gid: int) -> bool:
    """Many systems give each user a group of the same name, and a umask that lets it write."""
    with suppress(KeyError):
        group = grp.getgrgid(gid)
        return group.gr_name == pwd.getpwuid(os.geteuid()).pw_name and set(group.gr_mem) <= {group.gr_name}
    return False
