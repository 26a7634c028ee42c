"""A table that spills to disk, for what would otherwise grow with the number of configurations."""

import sqlite3
import weakref


class Scratch:
    def __init__(self) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)  # "" is a temporary file that has no name
        self._database.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA cache_size = -512;"
            "CREATE TABLE scratch (key TEXT PRIMARY KEY, value TEXT) WITHOUT ROWID"
        )
        weakref.finalize(self, self._database.close)

    def add(self, key: str, value: str = "") -> bool:
        """Whether the key is new."""
        return self._database.execute("INSERT OR IGNORE INTO scratch VALUES (?, ?)", (key, value)).rowcount == 1

    def get(self, key: str) -> str | None:
        found = self._database.execute("SELECT value FROM scratch WHERE key = ?", (key,)).fetchone()
        return str(found[0]) if found else None
