"""What an error remembers so that it can be saved as a bundle."""

from typing import NamedTuple

from nvrtcpool_worker.wire import Compile, Link


class Evidence(NamedTuple):
    request: Compile | Link
    timeout: float
    version: tuple[int, int] | None
    traced: tuple[str, ...]  # files that the compile is known to have read
