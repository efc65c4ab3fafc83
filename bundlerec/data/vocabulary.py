"""The user's own ids, and the row numbers that stand for them."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from bundlerec.errors import UserError

Ids = Iterable[str | int] | str | int
MAX_ID_LENGTH = 256


def id_list(ids: Ids) -> list[str]:
    """As text and without repeats. A lone id is a list of one."""
    names = list(dict.fromkeys(map(str, [ids] if isinstance(ids, str | int | np.integer) else ids)))
    if (longest := max(map(len, names), default=0)) > MAX_ID_LENGTH:
        raise UserError(f"an id has {longest:,} characters, and the limit is {MAX_ID_LENGTH}")
    return names


class Vocabulary:
    """Ids are text, compared exactly: `007` is not `7`."""

    def __init__(self, ids: Sequence[str] | pa.Array, titles: pa.Array | None = None) -> None:
        self.ids = pa.array(ids, pa.large_string())
        known = titles is not None and titles.null_count < len(titles)
        self.titles = pa.array(titles, pa.large_string()) if known else None

    @classmethod
    def numbered(cls, count: int) -> Self:
        return cls(pa.array(np.arange(count)).cast(pa.large_string()))

    @classmethod
    def of_table(cls, table: pa.Table) -> Self:
        """From the columns `id` and, if there is one, `title`."""
        return cls(*(column.cast(pa.large_string()).combine_chunks() for column in table.columns))

    @classmethod
    def load(cls, file: Path) -> Self:
        return cls.of_table(pq.ParquetFile(file).read())

    def save(self, file: Path) -> None:
        with file.open("wb") as stream:
            titles = {} if self.titles is None else {"title": self.titles}
            pq.write_table(pa.table({"id": self.ids} | titles), stream)

    def extended(self, ids: Sequence[str]) -> "Vocabulary":
        more = pa.array(ids, pa.large_string())
        titles = (
            None if self.titles is None else pa.concat_arrays([self.titles, pa.nulls(len(ids), more.type)])
        )
        return Vocabulary(pa.concat_arrays([self.ids, more]), titles)

    def rows_in(self, other: "Vocabulary") -> np.ndarray:
        """Each id's row in the other vocabulary, or -1."""
        return pc.index_in(self.ids, other.ids).fill_null(-1).to_numpy()

    def labels(self, rows: np.ndarray) -> list[str]:
        """Titles where known, and else ids."""
        ids = self.ids.take(rows)
        return (ids if self.titles is None else pc.coalesce(self.titles.take(rows), ids)).to_pylist()

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def _rows(self) -> dict[str, int]:
        return {name: row for row, name in enumerate(self.ids.to_pylist())}

    def rows_of(self, ids: Sequence[str]) -> np.ndarray:
        """-1 stands for an unknown id."""
        return np.array([self._rows.get(name, -1) for name in ids], np.int64)

    def ids_of(self, rows: np.ndarray) -> pa.Array:
        return self.ids.take(rows)
