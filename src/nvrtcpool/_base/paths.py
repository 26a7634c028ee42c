"""Turns the paths that users give into absolute ones."""

import os
from pathlib import Path

from .errors import ConfigError


def absolute(path: str | os.PathLike[str]) -> Path:
    """Expands a tilde, and starts a relative path from the working directory as it is now."""
    try:
        return Path(os.path.expanduser(path)).absolute()
    except OSError:
        raise ConfigError(f"{path} is relative, and the working directory has been deleted") from None
