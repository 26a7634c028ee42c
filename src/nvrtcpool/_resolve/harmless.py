"""The flags that may come from a stranger's bundle or pack, since they touch no file."""

import re

from nvrtcpool_worker.common.flag_table import REPLAY
from nvrtcpool_worker.common.flags import Flag, parse, spell


def harmless(words: tuple[str, ...]) -> tuple[str, ...]:
    """Keeps only the flags that touch no file."""
    return spell(filter(_is_harmless, parse(words)))


def dropped_flags(words: tuple[str, ...]) -> tuple[str, ...]:
    """The flags that `harmless` leaves out."""
    return spell(flag for flag in parse(words) if not _is_harmless(flag))


def _is_harmless(flag: Flag) -> bool:
    """Whether the flag is known to touch no file.

    Its value is checked too, since a value can hold further flags, which an inner tool would split off.
    """
    if flag.facts.value == "free":
        return bool(flag.value)
    return REPLAY in flag.facts.safe and re.fullmatch(r"(?:[\w$+]+(?:[-,][\w$+]+)*)?", flag.value) is not None
