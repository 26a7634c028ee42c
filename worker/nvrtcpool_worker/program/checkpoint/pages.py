"""Lets a fork copy in bulk the pages that its job will write to. A spare fork does so while it waits.

The front end's last passes write to most of what the prefix allocated, at one page fault each. The first fork to
succeed notes the pages that it wrote, in memory that all forks of its checkpoint share.
"""

import ctypes
import mmap
import re
from collections.abc import Callable
from contextlib import suppress

_libc = ctypes.CDLL(None)
_MADV_POPULATE_WRITE = 23  # from Linux 5.14; an older kernel refuses it, and nothing is lost
_BATCH = 256  # pages between looks for a job
# By the top byte of an entry in pagemap: whether the page is present, and no other process maps it.
_IS_OWN = bytes(byte & 0x81 == 0x81 for byte in range(256))


class WrittenPages:
    """A record of the pages that a job writes to. A checkpoint makes it before it forks, so all forks share it."""

    def __init__(self) -> None:
        with open("/proc/self/maps", "rb") as maps:
            spans = re.findall(rb"(?m)^(\w+)-(\w+) rw-p", maps.read())
        self._spans = [range(int(start, 16), int(end, 16), mmap.PAGESIZE) for start, end in spans]
        self._marks = mmap.mmap(-1, 1 + sum(map(len, self._spans)))  # whether they are noted, and a byte for each page
        self._are_copied = False

    def note(self) -> None:
        """Records the pages that this fork has written, unless another fork has recorded its own already."""
        if self._marks[0]:
            return
        marks = []
        with suppress(OSError, ValueError), open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
            for span in self._spans:
                pagemap.seek(span.start // mmap.PAGESIZE * 8)
                marks.append(pagemap.read(len(span) * 8)[7::8].translate(_IS_OWN).ljust(len(span), b"\0"))
            self._marks[:] = b"\1" + b"".join(marks)

    def copy(self, interrupted: Callable[[], bool] = lambda: False) -> None:
        """Has the kernel copy the recorded pages for this fork, in batches, until `interrupted` returns True."""
        if self._are_copied or not self._marks[0]:
            return
        offset, pending = 1, 0
        for span in self._spans:
            for run in re.finditer(b"\1{1,%d}" % _BATCH, self._marks[offset : offset + len(span)]):
                size = ctypes.c_size_t(len(run[0]) * mmap.PAGESIZE)
                _libc.madvise(ctypes.c_void_p(span[run.start()]), size, _MADV_POPULATE_WRITE)
                if (pending := pending + len(run[0])) >= _BATCH:
                    if interrupted():
                        return
                    pending = 0
            offset += len(span)
        self._are_copied = True
