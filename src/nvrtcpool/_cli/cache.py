"""`nvrtcpool cache`."""

from typing import Annotated

from typer import Option

from .._base.numbers import format_size, parse_size
from .._cache import open_store
from .terminal import say


def info() -> None:
    """Show where the cache is, and how full."""
    store = open_store()
    usage = store.usage()
    say(f"folder:  {store.folder}\nentries: {usage.entries:,}")
    say(f"size:    {format_size(usage.size)} of {format_size(store.limit)}")


def prune(
    size: Annotated[
        str | None, Option("--size", metavar="SIZE", help="Such as 500MiB. Default: NVRTCPOOL_CACHE_SIZE.")
    ] = None,
) -> None:
    """Remove the least recently used entries until the cache fits its size."""
    store = open_store()
    removed = store.prune(store.limit if size is None else parse_size(size, "--size"))
    say(f"Removed {removed.entries:,} entries ({format_size(removed.size)})")


def clear() -> None:
    """Remove every entry. Files that nvrtcpool did not write stay."""
    removed = open_store().clear()
    say(f"Removed {removed.entries:,} entries ({format_size(removed.size)})")
