"""Lets `run` count the jobs of the pools in its command. Each pool appends a word to one file for each count."""

import os
from collections import Counter
from contextlib import suppress
from pathlib import Path

_FILE = "tally"


def add(folder: str, counter: str) -> None:
    """Adds one to a counter of `Stats`. Nothing happens if the folder is out of reach, as once `run` has ended."""
    with suppress(OSError), open(os.path.join(folder, _FILE), "ab", buffering=0) as file:
        file.write(f"{counter}\n".encode())


def read(folder: Path) -> Counter[str]:
    with suppress(OSError), open(folder / _FILE) as file:
        return Counter(map(str.strip, file))
    return Counter()
