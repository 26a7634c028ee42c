"""Decides when `--minimal` cannot change an outcome.

The flag leaves the runtime API, textures and surfaces out of NVRTC's built-in header. A job that needs them fails, and
is compiled again in full. The danger is the job that *succeeds* differently: one that tests for a removed macro,
declares a removed name itself, or defines a macro that would have broken the removed text.
"""

import re
from collections.abc import Sequence

from . import builtin_header
from .flags import Flag
from .nvrtc import Nvrtc, to_c
from .text import spliced
from .wire import Compile

_HARMLESS = rb'#[ \t]*include[ \t]*[<"]cuda_(?:fp16|bf16)\.h[>"]'
_SPELLING = b"##", b"%:", b"??="  # pasting can spell any name, and the other two can spell a directive
_WORDS_ONLY = bytes(byte if chr(byte).isalnum() or byte == ord("_") else ord(" ") for byte in range(256))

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
    text = spliced(b"\n".join([request.source, *map(to_c, words)]))
    # An attempt with includes stands only if they were the toolkit's, and a discarded one may leave its count behind.
    if hides_names(text) or (b"include" in text and (nvrtc.counts_calls or not request.toolkit_dirs)):
        return False
    removed = builtin_header.removed_names(nvrtc.builtins)
    if removed is None or not removed.isdisjoint(text.translate(_WORDS_ONLY).split()):
        return False
    return not any(builtin_header.sees(nvrtc.builtins, flag.macro) for flag in macros if flag.macro)


def hides_names(text: bytes) -> bool:
    """Whether it can reach a name that it does not hold: by pasting, or through a header not known to work."""
    if b"include" in text and re.search(rb"(?:#\s*|\*/\s*|has_)include", re.sub(_HARMLESS, b"", text)):
        return True
    return any(each in text for each in _SPELLING)
