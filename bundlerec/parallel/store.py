"""Exported matrices that no rank holds: each writes its own rows to a shared file, and all map it."""

import json
import shutil
import uuid
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from bundlerec.errors import UserError
from bundlerec.models.base import Store
from bundlerec.parallel.tables import Tables
from bundlerec.parallel.world import World
from bundlerec.storage import ROWS

ROWS_PER_CHUNK = 2**14
HEADER_BYTES = 256


def _make_file(file: Path, rows: int, width: int) -> None:
    """A safetensors file of zeros. The library can only write a tensor that is whole in memory."""
    entry = {"dtype": "F32", "shape": [rows, width], "data_offsets": [0, 4 * rows * width]}
    size = HEADER_BYTES - 8
    with file.open("wb") as stream:
        stream.write(size.to_bytes(8, "little") + json.dumps({ROWS: entry}).encode().ljust(size))
        stream.truncate(HEADER_BYTES + 4 * rows * width)


class FileStore(Store):
    """Every call is collective. Making a store deletes the files of the one before."""

    def __init__(
        self,
        tables: Tables,
        sizes: Mapping[str, int],
        world: World,
        folder: Path,
        users: np.ndarray | None = None,
    ) -> None:
        super().__init__(self._written_table, users)
        self._tables, self._sizes, self._world, self._folder = tables, sizes, world, folder
        with world.together():  # no rank is still reading the old files
            pass
        world.on_main(self._clear)

    def _clear(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir()

    def _written(self, count: int, width: int, chunks: Iterable[tuple[np.ndarray, Tensor]]) -> Tensor:
        # A new name each time, because a network file system remembers the size of an old one.
        file = self._folder / self._world.on_main(lambda: uuid.uuid4().hex)
        self._world.on_main(lambda: _make_file(file, count, width))
        with self._world.together():
            try:
                with file.open("r+b") as stream:
                    for ids, values in chunks:
                        breaks = np.flatnonzero(np.diff(ids) > 1) + 1
                        runs = np.split(values.float().cpu().contiguous().numpy(), breaks)
                        for first, run in zip(ids[[0, *breaks]], runs, strict=True):
                            stream.seek(HEADER_BYTES + 4 * width * int(first))
                            stream.write(run.data)
            except OSError as error:
                raise UserError(f"cannot write in {self._folder}: {error.strerror}") from error
        mapped = load_file(file)[ROWS]
        self.files[mapped] = file
        return mapped

    def _written_table(self, name: str) -> Tensor:
        weight, held = self._tables.state(name)["weight"], self._tables.held_rows(name)
        count = max(self._world.gather(held.stop))
        chunks = (
            (ids, weight[ids[0] - held.start :][: len(ids)]) for ids in self._my_chunks(np.arange(count))
        )
        return self._written(self._sizes[name], weight.shape[1], chunks)

    def _my_chunks(self, ids: np.ndarray) -> list[np.ndarray]:
        mine = self._world.share(ids)
        return [mine[start : start + ROWS_PER_CHUNK] for start in range(0, len(mine), ROWS_PER_CHUNK)]

    @torch.no_grad()
    def rows(
        self, count: int, compute: Callable[[np.ndarray], Tensor], only: np.ndarray | None = None
    ) -> Tensor:
        chunks = self._my_chunks(np.arange(count) if only is None else only)
        return self._written(count, compute(np.arange(1)).shape[1], ((ids, compute(ids)) for ids in chunks))
