"""Refuses the jobs that a server could not compile as their client would, because it is another process."""

import os
import re
from contextlib import suppress

from nvrtcpool_worker.common import scanner, wire
from nvrtcpool_worker.common.flag_table import CACHE
from nvrtcpool_worker.common.flags import BUNDLED_MARKER, Flag, parse

from .._base.errors import ConfigError

_ONLY_MESSAGES = re.compile(r"--(diag_\w+|display_error_number)[=\w,]*")  # what programs usually give to -Xcudafe


def view_of_files() -> str:
    """Identifies this process's mounts and root folder. If two processes agree on it, a path leads both to one file.

    The stand-in for libnvrtc makes the same text.
    """
    root, mounts = os.stat("/"), 0
    with suppress(OSError):
        mounts = os.stat("/proc/thread-self/ns/mnt").st_ino
    return f"{mounts} {root.st_dev} {root.st_ino}"


def check_same_here(request: wire.Compile, view: str) -> None:
    """Checks that the server would see the same files as the client, and would write none on its behalf.

    Raises ConfigError, on which a program under `run` compiles for itself. `view` is the client's `view_of_files`, if
    it sent that.
    """
    if view and (request.verbatim or scanner.may_read_own_files(request)) and view != view_of_files():
        cure = "" if request.verbatim else f". For the headers of {request.name}, use a Pool, or a server beside it"
        raise ConfigError(f"this process has other mounts than the server, and so may see other files{cure}")
    for flag in parse(request.flags) if request.verbatim else ():
        if _may_write_files(flag, request.directory):
            raise ConfigError(f"{' '.join(flag.words)} may write files, which must get this process's permissions")


def _may_write_files(flag: Flag, directory: str) -> bool:
    if flag.name == "use-bundled-headers":
        return not os.path.exists(os.path.join(directory, flag.value, BUNDLED_MARKER))
    return CACHE not in flag.facts.safe and not (flag.name == "Xcudafe" and _ONLY_MESSAGES.fullmatch(flag.value))
