import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bundlerec import UserError
from bundlerec.data.prepared import PreparedDataset
from bundlerec.data.shards import Shards, concatenate, write_shards
from bundlerec.data.stream import batches, prefetched
from tests.support import dense


def numbered_shards(folder, count, blocks_per_shard):
    entry = write_shards(folder, "test", {"n": np.arange(count)}, np.arange(count), blocks_per_shard)
    return Shards(folder, "test", entry)


def global_batches(shards, batch_size, ranks, epoch=0, offset=0):
    streams = [batches(shards, batch_size, 0, epoch, offset, rank, ranks) for rank in range(ranks)]
    joined = []
    for parts in zip(*streams, strict=True):  # strict: no rank may run out before the others
        joined.append([n for part in parts for n in part.records["n"].tolist()])
        assert {part.size for part in parts} == {len(joined[-1])}
    return joined


@given(st.integers(1, 40), st.integers(1, 50), st.integers(1, 45), st.integers(1, 5))
def test_an_epoch_delivers_each_record_once(tmp_path_factory, count, blocks_per_shard, batch_size, ranks):
    shards = numbered_shards(tmp_path_factory.mktemp("shards"), count, blocks_per_shard)
    epoch = global_batches(shards, batch_size, ranks)
    assert sorted(n for batch in epoch for n in batch) == list(range(count))
    assert epoch == global_batches(shards, batch_size, 1)


def test_uneven_shards_uneven_blocks_and_fewer_shards_than_ranks(tmp_path):
    shards = numbered_shards(tmp_path, 2003, blocks_per_shard=100)
    assert len({tar.stat().st_size for tar in tmp_path.glob("*.tar")}) == 2
    assert len(set(shards.block_sizes)) == 2
    first, second = (global_batches(shards, 100, 3, epoch) for epoch in (0, 1))
    assert sorted(np.concatenate(first)) == sorted(np.concatenate(second)) == list(range(2003))
    assert set(first[0]) != set(second[0])
    assert global_batches(shards, 100, 2, offset=700) == first[7:]


def test_a_rank_reads_only_its_blocks(tmp_path):
    shards, seen = numbered_shards(tmp_path, 2048, blocks_per_shard=100), []
    read = shards.read
    shards.read = lambda block: seen.append(block) or read(block)
    list(batches(shards, 128, seed=0, epoch=0, rank=1, ranks=4))
    assert len(seen) == len(shards.block_sizes) / 4


def test_users_come_with_their_histories(data, shop):
    shards = PreparedDataset(data).streams["users"]
    records = concatenate([b.records for rank in range(3) for b in batches(shards, 50, 0, 0, 0, rank, 3)])
    bundles, items = dense(shop.interactions.user_bundle), dense(shop.interactions.user_item)
    assert sorted(records["user"]) == np.flatnonzero(bundles.any(1) | items.any(1)).tolist()
    assert (dense(records["bundles"]) == bundles[records["user"]]).all()
    assert (dense(records["items"]) == items[records["user"]]).all()


def test_the_next_value_is_made_while_this_one_is_in_use_and_its_error_arrives_in_turn():
    begun = threading.Event()

    def values():
        yield 1
        begun.set()
        raise UserError("the second")

    stream = prefetched(values())
    assert next(stream) == 1 and begun.wait(60)
    with pytest.raises(UserError, match="the second"):
        next(stream)
