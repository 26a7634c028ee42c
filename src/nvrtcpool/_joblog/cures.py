"""What to do about each reason for a miss, and for a plain compile. The first pattern that matches decides."""

import re

_NO_CLOCK = "Avoid __DATE__, __TIME__, #embed and a computed __has_include"
_MISSES = {
    "result cannot be kept": f"{_NO_CLOCK}, and edit no header during a compile",
    "has changed, appeared or gone": "If a tool writes this file, keep dates and paths out of it",
    "^the flag .* cannot be cached": "Leave the flag out, except when you need what it does",
    "may record the path": "Build at one path, or avoid -G, -lineinfo, assert and __FILE__",
    "accelerate is off": "Use the same `accelerate` in all pools that share the cache",
    "the cache is off": "Leave out --no-cache or cache=False",
    "^no entry": "Normal the first time. Otherwise keep the cache's folder, or raise NVRTCPOOL_CACHE_SIZE",
    "earlier release": "Nothing: the next compile replaces the entry",
    "the server has not said": "Look in the server's own log",
    "": "See docs/cache.md",
}
_PLAIN = {
    "includes nothing|includes are too small|too little time|source is too long|cost more time|it is a link": (
        "Nothing: a checkpoint would save no time"
    ),
    "the first job|a core was free|can all start at once": "Nothing: later jobs with these includes share a checkpoint",
    "reused a precompiled header": "Nothing: its headers were not parsed again",
    "accelerate is off": "Leave out accelerate=False",
    "^checkpoints are not used with|makes errors of the warnings": "Leave the flag out while you search",
    "as many checkpoints|gave way|needs more memory": "Submit jobs with the same includes together, or free memory",
    "do not work here|could not be forked|gave no fork|other threads": "Run `nvrtcpool doctor`",
    "could tell that": "Move that construct into a header that is included first",
    "depends on the clock": _NO_CLOCK,
    "no include at which|do not compile by themselves": "Begin the source with its includes",
    "macro": "Define the macro once, in the same way in every job",
    "": "See Checkpoints in docs/performance.md",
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


def _look_up(cures: dict[str, str], reason: str) -> str:
    return next(cure for pattern, cure in cures.items() if re.search(pattern, reason))
