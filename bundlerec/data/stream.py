"""An epoch as a sequence of global batches, of which each rank reads its own part."""

from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

import numpy as np

from bundlerec.data.csr import offsets_of
from bundlerec.data.shards import Records, Shards, concatenate, select
from bundlerec.randomness import generator

T = TypeVar("T")


def share_of(count: int, rank: int, ranks: int) -> range:
    """A rank's part of `range(count)`. This is how TorchRec splits rows too, so the last may be empty."""
    size = -(-count // ranks)
    return range(min(rank * size, count), min((rank + 1) * size, count))


@dataclass(frozen=True)
class Batch:
    records: Records  # this rank's part, which may be empty
    size: int  # over all ranks


class Epochs:
    """Any batch of any epoch, for one rank. The global batches do not depend on the number of ranks."""

    def __init__(self, shards: Shards, batch_size: int, seed: int, rank: int = 0, ranks: int = 1) -> None:
        self._shards, self._batch_size, self._seed, self._place = shards, batch_size, seed, (rank, ranks)
        self._read = lru_cache(maxsize=1)(shards.read)  # a block can straddle two batches
        self._epoch = -1

    def batch(self, epoch: int, offset: int) -> Batch:
        """The batch that starts at this record of the epoch."""
        if epoch != self._epoch:
            self._order = generator(self._seed, "order", epoch).permutation(len(self._shards.block_sizes))
            self._epoch, self._starts = epoch, offsets_of(self._shards.block_sizes[self._order])
        size, starts = min(self._batch_size, self._shards.records - offset), self._starts
        mine = share_of(size, *self._place)
        position, stop, parts = offset + mine.start, offset + mine.stop, [self._shards.empty()]
        while position < stop:
            index = np.searchsorted(starts, position, side="right") - 1
            rows = slice(position - starts[index], stop - starts[index])
            parts.append(select(self._read(self._order[index]), rows))
            position = starts[index + 1]
        return Batch(concatenate(parts), size)


def batches(
    shards: Shards, batch_size: int, seed: int, epoch: int, offset: int = 0, rank: int = 0, ranks: int = 1
) -> Iterator[Batch]:
    """The epoch from record `offset` on."""
    epochs = Epochs(shards, batch_size, seed, rank, ranks)
    return (epochs.batch(epoch, start) for start in range(offset, shards.records, batch_size))


def prefetched(values: Iterator[T]) -> Generator[T, None, None]:
    """The same values, each made on another thread while the one before is in use."""
    with ThreadPoolExecutor(1, "prefetch") as thread:
        coming = thread.submit(next, values, None)
        while (value := coming.result()) is not None:
            coming = thread.submit(next, values, None)
            yield value
