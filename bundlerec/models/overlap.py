"""How much of each bundle a user has already, alone or in other bundles."""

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
PATH_COST = 40


class Shares(NamedTuple):
    """The share of a bundle's items that a user has, and the number of items that the user has."""

    share: Any
    counts: Any


class DenseShares(nn.Module):
    """For every bundle, by one lookup with the users as columns. It stays on the device."""

    def __init__(self, relations: Relations) -> None:
        super().__init__()
        self.contents, self.items = CsrMatrix(row_normalised(relations.bundle_item)), relations.items

    def plan(self, had: Csr) -> dict[str, Any]:
        """Groups of users so small that their items-by-users matrix stays in the cache."""
        budget = VALUES_PER_CHUNK if self.contents.weights.is_cpu else GPU_VALUES_PER_CHUNK
        size = max(1, min(len(had), COLUMN_GROUP * max(1, budget // self.items // COLUMN_GROUP)))
        places = had.indices.astype(np.int64) * size + had.row_ids() % size
        groups = np.split(places, had.indptr[size:-1:size])
        return {"size": size, "groups": groups, "counts": had.lengths[:, None] * 1.0}

    def forward(self, plan: dict[str, Any]) -> Shares:
        counts, size = plan["counts"], plan["size"]
        shares, had = (
            counts.new_empty(len(counts), len(self.contents.indptr) - 1),
            counts.new_zeros(self.items, size),
        )
        for places, share in zip(plan["groups"], shares.split(size), strict=True):
            had.view(-1).index_fill_(0, places, 1)
            share.copy_(self.contents(had).T[: len(share)])
            had.view(-1).index_fill_(0, places, 0)
        return Shares(shares, counts)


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
        self._dense: DenseShares | None = None

    def __call__(self, query: Query) -> Shares:
        had = query.all_items(relations := self._relations)
        values = (relations.bundle_item.pairs + relations.items) * max(len(had), COLUMN_GROUP // 2)
        if PATH_COST * self._item_paths[had.indices].sum() < values:
            return as_tensors(_with_holders(had, self._holders), self._device)
        self._dense = self._dense or DenseShares(relations).to(self._device)
        return self._dense(as_tensors(self._dense.plan(had), self._device))


def catalogue_shares(query: Query, relations: Relations, device: torch.device) -> Shares:
    return query.remembered("shares", lambda: relations.remembered(_CatalogueShares, device)(query))
