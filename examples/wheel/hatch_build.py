"""Adds the library's pack to its wheel."""

import runpy
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class PackHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.folder = tempfile.TemporaryDirectory()
        pack = f"{self.folder.name}/kernels.pack"
        runpy.run_path(str(Path(self.root, "../library_backend.py")))["build_pack"](pack)
        build_data["force_include"][pack] = "library_backend/kernels.pack"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.folder.cleanup()
