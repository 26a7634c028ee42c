"""The `nvrtcpool` command in this process, which saves half a second of imports each time."""

import io
import logging
import os
import signal
import sys
from subprocess import CompletedProcess

import pytest

from nvrtcpool._cli import main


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
