"""Questions about C++ text that need no preprocessor."""

import re


def spliced(text: bytes) -> bytes:
    """`text` with its continued lines joined, so that no name can hide across a line end."""
    return re.sub(rb"(?:\\|\?\?/)[ \t]*\r?\n", b"", text) if b"\\" in text or b"??/" in text else text


def mentions(text: bytes, name: str) -> bool:
    """Whether `name` stands in `text` as a whole word, be it in a comment."""
    word = name.encode("utf-8", "surrogateescape")
    # The look-behind comes after the word so that the search can skip ahead by its first letters.
    return word in text and re.search(rb"%s(?<!\w%s)(?!\w)" % ((re.escape(word),) * 2), text) is not None
