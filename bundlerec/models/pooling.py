"""Bundles and users as sums of their parts, and the scores of the catalogue for a history."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from bundlerec.data.shop import Relations
from bundlerec.graph.adjacency import row_normalised
from bundlerec.graph.operator import CsrMatrix, SparseOperator
from bundlerec.models.base import Bags, Loss, Step
from bundlerec.models.layers import Dropout, constant, unit_rows
from bundlerec.settings import Settings

# With fewer buyers a bundle's own vector could only memorise, so its items alone stand for it.
MIN_BUYERS = 2
# Under Adam a lone number moves by about one learning rate a step. These gains let it keep up.
SCALE_GAIN, OVERLAP_GAIN = 10, 200
INITIAL_ITEM_WEIGHT = 2.0
# Overlap takes users in whole groups of columns, for which the lookup's vector kernels are quickest.
VALUES_PER_CHUNK, COLUMN_GROUP = 2**21, 64


class PoolingSettings(Settings):
    hide_share: float = Field(0.6, ge=0, le=1, description="of a user's bundles, hidden and predicted")
    hide_items: float = Field(1.0, ge=0, le=1, description="chance that they take their items with them")
    own_dropout: float = Field(0.5, ge=0, lt=1, description="share of bundles whose own vector is dropped")
    overlap: bool = Field(True, description="learn what it is worth to have a bundle's items already")


class History(NamedTuple):
    """A pair of `Csr` in a plan, and of `Bags` on a device."""

    items: Any
    bundles: Any


def pooled(vectors: Tensor, bags: Bags) -> Tensor:
    """Each bag's sum over the square root of its size."""
    sums = F.embedding_bag(bags.indices, vectors, bags.indptr, mode="sum", include_last_offset=True)
    return sums * bags.indptr.diff().clamp(min=1).to(sums.dtype).rsqrt()[:, None]


def expected_sales(sales: np.ndarray) -> np.ndarray:
    """One more than the sales so far, but for bundles sold once or never at most Good and Turing's estimate.

    Where every bundle is one of a kind, that says that one already sold will not sell again.
    """
    frequency = np.bincount(sales, minlength=3)[:3] + 1
    expected = sales + 1.0
    for count in (0, 1):
        expected[sales == count] = (count + 1) * min(1, frequency[count + 1] / frequency[count])
    return expected


class Overlap(nn.Module):
    """A learned function of how many of a bundle's items a user has, alone or in other bundles."""

    def __init__(self, relations: Relations) -> None:
        super().__init__()
        self.holders = CsrMatrix(relations.item_bundle.to_scipy())
        self.shares = CsrMatrix(row_normalised(relations.bundle_item))
        self.root_sizes = constant(np.sqrt(relations.bundle_item.lengths))
        self.weights = nn.Parameter(torch.zeros(3))

    def features(self, history: History) -> Tensor:
        """Three matrices of users by bundles: the share of the bundle had, its square, and the cosine."""
        users, items, bundles = (
            len(history.items.indptr) - 1,
            len(self.holders.indptr) - 1,
            len(self.root_sizes),
        )
        share, square, cosine = features = self.root_sizes.new_empty(3, users, bundles)
        counts, one = share.new_empty(users, 1), share.new_ones(())
        # A few users at a time, as columns, so that the items-by-users matrix stays in the cache.
        size = COLUMN_GROUP * max(1, VALUES_PER_CHUNK // items // COLUMN_GROUP)
        for first in range(0, users, size):
            last = min(first + size, users)
            alone, bought = (bags.entries(first, last)[::-1] for bags in history)
            had = self.holders(share.new_zeros(bundles, last - first).index_put_(bought, one))
            had.index_put_(alone, one).clamp_(max=1)
            share[first:last], counts[first:last, 0] = self.shares(had).T, had.sum(0)
        torch.mul(share, share, out=square)
        torch.mul(share, self.root_sizes, out=cosine).mul_(counts.clamp(min=1).rsqrt())
        return features

    def forward(self, history: History) -> Tensor:
        features = self.features(history)
        return torch.mv(features.flatten(1).T, OVERLAP_GAIN * self.weights).view_as(features[0])


class Catalogue(nn.Module):
    """Score = query . bundle / temperature + log popularity + overlap."""

    def __init__(self, relations: Relations, settings: PoolingSettings) -> None:
        super().__init__()
        self.pool = SparseOperator(row_normalised(relations.bundle_item, 0.5))
        self.dropout = Dropout(settings.own_dropout)
        self.overlap = Overlap(relations) if settings.overlap else None
        self.log_scales = nn.Parameter(torch.zeros(2))  # of the query, and of a history's items
        sales = relations.bundle_user.lengths
        self.has_own_vector = constant((sales >= MIN_BUYERS)[:, None])
        # A bundle that nobody has bought may just be new, so it is no negative.
        self.training_prior = constant(np.where(sales > 0, np.log1p(sales), -np.inf))
        self.prior = constant(np.log(expected_sales(sales)))

    def bundles(self, rows: Mapping[str, Tensor], step: Step | None = None) -> Tensor:
        own = self.dropout(self.has_own_vector, step, "own") * rows["bundles"]
        return self.pool(rows["items"]) + own

    def users(self, items: Tensor, bundles: Tensor, history: History) -> Tensor:
        item_weight = INITIAL_ITEM_WEIGHT * (SCALE_GAIN * self.log_scales[1]).exp()
        return unit_rows(pooled(bundles, history.bundles) + item_weight * pooled(items, history.items))

    def sharpened(self, queries: Tensor) -> Tensor:
        return queries * (SCALE_GAIN * self.log_scales[0]).exp()

    def scores(self, queries: Tensor, bundles: Tensor, history: History, training: bool = False) -> Tensor:
        """`queries` have unit length."""
        scores = torch.addmm(
            self.training_prior if training else self.prior, self.sharpened(queries), bundles.T
        )
        return scores if self.overlap is None else scores.add_(self.overlap(history))

    def loss(self, queries: Tensor, bundles: Tensor, history: History, hidden: Bags) -> Loss:
        """Cross-entropy of the hidden bundles among those not in view."""
        scores = self.scores(queries, bundles, history, training=True)
        scores[history.bundles.rows, history.bundles.indices] = torch.finfo(scores.dtype).min
        return Loss(-scores.log_softmax(1)[hidden.rows, hidden.indices].sum(), len(hidden.indices))
