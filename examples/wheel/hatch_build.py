"""Adds the library's pack to its wheel."""

import runpy
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class PackHook(BuildHookInterface):
    def initialize(self, version, build_data):
        self.folder = tempfile.TemporaryDirectory()
        pack = f"{self.folder.name}/kernels.pack"
        runpy.run_path(str(Path(self.root, "../library_backend.py")))["build_pack"](pack)
        build_data["force_include"][pack] = "library_backend/kernels.pack"

    def finalize(self, version, build_data, artifact_path):
        self.folder.cleanup()
