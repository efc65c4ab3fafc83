"""Exported matrices that no rank holds: each computes its own rows, and all map one file of them.

No file has two writers, since a network file system writes back whole pages and could zero a neighbour's
rows. So the other ranks write files of their own, which rank 0 copies into place.
"""

import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from bundlerec.data.stream import share_of
from bundlerec.errors import UserError
from bundlerec.parallel.tables import Tables
from bundlerec.parallel.world import World
from bundlerec.storage import ROWS, fresh_folder
from bundlerec.tensors.tables import Store

ROWS_PER_CHUNK = 2**14
HEADER_BYTES = 256


def _make_file(file: Path, rows: int, width: int) -> None:
    """A safetensors file of zeros. The library can only write a tensor that is whole in memory."""
    entry = {"dtype": "F32", "shape": [rows, width], "data_offsets": [0, 4 * rows * width]}
    size = HEADER_BYTES - 8
    with file.open("wb") as stream:
        stream.write(size.to_bytes(8, "little") + json.dumps({ROWS: entry}).encode().ljust(size))
        stream.truncate(HEADER_BYTES + 4 * rows * width)


def _write_rows(file: Path, width: int, chunks: Iterable[tuple[np.ndarray, np.ndarray]]) -> None:
    with file.open("r+b") as stream:
        for ids, values in chunks:
            breaks = np.flatnonzero(np.diff(ids) > 1) + 1
            for first, run in zip(ids[[0, *breaks]], np.split(values, breaks), strict=True):
                stream.seek(HEADER_BYTES + 4 * width * int(first))
                stream.write(run.data)


def _chunks(ids: np.ndarray) -> list[np.ndarray]:
    return [ids[start : start + ROWS_PER_CHUNK] for start in range(0, len(ids), ROWS_PER_CHUNK)]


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
        self._tables, self._sizes, self._world = tables, sizes, world
        with world.together():  # no rank is still reading the old files
            pass
        self._folder = world.on_main(lambda: fresh_folder(folder, "export"))
        self._numbers = itertools.count()

    def _written(
        self, shape: tuple[int, int], ids: np.ndarray, compute: Callable[[np.ndarray], Tensor]
    ) -> Tensor:
        world, file = self._world, self._folder / str(next(self._numbers))
        mine = (
            (chunk, compute(chunk).float().cpu().contiguous().numpy()) for chunk in _chunks(world.share(ids))
        )

        def theirs() -> Iterator[tuple[np.ndarray, np.ndarray]]:
            for rank in range(1, world.size):
                share = share_of(len(ids), rank, world.size)
                with file.with_suffix(f".{rank}").open("rb") as stream:
                    for chunk in _chunks(ids[share.start : share.stop]):
                        yield (
                            chunk,
                            np.fromfile(stream, np.float32, len(chunk) * shape[1]).reshape(len(chunk), -1),
                        )
                file.with_suffix(f".{rank}").unlink()

        try:
            with world.together():
                if world.is_main:
                    _make_file(file, *shape)
                    _write_rows(file, shape[1], mine)
                else:
                    with file.with_suffix(f".{world.rank}").open("wb") as stream:
                        stream.writelines(values.data for _, values in mine)
            world.on_main(lambda: _write_rows(file, shape[1], theirs()))
        except OSError as error:
            raise UserError(f"cannot write in {self._folder}: {error.strerror}") from error
        mapped = load_file(file)[ROWS]
        self.files[mapped] = file
        return mapped

    def _written_table(self, name: str) -> Tensor:
        weight, held = self._tables.state(name)["weight"], self._tables.held_rows(name)
        ids, shape = np.arange(max(self._world.gather(held.stop))), (self._sizes[name], weight.shape[1])
        return self._written(shape, ids, lambda chunk: weight[chunk[0] - held.start :][: len(chunk)])

    @torch.no_grad()
    def rows(
        self, count: int, compute: Callable[[np.ndarray], Tensor], only: np.ndarray | None = None
    ) -> Tensor:
        ids = np.arange(count) if only is None else only
        return self._written((count, compute(np.arange(1)).shape[1]), ids, compute)
