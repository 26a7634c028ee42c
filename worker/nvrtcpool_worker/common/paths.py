"""Facts about paths that the pool and the worker must agree on: a library's files, and what belongs to the toolkit."""

import os
from collections.abc import Iterable, Sequence


def builtins_beside(library: str) -> list[str]:
    """The builtins libraries in the folder where `library` really is."""
    folder = os.path.dirname(os.path.realpath(library))
    return sorted(os.path.join(folder, name) for name in os.listdir(folder) if name.startswith("libnvrtc-builtins.so."))


def library_files(library: str, builtins: str = "") -> list[str]:
    """The files that make up an NVRTC."""
    return [library, builtins] if builtins else [library, *builtins_beside(library)]


def identity(*paths: str) -> tuple[int, ...]:
    """Identifies this version of the files by their `stat` figures. `nvrtcVersion` cannot tell patch releases apart."""
    return tuple(n for s in map(os.stat, paths) for n in (s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns))


def temporary_folder() -> str:
    folder = os.environ.get("TMPDIR", "")
    return folder if os.path.isabs(folder) else "/tmp"


def tidy(path: str) -> str:
    """Normalises a path by dropping "." and doubled slashes. ".." must stay, because it follows symbolic links."""
    return ("/" if path.startswith("/") else "") + "/".join(part for part in path.split("/") if part not in ("", "."))


def in_toolkit(path: str, toolkit_dirs: Sequence[str]) -> bool:
    """Whether the path lies in one of the toolkit's folders. A path that leaves them again through ".." does not."""
    if not _is_within(path, toolkit_dirs):
        return False
    return ".." not in path or _is_within(os.path.normpath(path), map(os.path.normpath, toolkit_dirs))


def _is_within(path: str, folders: Iterable[str]) -> bool:
    return f"{path}/".startswith(tuple(f"{folder}/" for folder in folders))
