"""Runs ptxas and nvdisasm."""

import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

from nvrtcpool_worker.common.flag_table import CACHE
from nvrtcpool_worker.common.flags import for_ptxas, parse

from .._base.arch import real
from .._base.errors import ToolUnavailable, describe_exit
from .toolkit import PACKAGES, find_tool

_TIMEOUT_SECONDS = 120


def assemble(ptx: bytes, arch: str, words: Iterable[str]) -> bytes:
    """Makes a cubin of PTX, as NVRTC would under these flags of its own."""
    flags = for_ptxas(flag for flag in parse(words) if CACHE in flag.facts.safe)  # the others name files
    with tempfile.TemporaryDirectory(prefix="nvrtcpool-") as folder:
        Path(folder, "input.ptx").write_bytes(ptx)
        run("ptxas", f"--gpu-name={real(arch)}", *flags, "--output-file=output.cubin", "input.ptx", folder=folder)
        return Path(folder, "output.cubin").read_bytes()


def disassemble(cubin: bytes) -> str:
    with tempfile.TemporaryDirectory(prefix="nvrtcpool-") as folder:
        Path(folder, "input.cubin").write_bytes(cubin)
        return run("nvdisasm", "--print-code", "input.cubin", folder=folder)


def run(tool: str, *arguments: str, folder: str | None = None) -> str:
    path, said = find_tool(tool), ""
    try:
        done = subprocess.run(
            [path, *arguments],
            cwd=folder,  # which is also where a core file would land, and be removed
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        problem = f"did not finish within {_TIMEOUT_SECONDS} s"
    except OSError as error:
        problem = f"cannot be run ({error.strerror})"
    else:
        if done.returncode == 0:
            return done.stdout
        problem, said = describe_exit(done.returncode), done.stderr[-4000:]
    raise ToolUnavailable(
        f"{path} {problem}. One for the binary's CUDA release comes with {PACKAGES[tool]}.\n{said}".rstrip()
    )
