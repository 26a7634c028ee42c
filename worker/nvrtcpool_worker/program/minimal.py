"""Decides when `--minimal` cannot change an outcome.

The flag leaves the runtime API, textures and surfaces out of NVRTC's built-in header. A job that needs them fails, and
is compiled again in full. The danger is the job that *succeeds* differently: one that tests for a removed macro,
declares a removed name itself, or defines a macro that would have broken the removed text.
"""

from collections.abc import Sequence

from ..common.flag_table import MINIMAL
from ..common.flags import Flag
from ..common.scanner import hides_names, spliced, words_of
from ..common.wire import Compile
from . import builtin_header
from .nvrtc import Nvrtc

_WORDS_ONLY = bytes(byte if chr(byte).isalnum() or byte == ord("_") else ord(" ") for byte in range(256))


def suits(request: Compile, flags: Sequence[Flag], nvrtc: Nvrtc) -> bool:
    if nvrtc.version < (12, 4):
        return False
    if not all(MINIMAL in flag.facts.safe for flag in flags):
        return False
    text = spliced(request.source + b"\n" + words_of(request, flags))
    # An attempt with includes stands only if they were the toolkit's, and a discarded one may leave its count behind.
    if hides_names(text) or (b"include" in text and (nvrtc.counts_calls or not request.toolkit_dirs)):
        return False
    removed = builtin_header.removed_names(nvrtc.builtins)
    if removed is None or not removed.isdisjoint(text.translate(_WORDS_ONLY).split()):
        return False
    return not any(builtin_header.sees(nvrtc.builtins, flag.macro) for flag in flags if flag.macro)
