"""How much of each bundle a user has already, alone or in other bundles."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
import torch
from torch import nn

from bundlerec.data.csr import Csr
from bundlerec.data.relations import Relations
from bundlerec.graph.adjacency import reciprocal, row_normalised
from bundlerec.graph.operator import CsrMatrix
from bundlerec.graph.sampling import renumbered
from bundlerec.models.base import as_tensors
from bundlerec.models.scoring import Query

# The dense route takes users in whole groups of columns, for which the lookup's vector kernels are quickest.
VALUES_PER_CHUNK, COLUMN_GROUP = 2**21, 64
GPU_VALUES_PER_CHUNK = 2**27
# What a path from an item to a bundle costs the sparse route, in values of the dense one. Measured.
PATH_COST = 24


class Shares(NamedTuple):
    """The share of a bundle's items that a user has, and the number of items that the user has."""

    share: Any
    counts: Any


class DenseShares(nn.Module):
    """For every bundle, by two lookups with the users as columns. It stays on the device."""

    def __init__(self, relations: Relations) -> None:
        super().__init__()
        self.holders = CsrMatrix(relations.item_bundle.to_scipy())
        self.contents = CsrMatrix(row_normalised(relations.bundle_item))
        self.items, self.bundles = relations.items, relations.bundles

    def plan(self, query: Query) -> list[dict[str, Csr]]:
        """Groups of users so small that their items-by-users matrix stays in the cache."""
        budget = VALUES_PER_CHUNK if self.holders.weights.is_cpu else GPU_VALUES_PER_CHUNK
        size, users = COLUMN_GROUP * max(1, budget // self.items // COLUMN_GROUP), len(query.users)
        cuts = pairwise([0, *range(size, users, size), users])
        return [{"items": query.items[a:b], "bundles": query.bundles[a:b]} for a, b in cuts]

    def forward(self, groups: list[dict[str, Any]]) -> Shares:
        like, sizes = self.holders.weights, [len(group["items"].indptr) - 1 for group in groups]
        shares = Shares(like.new_empty(sum(sizes), self.bundles), like.new_empty(sum(sizes), 1))
        one = like.new_ones(())
        for group, share, counts in zip(groups, *(part.split(sizes) for part in shares), strict=True):
            if len(share):
                alone, bought = ((bags.indices, bags.rows) for bags in group.values())
                had = self.holders(like.new_zeros(self.bundles, len(share)).index_put_(bought, one))
                had.index_put_(alone, one).clamp_(max=1)
                share[:], counts[:, 0] = self.contents(had).T, had.sum(0)
        return shares


def _with_holders(had: Csr, holders: sp.sparray) -> Shares:
    return Shares((had.to_scipy() @ holders).toarray(), had.lengths[:, None].astype(np.float32))


def _holders(contents: Csr) -> sp.csr_array:
    return row_normalised(contents).T.tocsr().astype(np.float32)


def shares_among(had: Csr, contents: Csr) -> Shares:
    """Each row of `had` against a few bundles."""
    items, local = renumbered(contents=contents)
    return Shares(
        _with_holders(had.among(items), _holders(local["contents"])).share, had.lengths[:, None] * 1.0
    )


def shares_of_pairs(had: Csr, users: np.ndarray, contents: Csr) -> Shares:
    """Row `users[n]` of `had` against bundle `n`."""
    pairs = contents.row_ids()
    shared = np.bincount(pairs, had.contains(users[pairs], contents.indices), len(contents))
    return Shares(shared * reciprocal(contents.lengths), had.lengths[users] * 1.0)


class _CatalogueShares:
    """For scoring. Sparse products suit a few users or a large catalogue, and the dense route the rest."""

    def __init__(self, relations: Relations, device: torch.device) -> None:
        self._relations, self._device, self._holders = relations, device, _holders(relations.bundle_item)
        self._item_paths = relations.item_bundle.lengths
        self._bundle_paths = relations.bundle_item.to_scipy() @ self._item_paths
        self._dense: DenseShares | None = None

    def __call__(self, query: Query) -> Shares:
        relations = self._relations
        paths = self._item_paths[query.items.indices].sum() + self._bundle_paths[query.bundles.indices].sum()
        values = (relations.bundle_item.pairs + 6 * relations.items) * max(
            len(query.users), COLUMN_GROUP // 2
        )
        if PATH_COST * paths < values:
            return as_tensors(_with_holders(query.all_items(relations), self._holders), self._device)
        self._dense = self._dense or DenseShares(relations).to(self._device)
        return self._dense(as_tensors(self._dense.plan(query), self._device))


def catalogue_shares(query: Query, relations: Relations, device: torch.device) -> Shares:
    return query.remembered("shares", lambda: relations.remembered(_CatalogueShares, device)(query))
