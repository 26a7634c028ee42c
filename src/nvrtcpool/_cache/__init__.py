"""The binary cache. docs/cache.md describes its key, its format, and what it cannot see."""

from .claims import Claim, Claims, Locks, Verdict
from .store import Store
from .table import Miss, Table, is_worth_keeping, key_parts, open_store, open_table, why_uncacheable

__all__ = [
    "Claim",
    "Claims",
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
