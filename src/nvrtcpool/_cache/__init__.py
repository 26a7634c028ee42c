"""The binary cache. docs/reference/cache.md describes its key and what it cannot see.

`attachment.py` joins it to a pool, and is the place to start reading.
"""

from .attachment import CacheStore, ClaimGate
from .entries import Entry, is_worth_keeping, why_uncacheable
from .folder import CacheFolder
from .keys import Keys
from .table import Table, open_folder

__all__ = [
    "CacheFolder",
    "CacheStore",
    "ClaimGate",
    "Entry",
    "Keys",
    "Table",
    "is_worth_keeping",
    "open_folder",
    "why_uncacheable",
]
