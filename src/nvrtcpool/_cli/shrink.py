"""x"""


def shrink() -> None: ...
