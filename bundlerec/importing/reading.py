"""Files and DataFrames, as DuckDB tables with one text column for each role. Blank cells become NULL."""

import csv
import glob
import gzip
import logging
import os
import shutil
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import duckdb

from bundlerec.errors import UserError
from bundlerec.importing.checks import ID_ROLES, tidied, within_limit
from bundlerec.importing.columns import FORMS, candidates, find_columns, plain
from bundlerec.importing.database import Database, identifier, literal

log = logging.getLogger(__name__)

SEPARATORS = ",;\t|"
HEADER_WITHIN_LINES, LONGEST_HEADER = 50, 2**16
# DuckDB lets a quote that is never closed swallow the rest of a file. It then swallows this row too.
LAST_ROW = f"last-{uuid.uuid4().hex}"
PARQUET, JSON_LINES = (".parquet", ".pq"), (".jsonl", ".ndjson", ".json")


def _quoted(file: Path) -> str:
    """DuckDB takes every name for a glob."""
    return literal(glob.escape(str(file)))


def _files(table: str, source: str | os.PathLike[str]) -> list[Path]:
    path = Path(source).expanduser()
    found = [path] if path.is_file() else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not (files := [file.absolute() for file in found if file.is_file()]):
        hint = f"; for its files write {table}='{path}/*.csv'" if path.is_dir() else ""
        raise UserError(f"{table}={source} names no file{hint}")
    return files


def _cleaned(cell: str, role: str, trim_ids: bool) -> str:
    value = within_limit(tidied(cell) if trim_ids else cell, role) if role in ID_ROLES else f"trim({cell})"
    # Nearly every cell starts with a visible ASCII character, and a comparison is quicker than a pattern.
    blank = rf"if({cell} BETWEEN '!' AND '~', false, regexp_full_match({cell}, '[\s\pZ]*'))"
    return f"if({blank}, NULL, {value}) AS {role}_"


def _as_text(name: str, kind: str, role: str) -> str:
    """A typed column, spelt as a text file would have it."""
    column = identifier(name)
    if kind.startswith("TIMESTAMP"):
        return f"{column}::TIMESTAMP::VARCHAR"
    if kind.endswith("]") or kind.startswith(("STRUCT", "MAP")):
        return f"error('the {role} column holds lists or records: give one value to a row')"
    if kind not in ("FLOAT", "DOUBLE"):
        return f"{column}::VARCHAR"
    # pandas turns whole numbers into floats when some are missing.
    exact = 2**24 if kind == "FLOAT" else 2**53
    rounded = f"error('the {role} ids are floats, too long to be exact: export them as text')"
    return (
        f"CASE WHEN isnan({column}) THEN NULL WHEN {column} <> floor({column}) OR abs({column}) >= {exact} "
        f"THEN {rounded if role in ID_ROLES else f'{column}::VARCHAR'} ELSE {column}::BIGINT::VARCHAR END"
    )


