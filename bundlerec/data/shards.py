"""WebDataset tars whose samples are blocks of records, one `.npy` member per column."""

import io
import tarfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from webdataset import TarWriter
from webdataset.tariterators import tar_file_iterator

from bundlerec.data.csr import Csr, offsets_of
from bundlerec.errors import UserError

# Columns of equal length. A `Csr` column gives each record a set of ids.
Records = dict[str, Any]

BLOCKS_PER_SHARD = 1024
MAX_BLOCK_RECORDS = 1024
# An epoch shuffles whole blocks, so even a small data set needs many of them.
MIN_BLOCKS = 128
KEPT_BYTES = 2**24


def select(records: Records, rows: np.ndarray | slice) -> Records:
    return {name: column[rows] for name, column in records.items()}


def concatenate(parts: Sequence[Records]) -> Records:
    return {
        name: (Csr.stack if isinstance(column, Csr) else np.concatenate)([part[name] for part in parts])
        for name, column in parts[0].items()
    }


def _members(block: Records) -> dict[str, np.ndarray]:
    members = {}
    for name, column in block.items():
        if isinstance(column, Csr):
            members[f"{name}.lengths.npy"] = column.lengths.astype(np.int32)
            column = column.indices
        members[f"{name}.npy"] = column.astype(np.int32)
    return members


def _shard_file(folder: Path, name: str, shard: int) -> Path:
    return folder / f"{name}-{shard:05d}.tar"


def write_shards(
    folder: Path, name: str, records: Records, order: np.ndarray, blocks_per_shard: int = BLOCKS_PER_SHARD
) -> dict[str, Any]:
    """Write the records that `order` lists, and an index of the blocks. Returns the manifest's entry."""
    block_records = int(np.clip(len(order) // MIN_BLOCKS, 1, MAX_BLOCK_RECORDS))
    starts = range(0, len(order), block_records)
    index = []
    for shard, first in enumerate(range(0, len(starts), blocks_per_shard)):
        with _shard_file(folder, name, shard).open("wb") as stream, TarWriter(stream, mtime=0) as writer:
            for start in starts[first : first + blocks_per_shard]:
                rows, offset = order[start : start + block_records], writer.tarstream.offset
                writer.write({"__key__": f"{start:012d}", **_members(select(records, rows))})
                index.append((shard, offset, writer.tarstream.offset - offset, len(rows)))
    np.save(folder / f"{name}-index.npy", np.array(index, np.int64))
    columns = {key: column.columns if isinstance(column, Csr) else None for key, column in records.items()}
    return {"records": len(order), "columns": columns}


class Shards:
    """Reads any one block of a set of tars, and nothing around it."""

    def __init__(self, folder: Path, name: str, entry: dict[str, Any]) -> None:
        self._folder, self._name = folder, name
        self._columns: dict[str, int | None] = entry["columns"]
        try:
            self._index = np.load(folder / f"{name}-index.npy", allow_pickle=False)
        except ValueError as error:
            raise UserError(f"{folder / name}-index.npy is not an array of numbers") from error
        self.records: int = entry["records"]
        self.block_sizes: np.ndarray = self._index[:, 3]
        # Small data has small blocks, which take longer to unpack than to train on.
        self.read = cache(self._read) if self._index[:, 2].sum() <= KEPT_BYTES else self._read

    def empty(self) -> Records:
        nothing = np.zeros(0, np.int32)
        return self._decode({f"{name}{end}": nothing for name in self._columns for end in ("", ".lengths")})

    def _decode(self, arrays: dict[str, np.ndarray]) -> Records:
        return {
            name: arrays[name].astype(np.int64)
            if width is None
            else Csr(offsets_of(arrays[f"{name}.lengths"]), arrays[name], width)
            for name, width in self._columns.items()
        }

    def _read(self, block: int) -> Records:
        shard, offset, length, _ = self._index[block]
        file = _shard_file(self._folder, self._name, shard)
        try:
            with file.open("rb") as stream:
                stream.seek(offset)
                members = tar_file_iterator(io.BytesIO(stream.read(length)))
            return self._decode(
                {
                    member["fname"].partition(".")[2].removesuffix(".npy"): np.load(
                        io.BytesIO(member["data"])
                    )
                    for member in members
                }
            )
        except (OSError, tarfile.TarError, KeyError, ValueError) as error:
            raise UserError(f"{file} was cut, altered or removed while in use") from error
