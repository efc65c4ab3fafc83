"""The graph of items that share a user."""

from itertools import pairwise

import numpy as np
import scipy.sparse as sp

from bundlerec.data.csr import Csr
from bundlerec.data.interactions import Interactions
from bundlerec.randomness import hashed, uniform

# The graph grows with the square of a user's activity, so the most active are sampled down to about this.
MAX_ITEMS_PER_USER = 256
PATHS_PER_CHUNK = 2**22
# With more paths from item to user to item than this, they are sampled and not counted.
MAX_COUNTED_PATHS = 10**8


def _strongest(counts: sp.csr_array, first_item: int, limit: int) -> Csr:
    """Each row's `limit` largest counts, off the diagonal. Equal counts are ordered at random."""
    block = Csr(counts.indptr.astype(np.int64), counts.indices, counts.shape[1])
    rows = block.row_ids()
    others = block.indices != rows + first_item
    strength = (counts.data + uniform("neighbours", rows + first_item, block.indices)) * others
    order = np.argsort(rows + 0.5 / (1 + strength))
    kept = np.empty(block.pairs, bool)
    kept[order] = np.arange(block.pairs) - block.indptr[rows] < limit
    return Csr.from_scipy(block.keep(kept & others).to_scipy(bool))


def _walked(interactions: Interactions, items: np.ndarray, walks: int) -> Csr:
    """Where random walks to a user and on to an item end. Items that share more users are likelier."""
    origins = ends = np.repeat(items, walks)
    keys = hashed("walks", items[:, None], np.arange(walks)).ravel()
    for hop, relation in enumerate((interactions.item_user, interactions.user_item)):
        ends = relation.draw_member(ends, uniform(keys, hop))
    return Csr.from_padded(np.where(ends == origins, -1, ends).reshape(-1, walks), interactions.items)


def cooccurrence(interactions: Interactions, max_neighbours: int) -> Csr:
    """For each item, the `max_neighbours` other items that share the most users with it."""
    user_item = interactions.user_item
    if np.square(user_item.lengths.clip(max=MAX_ITEMS_PER_USER)).sum() > MAX_COUNTED_PATHS:
        parts = np.array_split(
            np.arange(interactions.items), interactions.items * max_neighbours // 2**20 + 1
        )
        return Csr.stack([_walked(interactions, items, max_neighbours) for items in parts])

    users = user_item.row_ids()
    draws = uniform("activity", users, user_item.indices) * user_item.lengths[users]
    by_user = user_item.keep(draws < MAX_ITEMS_PER_USER).to_scipy()
    by_item = by_user.T.tocsr()
    paths = np.cumsum(by_item @ by_user.sum(1), dtype=float)
    cuts = np.searchsorted(paths, np.arange(PATHS_PER_CHUNK, paths[-1], PATHS_PER_CHUNK))
    edges = np.unique([0, *cuts, user_item.columns])
    return Csr.stack([_strongest(by_item[a:b] @ by_user, a, max_neighbours) for a, b in pairwise(edges)])
