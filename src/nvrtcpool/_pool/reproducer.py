"""What an error remembers so that it can be saved as a bundle."""

from dataclasses import dataclass
from typing import Any

from nvrtcpool_worker.common.wire import Compile, Link

from .._base.records import public
from .._model.errors import CompileError
from .._model.job import StrPath
from .._system import per_process

# The fields of a request that outlive a release, and so are pickled.
_KEPT = (
    *("source", "name", "headers", "name_expressions", "flags", "toolkit_dirs", "directory", "std_headers"),
    *("library", "inputs"),
)


@public
@dataclass(frozen=True)
class Reproducer:
    request: Compile | Link
    timeout: float
    version: tuple[int, int] | None
    read: tuple[str, ...] | None  # the files that the compile read, if that is known
    read_all: bool = True  # whether it reached the end of the source

    def save(self, path: StrPath, error: CompileError) -> None:
        with per_process.importing:
            from .._triage.bundle import save  # it brings zipfile and json, which few programs need
        save(path, error, self)

    def __getstate__(self) -> dict[str, Any]:
        request = {name: value for name, value in self.request._asdict().items() if name in _KEPT}
        return {**vars(self), "request": request}

    def __setstate__(self, state: dict[str, Any]) -> None:
        request = state["request"]
        vars(self).update(state, request=Link(**request) if "inputs" in request else Compile(**request))
