"""The parts of Linux's interface that a Python may lack, although the kernel has them.

CPython has a function or a constant only if the headers of its build had it. conda-forge builds against glibc 2.17,
and once built against 2.12. So what is newer than that comes from here, and never from `os` or `fcntl`.
"""

import ctypes
import errno
import os

# The same on every processor.
F_OFD_GETLK, F_OFD_SETLK = 36, 37
F_SETPIPE_SZ, F_ADD_SEALS = 1031, 1033
F_SEAL_GROW = 4
WNOTHREAD = 0x20000000  # for `waitpid`: only the children of the calling thread
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2

_SYSTEM_CALLS = {
    "x86_64": {"clone": 56, "memfd_create": 319},
    "aarch64": {"clone": 220, "memfd_create": 279},
}.get(os.uname().machine, {})

_libc = ctypes.PyDLL(None, use_errno=True)


def memory_file(name: bytes) -> int:
    """Makes an empty file in memory that can be sealed. Returns its descriptor, which exec closes. Raises OSError."""
    return system_call("memfd_create", name, _MFD_CLOEXEC | _MFD_ALLOW_SEALING)


def system_call(name: str, *arguments: int | bytes) -> int:
    """Makes a system call by its number. Raises OSError if it fails, or if this processor's numbers are not listed."""
    if name not in _SYSTEM_CALLS:
        raise OSError(errno.ENOSYS, "this processor is not supported")
    words = (word if isinstance(word, bytes) else ctypes.c_long(word) for word in (_SYSTEM_CALLS[name], *arguments))
    return checked(_libc.syscall(*words))


def checked(result: int) -> int:
    """Passes on the result of a C library call, or raises OSError from `errno` if the result is negative."""
    if result < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return result
