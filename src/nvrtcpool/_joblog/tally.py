"""Lets `run` count the jobs of the pools in its command. Each pool appends a word to one file for each count."""

import os
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_FILE = "tally"


def add(folders: Iterable[str], counter: str) -> None:
    """Adds one to a counter of `Stats`. It passes over a folder that is out of reach, as once its `run` has ended."""
    for folder in folders:
        with suppress(OSError), open(os.path.join(folder, _FILE), "ab", buffering=0) as file:
            file.write(f"{counter}\n".encode())


def read(folder: Path) -> Counter[str]:
    with suppress(OSError), open(folder / _FILE) as file:
        return Counter(map(str.strip, file))
    return Counter()
