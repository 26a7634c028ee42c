"""The binary cache. docs/cache.md describes its key, its format, and what it cannot see."""

from .locks import Locks, Slot
from .store import Store
from .table import Table, open_store, open_table

__all__ = ["Locks", "Slot", "Store", "Table", "open_store", "open_table"]
