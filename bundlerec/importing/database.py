"""The scratch database of one import."""

import os
from pathlib import Path
from typing import Any

import duckdb

MAX_THREADS = 4  # each takes memory of its own
CONFIG: dict[str, Any] = {
    "memory_limit": "1500MB",  # beyond it DuckDB spills to disk
    "threads": min(os.cpu_count() or 1, MAX_THREADS),
    "preserve_insertion_order": False,
    "autoinstall_known_extensions": False,
    "python_enable_replacements": False,
}


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


class Database:
    def __init__(self, folder: Path) -> None:
        self.folder, self.connection = folder, duckdb.connect(folder / "import.duckdb", config=CONFIG)
        self.run, self.close = self.connection.execute, self.connection.close
        self.roles: dict[str, set[str]] = {}  # the columns of each table that was read
        self.counts: dict[str, int] = {}  # what became of the rows
        self.run("SET TimeZone = 'UTC'; SET enable_progress_bar = false")

    def row(self, query: str) -> tuple[Any, ...]:
        return next(iter(self.run(query).fetchall()), (None,))

    def one(self, query: str) -> Any:
        """The first value of the first row, or None."""
        return self.row(query)[0]

    def count(self, what: str, query: str) -> None:
        """`query` gives a number, as a DELETE does."""
        self.counts[what] = self.counts.get(what, 0) + int(self.one(query) or 0)
