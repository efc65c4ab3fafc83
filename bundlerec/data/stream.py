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


def batches(
    shards: Shards, batch_size: int, seed: int, epoch: int, offset: int = 0, rank: int = 0, ranks: int = 1
) -> Iterator[Batch]:
    """The epoch from record `offset` on. The global batches do not depend on the number of ranks."""
    order = generator(seed, "order", epoch).permutation(len(shards.block_sizes))
    starts = offsets_of(shards.block_sizes[order])
    read = lru_cache(maxsize=1)(shards.read)  # a block can straddle two batches
    for batch_start in range(offset, shards.records, batch_size):
        size = min(batch_size, shards.records - batch_start)
        mine = share_of(size, rank, ranks)
        position, stop = batch_start + mine.start, batch_start + mine.stop
        parts = [shards.empty()]
        while position < stop:
            place = np.searchsorted(starts, position, side="right") - 1
            parts.append(select(read(order[place]), slice(position - starts[place], stop - starts[place])))
            position = starts[place + 1]
        yield Batch(concatenate(parts), size)


def prefetched(values: Iterator[T]) -> Generator[T, None, None]:
    """The same values, each made on another thread while the one before is in use."""
    with ThreadPoolExecutor(1, "prefetch") as thread:
        coming = thread.submit(next, values, None)
        while (value := coming.result()) is not None:
            coming = thread.submit(next, values, None)
            yield value
