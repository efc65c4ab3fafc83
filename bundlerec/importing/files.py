"""What a table's setting names: files, a folder, a glob, or a workbook's sheets."""

import csv
import glob
import io
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from bundlerec.errors import UserError

PARQUET, JSON = (".parquet", ".pq"), (".jsonl", ".ndjson", ".json")
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
SPREADSHEET_DIGITS = 15
BLANK_PARTITION = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class File:
    path: Path
    sheet: str | None = None  # the one that the user chose, as in `shop.xlsx#Orders`
    partition: dict[str, str] = field(default_factory=dict)  # columns in folder names such as `date=...`

    @property
    def suffix(self) -> str:
        return Path(self.path.name.lower().removesuffix(".gz")).suffix


def _is_data(relative: Path) -> bool:
    """Tools leave marks, checksums, locks and notes beside the data."""
    aside = any(part.startswith((".", "_", "~$")) for part in relative.parts)
    return not (aside or relative.stem.upper() == "README" or relative.name in ("Thumbs.db", "desktop.ini"))


def _partition(folders: tuple[str, ...]) -> dict[str, str]:
    pairs = (folder.partition("=") for folder in folders)
    return {unquote(k): unquote(v).replace(BLANK_PARTITION, "") for k, equals, v in pairs if equals and k}


def files_of(table: str, source: str | os.PathLike[str]) -> list[File]:
    path = Path(source).expanduser().absolute()
    book, _, sheet = str(path).rpartition("#")
    if path.is_file():
        return [File(path)]
    if book.lower().endswith(WORKBOOKS) and Path(book).is_file():
        return [File(Path(book), sheet)]
    if path.is_dir():
        root, found = path, [file for file in path.rglob("*") if _is_data(file.relative_to(path))]
    else:
        root = next(parent for parent in path.parents if parent.is_dir())
        pattern = glob.glob(str(path.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
        found = [root / name for name in pattern if _is_data(Path(Path(name).name)) or path.name[0] in "._"]
    files = [File(f, None, _partition(f.relative_to(root).parts[:-1])) for f in sorted(found) if f.is_file()]
    if not files:
        raise UserError(f"{table}={source} names no file")
    return files


def _cell_text(value: Any) -> Any:
    if isinstance(value, float) and value.is_integer():
        # A spreadsheet has lost the last digits of a longer number. In this form such an id is refused.
        return int(value) if abs(value) < 10**SPREADSHEET_DIGITS else f"{value:.5E}"
    return value


def sheets_of(file: File) -> Iterator[tuple[str, io.StringIO]]:
    """The name of each visible sheet, or of the chosen one, and its cells as CSV text."""
    try:
        with CalamineWorkbook.from_path(file.path) as book:
            visible = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
            if file.sheet is not None and file.sheet not in book.sheet_names:
                raise UserError(f"{file.path} has no sheet {file.sheet!r}; its sheets are {visible}")
            for name in visible if file.sheet is None else [file.sheet]:
                text = io.StringIO(newline=None)
                rows = book.get_sheet_by_name(name).to_python()
                csv.writer(text).writerows(map(_cell_text, row) for row in rows)
                text.seek(0)
                yield name, text
    except CalamineError as error:
        raise UserError(f"cannot read {file.path} as a workbook: {error}") from error
