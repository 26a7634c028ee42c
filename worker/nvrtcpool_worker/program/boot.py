"""The start of the worker program. The pool hands `boot` its own copy of the package's other modules.

They are imported from that copy and never from disk, so an upgrade cannot change the program under a running pool.
"""

import gc
import marshal
import sys

# The same classes as in importlib.machinery, without the milliseconds that importlib takes to import.
from _frozen_importlib import ModuleSpec

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType


class _Importer:
    """An import hook that loads modules from their source or bytecode in memory."""

    def __init__(self, modules: dict[str, tuple[bytes, bytes]], bytecode_fits: bool) -> None:
        self._modules, self._bytecode_fits = modules, bytecode_fits
        self._packages = {name.rpartition(".")[0] for name in modules}

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in self._modules:
            return None
        return ModuleSpec(name, self, is_package=name in self._packages)  # type: ignore[arg-type]

    def create_module(self, _: ModuleSpec) -> None:
        return None

    def exec_module(self, module: "ModuleType") -> None:
        source, bytecode = self._modules.pop(module.__name__)
        code = marshal.loads(bytecode) if self._bytecode_fits else compile(source, module.__name__, "exec")
        exec(code, vars(module))


def boot(modules: dict[str, tuple[bytes, bytes]], compiled_by: str, msgpack_folder: str) -> None:
    """Installs the import hook, finds msgpack, and runs the worker's main loop.

    `modules` has each module's source and bytecode. The bytecode is used only if `compiled_by` is this Python.
    """
    gc.disable()  # imports make no garbage, only work for the collector
    sys.meta_path.insert(0, _Importer(modules, compiled_by == sys.version))
    sys.path.append(msgpack_folder)
    try:
        import msgpack  # noqa: F401
    except ImportError:  # a frozen host has no folder to lend, so the interpreter must have its own
        import site

        site.main()
    from nvrtcpool_worker.program.serve import main

    gc.freeze()
    gc.enable()
    main(*sys.argv[2:])
