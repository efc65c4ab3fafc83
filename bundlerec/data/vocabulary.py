"""The user's own ids, and the row numbers that stand for them."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

Ids = Iterable[str | int] | str | int


def id_list(ids: Ids) -> list[str]:
    """As text and without repeats. A lone id is a list of one."""
    return list(dict.fromkeys(map(str, [ids] if isinstance(ids, str | int | np.integer) else ids)))


class Vocabulary:
    """Ids are text, compared exactly: `007` is not `7`."""

    def __init__(self, ids: Sequence[str] | pa.Array) -> None:
        self.ids = pa.array(ids, pa.large_string())

    @classmethod
    def numbered(cls, count: int) -> Self:
        return cls(pa.array(np.arange(count)).cast(pa.large_string()))

    @classmethod
    def load(cls, file: Path) -> Self:
        return cls(pq.ParquetFile(file).read()["id"].combine_chunks())

    def save(self, file: Path) -> None:
        with file.open("wb") as stream:
            pq.write_table(pa.table({"id": self.ids}), stream)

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
