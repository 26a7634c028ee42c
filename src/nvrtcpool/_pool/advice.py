"""Recognises the failures that NVRTC words obscurely, and says their cause and cure."""

import re

from nvrtcpool_worker.flags import Flag, parse, values
from nvrtcpool_worker.wire import Compile, Hello

from .._cuda.toolkit import INSTALL_NVRTC, header_version, missing_headers

# The first release that takes each flag, found by trying them all from 12.0 on.
_FIRST_RELEASE = {
    "brief-diagnostics": (12, 1),
    "ptxas:suppress-async-bulk-multicast-advisory-warning": (12, 2),
    **dict.fromkeys(("jump-table-density", "ptxas:maxntid", "ptxas:minnctapersm"), (12, 3)),
    **dict.fromkeys(("minimal", "fdevice-syntax-only", "ptxas:override-directive-values"), (12, 4)),
    **dict.fromkeys(("Ofast-compile", "ptxas:make-errors-visible-at-exit"), (12, 5)),
    **dict.fromkeys(("device-stack-protector", "device-float128"), (12, 6)),
    **dict.fromkeys(("pch", "create-pch", "use-pch", "pch-dir", "pch-messages"), (12, 8)),
    "ptxas:g-tensor-memory-access-check": (12, 8),
    **dict.fromkeys(("no-cache", "frandom-seed", "ptxas:sanitize"), (12, 9)),
    "ptxas:gno-tensor-memory-access-check": (13, 0),
    **dict.fromkeys(("std=c++23", "enable-tile"), (13, 3)),
}
# The newest release that writes each PTX ISA. From 9.0 on, release 13.N writes 9.N.
_RELEASE_OF_ISA = {
    78: "11.8",
    80: "12.0",
    81: "12.1",
    82: "12.2",
    83: "12.3",
    84: "12.4",
    85: "12.6",
    87: "12.8",
    88: "12.9",
}

_C_HEADERS = {"assert", "ctype", "float", "inttypes", "limits", "math", "stddef", "stdint", "stdlib", "string", "time"}
_IN_LIBCUDACXX = {
    *(f"c{name}" for name in _C_HEADERS - {"ctype", "inttypes"}),
    *("algorithm", "array", "atomic", "bit", "bitset", "chrono", "complex", "concepts", "functional", "iterator"),
    *("initializer_list", "limits", "memory", "numbers", "numeric", "optional", "ratio", "span", "tuple"),
    *("type_traits", "utility", "variant"),
}
_HOST_ONLY = {"stdio.h", "cstdio", "stdbool.h", "stdarg.h", "iostream", "string", "vector", "map", "stdexcept"}
_CUDA_HEADERS = ("cuda", "cub/", "crt/", "nv/", "thrust/", "mma.h", "cooperative_groups")
_MISSING = re.compile(r'(?:cannot|could not) open source file "([^"]+)"')


def misconfiguration(request: Compile, arch: str, log: str, hello: Hello) -> str | None:
    """What is wrong, if the failure is not the source's fault."""
    release = "NVRTC {}.{}".format(*hello.version)
    if "invalid value for --gpu-architecture" in log:
        has = ", ".join(f"sm_{number}" for number in hello.architectures)
        return f"{release} cannot compile for {arch}. It has {has}: choose one, or set NVRTC_PATH to another release"
    flags = parse(request.flags)
    if re.search(r"Unknown option|unrecognized option|invalid value|not defined for option", log):
        for flag in flags:
            if (needed := _first_release(flag)) > hello.version:
                return (
                    f"{' '.join(flag.words)} needs NVRTC {needed[0]}.{needed[1]} or later, and this is {release}: drop "
                    f"the option, or set NVRTC_PATH to a newer library"
                )
    for folder in (*values(flags, "include-path"), *request.toolkit_dirs):
        if f"{folder.rstrip('/')}/" in log and (version := header_version(folder) or header_version(f"{folder}/..")):
            blamed = re.search(rf"^{re.escape(folder.rstrip('/'))}/.*\(\d+\): (catastrophic )?error", log, re.MULTILINE)
            if blamed and version[0] != hello.version[0]:
                return (
                    f"the headers in {folder} are from CUDA {version[0]}.{version[1]}, but the library is {release}: "
                    f"use those of CUDA {hello.version[0]} (pip install 'nvrtcpool[cu{hello.version[0]}]'), "
                    f"or set NVRTC_PATH to the library that they belong to\n{log}"
                )
    return None


def hint(request: Compile, log: str) -> str:
    """A sentence to add to an ordinary compile error, or nothing."""
    if missing := _MISSING.search(log):
        header = missing[1]
        twin = f"c{header[:-2]}" if header.removesuffix(".h") in _C_HEADERS and header.endswith(".h") else header
        if twin in _IN_LIBCUDACXX:
            return f". <{header}> is a host header, and NVRTC has none: include <cuda/std/{twin}>"
        if header in _HOST_ONLY or twin != header:
            return f". <{header}> is a host header, and NVRTC has none: use <cuda/std/...>; printf needs no header"
        if header.startswith(_CUDA_HEADERS) and missing_headers(request.toolkit_dirs):
            return f". CUDA's headers are missing or incomplete: {INSTALL_NVRTC}, or set CUDA_PATH"
    if marked := re.search(r"^(.+)\(1\): error: unrecognized token\n *(?:\ufeff|\xff\xfe|\xfe\xff)", log, re.MULTILINE):
        return f". {marked[1]} begins with a byte-order mark, which NVRTC cannot read: save it as plain UTF-8"
    if "unrecognized option" in log and (joined := next((f for f in request.flags if " -" in f and f in log), None)):
        return f". NVRTC takes {joined!r} for one flag: give each as an item of its own"
    return ""


def ptx_too_new(isa: int, newest: int) -> str:
    fitting = [release for each, release in _RELEASE_OF_ISA.items() if each <= newest]
    release = f"13.{newest - 90}" if 90 <= newest < 100 else fitting[-1] if fitting else "older than 11.8"
    return (
        f"this NVRTC writes PTX ISA {isa / 10}, newer than ptx_version={newest}, and cannot choose another: "
        f"compile for an sm_ architecture to get a cubin, or use NVRTC {release}"
    )


def _first_release(flag: Flag) -> tuple[int, int]:
    return _FIRST_RELEASE.get(flag.name) or _FIRST_RELEASE.get(f"{flag.name}={flag.value}", (0, 0))
