"""The binary cache. docs/cache.md describes its key, its format, and what it cannot see."""

from .claims import Claim, Claims, Locks, Verdict
from .entries import Entry, is_worth_keeping, why_uncacheable
from .keys import Keys, key_parts
from .store import Store
from .table import Miss, Table, open_store, open_table

__all__ = [
    "Claim",
    "Claims",
    "Entry",
    "Keys",
    "Locks",
    "Miss",
    "Store",
    "Table",
    "Verdict",
    "is_worth_keeping",
    "key_parts",
    "open_store",
    "open_table",
    "why_uncacheable",
]
