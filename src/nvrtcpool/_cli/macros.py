"""Reads the value of -D. nvcc takes a comma in it for the start of another macro, and NVRTC does not."""

import re

from .. import ConfigError

_MAX_DEPTH = 64  # of brackets. A comma that lies deeper may be refused
_LITERAL = r"""\\,|'\\?.'|"(?:[^"\\]|\\.)*"?"""  # or an escaped comma
_BRACKETS = r"\([^()]*\)|\[[^][]*]|\{[^{}]*}|<[^<>=()]*>"  # the last is no template in A=1<<2,B=8>>1
_SECOND_MACRO = r",\s*([A-Za-z_]\w*)\s*(?:$|,|=(?!=))"


def one_macro(text: str) -> str:
    r"""Turns the value of -D into the NAME or NAME=VALUE that NVRTC takes. As in nvcc, `\,` stands for a comma.

    Raises ConfigError if nvcc would read the text differently, such as for two macros.
    """
    if "," not in (text := text.strip()):
        return text
    if second := re.search(_SECOND_MACRO, _outside_brackets(text)):
        name, equals, _ = text.partition("=")
        if "," in name.partition("(")[0] or not equals:
            raise ConfigError(f"-D{text} names several macros: give each its own -D")
        escaped = re.sub(r"\\?,", r"\\,", text)
        raise ConfigError(
            f"in -D{text}, nvcc would take {second[1]} for another macro. For several macros, give each its own -D. "
            f"For one macro, write '-D{escaped}', with two backslashes and no quotes in an options file"
        )
    if text.endswith(",") and not text.endswith("\\,"):
        raise ConfigError(f"nvcc would drop the last comma of -D{text}: leave it out, or write a backslash before it")
    return text.replace("\\,", ",")


def _outside_brackets(text: str) -> str:
    """The part of a macro in which a comma could begin another: all but literals, escaped commas and brackets."""
    text = re.sub(_LITERAL, "0", text)
    for _ in range(_MAX_DEPTH):
        text, count = re.subn(_BRACKETS, "", text)
        if not count:
            break
    return text
