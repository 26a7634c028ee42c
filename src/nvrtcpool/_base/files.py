"""Writing files that other processes may read at any moment: the user's outputs, and the cache's files."""

import grp
import os
import pwd
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from .errors import ConfigError
from .text import TRUTH

# The cache's folder for the stand-in for libnvrtc, and for the worker program where it cannot run from memory.
PROGRAMS = "programs-v1"


class Output:
    """A file that the user asked for. It is written as a draft, and the old file stays until the draft is published.

    A `with` block publishes at its end, unless it ends with an exception. The draft lies beside the file and is renamed
    over it. Into a device, a pipe, a link or a file that cannot be replaced, the draft is copied instead.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._name, self._path = os.fspath(path), Path(path).absolute()
        self._draft = self._path.parent / f".nvrtcpool-{os.urandom(6).hex()}.tmp"
        self._is_published = False
        with self._naming_errors():
            self._file = self._open_draft()

    def __enter__(self) -> "Output":
        return self

    def __exit__(self, error_type: type | None, *_: object) -> None:
        try:
            if error_type is None:
                self.publish()
        finally:
            with suppress(OSError):  # `write` has raised it already
                self._file.close()
            with suppress(OSError):
                self._draft.unlink()

    def write(self, data: bytes | str) -> None:
        with self._naming_errors():
            self._file.write(data.encode("utf-8", "surrogateescape") if isinstance(data, str) else data)
            if self._is_published:
                self._file.flush()

    def publish(self) -> None:
        """Puts what has been written in the file's place. Later writes go straight to the file."""
        if not self._is_published:
            with self._naming_errors():
                self._file.flush()
                try:
                    self._draft.replace(self._path)
                except OSError:  # the draft has no name, or the file is a mount point, as in a container
                    self._copy_draft()
            self._is_published = True

    def _open_draft(self) -> BinaryIO:
        try:
            old = self._path.lstat()
        except FileNotFoundError:
            return self._draft.open("x+b")
        is_plain = stat.S_ISREG(old.st_mode) and old.st_nlink == 1
        if not (is_plain and os.access(self._path, os.W_OK) and os.access(self._path.parent, os.W_OK)):
            import tempfile  # which few commands need

            return tempfile.TemporaryFile()
        draft = self._draft.open("x+b")
        with suppress(OSError):  # some file systems have no modes, and only root may give a file away
            os.fchmod(draft.fileno(), stat.S_IMODE(old.st_mode))
            os.fchown(draft.fileno(), old.st_uid, old.st_gid)
        return draft

    def _copy_draft(self) -> None:
        with self._file as draft:
            draft.seek(0)
            self._file = self._path.open("wb")
            try:
                self._file.writelines(draft)
                self._file.flush()
            except BaseException:
                with suppress(OSError):
                    self._file.close()
                with suppress(OSError):  # the old contents are gone, and make must not take the rest for up to date
                    os.truncate(self._path, 0)
                    os.utime(self._path, (0, 0))
                raise

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        """An error names the user's file, and never the draft."""
        try:
            yield
        except OSError as error:
            raise OSError(error.errno, error.strerror, self._name) from None


def write_output(path: str | os.PathLike[str], data: bytes) -> None:
    """Writes a whole `Output`."""
    with Output(path) as output:
        output.write(data)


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
        raise PermissionError(
            f"{folder} can be written by another user: by anyone, in fact. Run `chmod o-w` on it, "
            f"or set NVRTCPOOL_CACHE_DIR to a new subfolder, such as {folder / 'nvrtcpool'}"
        )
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
