"""The scratch database of one import."""

import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, NamedTuple

import duckdb

MAX_THREADS = 4  # each takes memory of its own
MAX_LISTED = 40  # values that the summary counts one by one, for each reason
CONFIG: dict[str, Any] = {
    "memory_limit": "1500MB",  # beyond it DuckDB spills to disk
    "threads": min(os.cpu_count() or 1, MAX_THREADS),
    "preserve_insertion_order": False,
    "autoinstall_known_extensions": False,
    "python_enable_replacements": False,
}


def literal(text: str) -> str:
    quoted = "'" + text.replace("'", "''") + "'"
    return quoted.replace("\0", "' || chr(0) || '")


def one_of(texts: Iterable[str]) -> str:
    """What follows IN. With no texts nothing is in it, since no cell is empty."""
    return f"({', '.join(map(literal, texts)) or literal('')})"


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


class Status(NamedTuple):
    """A column that can rule a row out.

    "status": every value must be understood. "perhaps": the same, once its values show it to be a status.
    "parcel": only values such as "returned" count. "undone" and "done": a mark, such as a date of
    cancellation, that rules a row out if it is set, or if it is false.
    """

    name: str
    kind: Literal["status", "perhaps", "parcel", "undone", "done"]


class Database:
    def __init__(self, folder: Path) -> None:
        # In memory, so that DuckDB does not read the path as an address, in which `?` starts the options.
        self.folder, self.connection = (
            folder,
            duckdb.connect(config=CONFIG | {"temp_directory": str(folder / "spilled")}),
        )
        self.run, self.close = self.connection.execute, self.connection.close
        self.roles: dict[str, dict[str, str]] = {}  # for each table read, the name of each role's column
        self.parts: dict[str, int] = {}  # how many files or sheets it came from
        self.statuses: dict[str, dict[str, Status]] = defaultdict(dict)  # by the column that holds each
        self.plain_orders = False  # whether the shop has no bundles
        self.counts: dict[str, int] = {}  # what became of the rows
        self.run("SET TimeZone = 'UTC'; SET enable_progress_bar = false")

    def rows(self, query: str) -> list[tuple[Any, ...]]:
        return self.run(query).fetchall()

    def row(self, query: str) -> tuple[Any, ...]:
        return next(iter(self.rows(query)), (None,))

    def one(self, query: str) -> Any:
        """The first value of the first row, or None."""
        return self.row(query)[0]

    def count(self, what: str, query: str) -> None:
        """`query` gives a number, as a DELETE does."""
        self.counts[what] = self.counts.get(what, 0) + int(self.one(query) or 0)

    def leave_out(self, label: str, value: str, condition: str) -> None:
        """Delete these rows of `lines`, and count them under `label` for each `value`. Both are SQL."""
        found = self.rows(
            f"SELECT {value}, count(*) FROM lines WHERE {condition} GROUP BY 1 ORDER BY 2 DESC, 1"
        )
        for index, (text, rows) in enumerate(found):
            what = f"{label}: {text[:80] if index < MAX_LISTED else 'others'}"
            self.counts[what] = self.counts.get(what, 0) + rows
        if found:
            self.run(f"DELETE FROM lines WHERE {condition}")

    def status_column(self, table: str, status: Status) -> str:
        """The role under which the table holds this status. Several files share one of the same name."""
        known = {found.name: column for column, found in self.statuses[table].items()}
        if status.name not in known:
            known[status.name] = column = f"status{len(known)}"
            self.statuses[table][column] = status
            self.run(f"ALTER TABLE {table} ADD COLUMN {column}_ VARCHAR")
        return known[status.name]
