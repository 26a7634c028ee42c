"""The errors of the machine and of its settings."""

from .public import public


@public
class Error(Exception):
    """The base of every error that nvrtcpool raises."""


@public
class NvrtcUnavailable(Error):
    """The library was not found, cannot be loaded, or has no version."""


@public
class ToolUnavailable(Error):
    """ptxas, nvdisasm or nvJitLink is missing or does not work."""


@public
class WorkerStartError(Error):
    """No worker process could be started."""


@public
class ConfigError(Error, ValueError):
    """A bad job, option or environment variable."""


@public
class PoolClosed(Error):
    """The pool is closed, or the work belongs to the process that this one was forked from."""
