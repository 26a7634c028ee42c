"""The file that captures what a worker prints. This part depends on the system; `printed.py` reads the text.

A worker's descriptors 1 and 2 are one file that the pool holds too. So printing never blocks, and the text outlives a
crash.
"""

import os
import resource

from .wire import MAX_PRINTED


def take(descriptor: int) -> bytes:
    """Returns all that was printed since the last call."""
    size = os.lseek(descriptor, 0, os.SEEK_CUR)
    if not size:
        return b""
    os.lseek(descriptor, 0, os.SEEK_SET)
    return os.pread(descriptor, min(size, MAX_PRINTED), 0)


def ends_with(descriptor: int, end: bytes) -> bool:
    """Whether the output so far ends with these bytes. It takes nothing out of the file."""
    return os.pread(descriptor, len(end), max(os.lseek(descriptor, 0, os.SEEK_CUR) - len(end), 0)) == end


def is_cut_off(output: bytes) -> bool:
    """Whether the output filled the file, so that more may have been printed."""
    return len(output) in (MAX_PRINTED, resource.getrlimit(resource.RLIMIT_FSIZE)[0])
