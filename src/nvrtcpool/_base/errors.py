"""The errors of the machine and of its settings. A job's own errors are in `_model/errors.py`."""

from .records import public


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
    """The pool is closed, or the work belongs to the process that this process was forked from."""


CLOSED = "the pool is closed: make a new one"
