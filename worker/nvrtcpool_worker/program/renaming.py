"""Gives a fork's result the name of its own job, where its checkpoint was made under another name. No I/O.

The remainder has its own name from a `#line`. NVRTC puts the checkpoint's name in two more places: in the last line of
a failure's log, and in symbols with internal linkage, as in `_INTERNAL_00000000_7_k032_cu_k`. Replacing that *token* is
exact if nothing has to move for it, so the names must then be equally long without their folders.

Line tables hold the token in other forms too: as lists of bytes, and in a digest. So a result that has any is never
renamed.
"""

import os
import re
from collections.abc import Mapping

from ..common import scanner
from ..common.wire import BEFORE_NAME, NAME, NAME_LENGTH, Declined, Result, from_c, to_c

# Each word spares most texts its pattern.
_TELLS = (
    (b"__BASE", rb"__BASE(?:_?|_FILE\w*)\b"),
    (b"BASE_FILE", rb"\b_?BASE_FILE"),
    (BEFORE_NAME, BEFORE_NAME + rb"\d"),
)
_ANY_NAME = "/"
_LINE_TABLES = {"ptx": b"\t.file\t", "cubin": b".nv_debug_ptx_txt"}  # ptxas can make its own, of the PTX


def names_told(texts: Mapping[str, bytes], own_text: bytes = b"") -> set[str]:
    """The names, without their folders, under which the code in these files might compile otherwise.

    An include or a `__has_include` finds the source itself by its name. `__BASE_FILE__` tells any name,
    for which `_ANY_NAME` stands. `own_text` is code that is in no file.
    """
    names = set(texts)
    for text in map(scanner.spliced, (own_text, *texts.values())):
        names.update(probe[1:] for probe in scanner.hidden_inputs(text).probes)
        if any(word in text and re.search(form, text) for word, form in _TELLS):
            return {_ANY_NAME}
    return set(map(os.path.basename, names))


def obstacle(told: set[str], old: str, new: str) -> Declined | None:
    if _ANY_NAME in told:
        return Declined("its code may read its name, as __BASE_FILE__ does: give the jobs one name", (NAME,))
    if clash := told & {os.path.basename(old), os.path.basename(new)}:
        return Declined(f"it includes or looks for a file that is named {min(clash)}, like a source")
    return None


def renamed(result: Result, old: str, new: str) -> Result | Declined:
    if any(mark in result.outputs.get(kind, b"") for kind, mark in _LINE_TABLES.items()):
        return Declined("its line tables hold its name: give the jobs one name", (NAME,))
    old_token, new_token = _token(old), _token(new)
    texts = *result.outputs.values(), *map(to_c, (result.log, *result.lowered_names.values()))
    if len(old_token) != len(new_token) and any(old_token in text for text in texts):
        return Declined(
            f"its symbols hold its name, which is not as long as {old}: give the files names of one length",
            (NAME_LENGTH,),
        )

    last_line = 'in the compilation of "{}".'
    elsewhere = re.search(
        rf"(?<![\w/.-]){re.escape(old)}(?![\w/-]|\.\w)", result.log.replace(last_line.format(old), "")
    )
    if elsewhere or "open source file" in result.log:
        return Declined(f"a checkpoint that was made for {old} would have changed its messages")

    def rename(text: bytes, is_log: bool = False) -> bytes:
        text = text.replace(old_token, new_token)
        return text.replace(to_c(last_line.format(old)), to_c(last_line.format(new))) if is_log else text

    return result._replace(
        log=from_c(rename(to_c(result.log), is_log=True)),
        outputs={kind: rename(data, kind == "log") for kind, data in result.outputs.items()},
        lowered_names={expression: from_c(rename(to_c(name))) for expression, name in result.lowered_names.items()},
    )


def _token(name: str) -> bytes:
    word = re.sub(rb"\W", b"_", to_c(os.path.basename(name)))
    return b"%s%d_%s_" % (BEFORE_NAME, len(word), word)
