"""Gives a fork's result the name of its own job, where its checkpoint was made under another name.

The remainder has its own name from a `#line`. NVRTC puts the checkpoint's name in two more places: in the last line of
a failure's log, and in symbols with internal linkage, as in `_INTERNAL_00000000_7_k032_cu_k`. Replacing that *token* is
exact if nothing has to move for it, so the names must then be equally long without their folders.

Line tables hold the token in other forms too: as lists of bytes, and in a digest. So a result that has any is never
renamed. NVRTC also goes on looking for includes beside the checkpoint's source, and warns of unused names at file scope
(177 and 550) only under the checkpoint's name. The lack of those warnings is the one difference that is let through.
"""

import os
import re
from collections.abc import Mapping

from ...common import scanner
from ...common.flags import parse, search_path
from ...common.paths import in_toolkit, tidy
from ...common.reasons import WhyPlain
from ...common.wire import BEFORE_NAME, NAME, NAME_LENGTH, Compile, Declined, Result, Trace, from_c, to_c

# Code that may behave differently under any other name. Each pattern is tried only on a text that has its word.
_REVEALS_THE_NAME = (
    (b"__BASE", rb"__BASE(?:_?|_FILE\w*)\b"),
    (b"BASE_FILE", rb"\b_?BASE_FILE"),
    (BEFORE_NAME, BEFORE_NAME + rb"\d"),
    (b"diag_", rb"diag_(?:error|\s*##)"),  # it may make errors of the missing warnings
)
_ANY_NAME = "/"
_LINE_TABLES = {"ptx": b"\t.file\t", "cubin": b".nv_debug_ptx_txt"}  # ptxas can make its own, of the PTX


def sensitive_names(texts: Mapping[str, bytes], job: Compile | None = None) -> set[str]:
    """Lists the source names, without folders, under which these files or the job might compile differently.

    An include or a `__has_include` finds the source itself by its name. `__BASE_FILE__` reveals any name, for which
    `_ANY_NAME` stands. The set also has each quoted operand of a `__has_include` whole, with its opening quote.
    """
    names, quoted = set(texts), set[str]()
    own = [(job.name, scanner.text_of(job))] if job else []
    for path, text in ((path, scanner.spliced(text)) for path, text in (*own, *texts.items())):
        scan = scanner.hidden_inputs(text if scanner.mentions_probe(text) else b"")
        names.update(probe[1:] for probe in scan.probes)
        quoted.update(probe for probe in scan.probes if probe[0] == '"')
        is_unknown = job and scan.unknowable and not in_toolkit(path, job.toolkit_dirs)
        if is_unknown or any(word in text and re.search(form, text) for word, form in _REVEALS_THE_NAME):
            return {_ANY_NAME}
    return quoted.union(map(os.path.basename, names))


def obstacle(sensitive: set[str], old: str, new: str) -> Declined | None:
    """Declines a change from the `old` name to the `new` name, if the code is sensitive to either."""
    if _ANY_NAME in sensitive:
        return Declined(WhyPlain.NAME_IN_CODE(), (NAME,))
    if clash := sensitive & {os.path.basename(old), os.path.basename(new)}:
        return Declined(WhyPlain.NAME_INCLUDED(min(clash)))
    return None


def folder_obstacle(sensitive: set[str], old: str, job: Compile, trace: Trace) -> Declined | None:
    """Declines a name in another folder, if a file that the job looked for lies beside either source."""
    if len(set(folders := [scanner.folder_of(old), scanner.folder_of(job.name)])) == 1:
        return None
    starts = [
        os.path.join(tidy(folder), "") for folder in (folders[0], *search_path(parse(job.flags)), *job.toolkit_dirs)
    ]
    included = {tidy(path) for depth, path in trace if not depth and path not in job.headers}
    spellings = {path.removeprefix(start) for path in included for start in starts}
    for name in spellings.union(operand[1:] for operand in sensitive if operand.startswith('"')):
        paths = (folder + file_name for folder in folders for file_name in scanner.file_names(name))
        if not name.startswith("/") and any(map(os.path.lexists, paths)):
            return Declined(WhyPlain.NEIGHBOUR(name))
    return None


def renamed(result: Result, old: str, new: str) -> Result | Declined:
    """Replaces the `old` name with the `new` name in a result, or declines if that would not be exact."""
    if any(mark in result.outputs.get(kind, b"") for kind, mark in _LINE_TABLES.items()):
        return Declined(WhyPlain.NAME_IN_LINE_TABLES(), (NAME,))
    old_token, new_token = _token(old), _token(new)
    texts = *result.outputs.values(), *map(to_c, (result.log, *result.lowered_names.values()))
    if len(old_token) != len(new_token) and any(old_token in text for text in texts):
        return Declined(WhyPlain.NAME_IN_SYMBOLS(old), (NAME_LENGTH,))

    last_line, mention = 'in the compilation of "{}".', rf"(?<![\w/.-]){re.escape(old)}(?![\w/-]|\.\w)"
    if re.search(mention, result.log.replace(last_line.format(old), "")) or "open source file" in result.log:
        return Declined(WhyPlain.NAME_IN_MESSAGES(old))

    def rename(text: bytes, is_log: bool = False) -> bytes:
        text = text.replace(old_token, new_token)
        return text.replace(to_c(last_line.format(old)), to_c(last_line.format(new))) if is_log else text

    return result._replace(
        log=from_c(rename(to_c(result.log), is_log=True)),
        outputs={kind: rename(data, kind == "log") for kind, data in result.outputs.items()},
        lowered_names={expression: from_c(rename(to_c(name))) for expression, name in result.lowered_names.items()},
    )


def _token(name: str) -> bytes:
    """The form in which a source's name stands in the symbols with internal linkage."""
    word = re.sub(rb"\W", b"_", to_c(os.path.basename(name)))
    return b"%s%d_%s_" % (BEFORE_NAME, len(word), word)