@dataclass
class Reader:
    database: Database
    named: Mapping[str, str]  # the columns that the user chose, by role
    encoding: str
    trim: bool | None
    used: set[str] = field(default_factory=set)  # the roles whose chosen column was found

    def read(self, table: str, source: Any) -> None:
        """Make the table from a file, a glob or a DataFrame."""
        roles = (*FORMS[table].required, *FORMS[table].optional)
        self.database.run(f"CREATE TABLE {table} ({', '.join(f'{role}_ VARCHAR' for role in roles)})")
        parts = _files(table, source) if isinstance(source, str | os.PathLike) else [source]
        layouts = []
        for part in parts:
            name = str(part) if isinstance(part, Path) else f"{table}="
            try:
                layouts.append(self._insert(table, name, part))
            except UnicodeError:
                raise self._wrong_encoding(name) from None
            except (duckdb.Error, csv.Error, EOFError, gzip.BadGzipFile) as error:
                if "unicode" in str(error).lower():
                    raise self._wrong_encoding(name) from None
                cause = " ".join(str(error).partition("Possible ")[0].partition("LINE ")[0].split())
                cause = cause.replace(str(self.database.folder / "text"), name)
                raise UserError(f"cannot read {name}: {cause[:400]}") from error
            if differing := layouts[-1].keys() ^ layouts[0].keys():
                raise UserError(f"of {parts[0]} and {name}, only one has a {min(differing)} column")
        log.info("%s: %s", table, ", ".join(f"{role} is {name!r}" for role, name in layouts[0].items()))
        self.database.roles[table] = set(layouts[0])

    def _wrong_encoding(self, name: str) -> UserError:
        return UserError(
            f"{name} is not {self.encoding} text: save it as CSV UTF-8, or name its encoding, "
            "such as encoding=cp1252 or encoding=utf-16"
        )

    def _relation(self, table: str, part: Any) -> tuple[str, list[str]]:
        """What to select from, and its header if it is a CSV file."""
        if not isinstance(part, Path):
            self.database.connection.register("frame", part)
            return "frame", []
        suffix = Path(part.name.lower().removesuffix(".gz")).suffix
        if suffix in (".xlsx", ".xls", ".ods", ".zip"):
            raise UserError(f"{part} is a workbook or an archive: save the table as CSV UTF-8")
        if suffix in PARQUET:
            return f"read_parquet({_quoted(part)})", []
        return (self._json_relation(part), []) if suffix in JSON_LINES else self._csv_relation(table, part)

    def _insert(self, table: str, name: str, part: Any) -> dict[str, str]:
        """Returns the name of each role's column."""
        relation, csv_header = self._relation(table, part)
        columns = self.database.run(f"DESCRIBE FROM {relation}").fetchall()
        header = csv_header or [column[0] for column in columns]
        places, names = find_columns(table, name, header, self.named), list(map(plain, header))
        self.used |= {
            r for r in places.keys() & self.named.keys() if names[places[r]] == plain(self.named[r])
        }
        cells = {role: _as_text(columns[place][0], columns[place][1], role) for role, place in places.items()}
        if "time" in places and names[places["time"]] == "date" and "time" in names:  # as a till exports them
            clock, kind, *_ = columns[names.index("time")]
            cells["time"] = f"concat_ws(' ', {cells['time']}, {_as_text(clock, kind, 'time')})"

        # Spaces round the names of a header are the file's layout, and not a part of its ids.
        padded = sum(text != text.strip() for text in csv_header) >= max(1, len(header) - 1)
        trim = padded if self.trim is None else self.trim
        selected = ", ".join(_cleaned(cell, role, trim) for role, cell in cells.items())
        # Files that were joined end to end repeat their header.
        required = FORMS[table].required
        repeated = " AND ".join(
            f"ltrim({cells[r]}, chr(65279)) = {literal(header[places[r]])}" for r in required
        )
        wanted = f"({repeated}) IS NOT TRUE" if csv_header else "true"
        self.database.run(f"INSERT INTO {table} BY NAME SELECT {selected} FROM {relation} WHERE {wanted}")
        if csv_header and not self.database.one(f"DELETE FROM {table} WHERE {required[0]}_ = '{LAST_ROW}'"):
            raise UserError(f"cannot read {name}: a quotation mark opens a cell and is never closed")
        return {role: header[place] for role, place in places.items()}

    def _open(self, file: Path) -> IO[str]:
        opener: Any = gzip.open if file.suffix.lower() == ".gz" else open
        return opener(file, "rt", encoding="utf-8-sig" if self.encoding == "utf-8" else self.encoding)

    def _copied(self, rest: IO[str], before: str = "", after: str = "") -> str:
        """A copy in plain UTF-8 with one kind of line end, by its name in SQL."""
        with (copy := self.database.folder / "text").open("w", encoding="utf-8", newline="") as target:
            target.write(before)
            shutil.copyfileobj(rest, target, 2**20)
            target.write(after)
        return _quoted(copy)

    def _json_relation(self, file: Path) -> str:
        with self._open(file) as stream:
            name = self._copied(stream)
        keys = f"SELECT DISTINCT unnest(json_keys(json)) FROM read_ndjson_objects({name}) ORDER BY 1"
        if not (
            columns := ", ".join(f"{literal(k)}: 'VARCHAR'" for (k,) in self.database.run(keys).fetchall())
        ):
            raise UserError(f"{file} holds no objects")
        return f"read_json({name}, format='newline_delimited', columns={{{columns}}})"

    def _csv_relation(self, table: str, file: Path) -> tuple[str, list[str]]:
        with self._open(file) as stream:
            lines = [stream.readline(LONGEST_HEADER) for _ in range(HEADER_WITHIN_LINES)]
            if "\0" in lines[0]:
                raise UnicodeError
            skipped, separator, header = _find_header(table, lines, self.named)
            # Blank lines stand in for those skipped, so that an error has the right line number.
            first, last = "\n" * skipped + "".join(lines[skipped:]), separator.join([LAST_ROW] * len(header))
            name = self._copied(stream, first, f"\n{last}\n")
        columns = ", ".join(f"c{place}: 'VARCHAR'" for place in range(len(header)))
        options = "header=false, auto_detect=false, null_padding=true, parallel=false"
        dialect = f"""delim={literal(separator)}, quote='"', escape='"', new_line='\\n'"""
        return f"read_csv({name}, columns={{{columns}}}, {dialect}, {options})", header


def _find_header(table: str, lines: list[str], named: Mapping[str, str]) -> tuple[int, str, list[str]]:
    """Of the rows that any separator gives, the first that has most of the columns needed."""
    guesses = []
    for separator in SEPARATORS:
        rows = csv.reader(lines, delimiter=separator)
        for header in rows:
            found = candidates(table, header, named).keys() & FORMS[table].required
            merit = len(found), len(header) > 1, -rows.line_num
            guesses.append((merit, (rows.line_num, separator, header or [""])))
    return max(guesses, key=lambda guess: guess[0])[1]
