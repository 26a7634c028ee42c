"""The `nvrtcpool` command in this process, which saves half a second of imports each time, and NVIDIA's cuobjdump."""

import io
import logging
import os
import signal
import sys
from subprocess import CompletedProcess, check_output

import pytest

from nvrtcpool import ToolUnavailable
from nvrtcpool._cli import main
from nvrtcpool._cuda.tools import find_tool


def invoke(*arguments, **variables):
    """As `support.cli`. What would be a traceback is raised."""
    out, errors, on_sigterm = io.StringIO(), io.StringIO(), signal.getsignal(signal.SIGTERM)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ending:
        patch.setenv("NVRTCPOOL_LOG", os.environ.get("NVRTCPOOL_LOG", ""))  # which --log sets
        for name, value in variables.items():
            patch.setenv(name, str(value))
        patch.setattr(sys, "argv", ["nvrtcpool", *map(str, arguments)])
        patch.setattr(sys, "stdout", out)
        patch.setattr(sys, "stderr", errors)
        patch.setattr(logging.root, "handlers", [])  # without pytest's, a warning goes to stderr
        try:
            main()
        finally:
            signal.signal(signal.SIGTERM, on_sigterm)
    assert "Traceback" not in errors.getvalue(), errors.getvalue()
    return CompletedProcess(arguments, ending.value.code, out.getvalue(), errors.getvalue())


def cuobjdump(*arguments):
    try:
        return check_output([find_tool("cuobjdump"), *arguments], text=True)
    except (KeyError, ToolUnavailable):
        pytest.skip("needs cuobjdump")
