"""Decides when `--minimal` cannot change an outcome.

The flag leaves the runtime API, textures and surfaces out of NVRTC's built-in header. A job that needs them fails, and
is compiled again in full. The danger is the job that *succeeds* differently: one that tests for a removed macro,
declares a removed name itself, or defines a macro that would have broken the removed text.
"""

import re
from collections.abc import Sequence

from .flags import Flag
from .nvrtc import Nvrtc, to_c
from .text import builtin_header_sees, spliced
from .wire import Compile

# Matched in lower case. Every name that the flag removes from the global scope holds one of these, or "cuda".
_REMOVED = (
    *(b"tex1d", b"tex2d", b"tex3d", b"texcubemap", b"surf1d", b"surf2d", b"surf3d", b"surfcubemap"),
    *(b"__nv_itex", b"__nv_isurf", b"__nv_tex", b"__cdprt", b"_h__", b"resource_abi_bytes", b"__deprecated__"),
    *(b"librarypropertytype", b"major_version", b"minor_version", b"patch_level", b"cu_uuid"),
    *(b"##", b"%:", b"??="),  # pasting can spell any name, and the other two can spell a directive
)
_HARMLESS = rb'#[ \t]*include[ \t]*[<"]cuda_(?:fp16|bf16)\.h[>"]|\b__CUDA_ARCH__\b'
_CUDA_NAME = rb"cuda(?:\w|(?<=\wcuda))"
_DRIVER_TYPE = rb"CU[a-z]\w*_st"

# With any other flag, the outputs are not known to stay the same. Those of -rdc and -G do not.
_SAFE_FLAGS = frozenset(
    {
        *("gpu-architecture", "define-macro", "undefine-macro", "include-path", "std", "maxrregcount"),
        *("use_fast_math", "ftz", "prec-div", "prec-sqrt", "fmad", "extra-device-vectorization", "restrict"),
        *("generate-line-info", "disable-warnings", "Ofast-compile", "device-int128"),
    }
)


def suits(request: Compile, flags: Sequence[Flag], nvrtc: Nvrtc) -> bool:
    if nvrtc.version < (12, 4):
        return False
    if not all(flag.name in _SAFE_FLAGS or flag.name.startswith("ptxas:") for flag in flags):
        return False
    macros = [flag for flag in flags if flag.macro]
    words = [*request.name_expressions, *(flag.value for flag in macros)]
    if mentions_removed_name(b"\n".join([request.source, *map(to_c, words)])):
        return False
    return not any(builtin_header_sees(nvrtc.builtins, flag.macro) for flag in macros if flag.macro)


def mentions_removed_name(text: bytes) -> bool:
    """Includes count too, other than those known to work."""
    text = spliced(text)
    if b"cuda_" in text or b"__CUDA_" in text:
        text = re.sub(_HARMLESS, b"", text)
    lower = text.lower()
    if b"include" in lower and re.search(rb"(?:#\s*|\*/\s*|has_)include", lower):
        return True
    if (b"cuda" in lower and re.search(_CUDA_NAME, lower)) or (b"_st" in text and re.search(_DRIVER_TYPE, text)):
        return True
    return any(word in lower for word in _REMOVED)
