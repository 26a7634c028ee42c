"""The binary cache. docs/cache.md describes its key, its format, and what it cannot see."""

from .store import Store
from .table import Table, open_store, open_table

__all__ = ["Store", "Table", "open_store", "open_table"]
