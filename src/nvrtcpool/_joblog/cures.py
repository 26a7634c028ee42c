"""What to do about each reason for a miss, and for a plain compile. The first pattern that matches decides.

Logs keep the wordings of the release that wrote them. So when a wording changes, keep the old pattern too.
"""

import re

_NOT_KEPT, _FILE_CHANGED, _NO_ENTRY = "its result cannot be kept", "has changed, appeared or gone", "no entry"
_NO_CLOCK = "Avoid __DATE__, __TIME__, #embed and a computed __has_include"
_MISSES = {
    "the binaries are of another NVRTC": "Rebuild the pack with this NVRTC: `nvrtcpool pack --nvrtc`",
    "the binaries are for": "Rebuild the pack for this architecture: `nvrtcpool pack --arch`",
    "copies of a pack's files": "Nothing: the pack gets the result",
    _NOT_KEPT: f"{_NO_CLOCK}, and edit no header during a compile",
    _FILE_CHANGED: "If a tool writes this file, keep dates and paths out of it",
    "^the flag .* cannot be cached": "Leave the flag out unless you need it",
    "may record the path": "Build at one path, or avoid -G, -lineinfo, assert and __FILE__",
    "a path that .* records": "Normal the first time. Else build in one folder, or leave the flag out",
    "accelerate is off": "Use one `accelerate` in all pools",
    "the cache is off": "Leave out --no-cache or cache=False",
    _NO_ENTRY: "Normal the first time. Else keep the cache's folder, or raise NVRTCPOOL_CACHE_SIZE",
    "earlier release": "Nothing: the next compile replaces the entry",
    "the server did not say": "Give the server a log too",
    "": "See docs/cache.md",
}
_PLAIN = {
    "includes nothing|includes are too small|too little time|source is too long|cost more time|it is a link": (
        "Nothing: a checkpoint would save no time"
    ),
    "shares its first": "Nothing: only a long prelude that jobs share is worth a checkpoint",
    "the first job|a core was free|can all start at once|^a header has changed": (
        "Nothing: later jobs can share a checkpoint"
    ),
    "reused a precompiled header": "Nothing: its headers were not parsed again",
    "accelerate is off": "Leave out accelerate=False",
    "^checkpoints are not used with|^-.* makes errors": "Leave the flag out while you search",
    "as many checkpoints|gave way|needs more memory": "Submit jobs with the same includes together, or free memory",
    "do not work here|could not be forked|gave no fork|other threads": "Run `nvrtcpool doctor`",
    "^line .* could tell that": "Move that line before the last include",
    "depends on the clock": _NO_CLOCK,
    "no include at which|do not compile by themselves|code before the includes": "Begin the source with its includes",
    "does not compile by itself": "Mend the errors in its log, or let the jobs agree in their names and macros",
    "redefines the macro": "Give the macro that differs another name",
    "would have changed its messages|messages point at": "Mend the warnings or errors in its log",
    "header beside the source": "Keep that header in an include folder",
    "": "Remove the cause if you can: see Checkpoints in docs/performance.md",
}
# Some explanations end with a cure of their own.
_OWN_CURE = re.compile(r"(.*): ((?:begin|define|give|include|keep|let|move|only|put|submit) .*)", re.DOTALL)


def for_miss(reason: str) -> tuple[str, str]:
    """The reason, and its cure."""
    return reason, _look_up(_MISSES, reason)


def for_plain_compile(explanation: str) -> tuple[str, str]:
    """The reason, and its cure."""
    if own := _OWN_CURE.fullmatch(explanation):
        return own[1], own[2].capitalize()
    return explanation, _look_up(_PLAIN, explanation)


def was_not_kept(miss: str | None) -> bool:
    return miss is not None and miss.endswith(_NOT_KEPT)


def despite_the_same_key(miss: str | None, *, was_kept: bool) -> str:
    """Why a job missed though an earlier job had its key."""
    if miss and _FILE_CHANGED in miss:
        return f"headers: {miss}"
    if miss and not miss.rpartition("; ")[2].startswith(_NO_ENTRY):
        return f"nothing, but {miss}"
    return "nothing, but its entry is gone" if was_kept else "nothing, but no result was kept"


def _look_up(cures: dict[str, str], reason: str) -> str:
    return next(cure for pattern, cure in cures.items() if re.search(pattern, reason))
