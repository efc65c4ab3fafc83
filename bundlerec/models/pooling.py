"""Vectors for bundles and users as sums of their parts, and the catalogue's scores against a vector."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bundlerec.data.csr import Csr
from bundlerec.data.shop import Relations
from bundlerec.graph.adjacency import row_normalised
from bundlerec.graph.operator import SparseOperator
from bundlerec.models.base import Bags, Loss, Step
from bundlerec.models.layers import Dropout, unit_rows

# With fewer buyers a bundle's own vector could only memorise, so its items alone stand for it.
MIN_BUYERS = 2
# A lone number moves by one learning rate a step at most. Scaling it lets it keep up with the vectors.
SCALAR_GAIN = 30


def pooled(vectors: Tensor, bags: Bags) -> Tensor:
    """Each bag's sum over the square root of its size."""
    sums = F.embedding_bag(bags.indices, vectors, bags.indptr, mode="sum", include_last_offset=True)
    return sums * bags.indptr.diff().clamp(min=1).to(sums.dtype).rsqrt()[:, None]


def history_vectors(items: Tensor, bundles: Tensor, had_items: Bags, had_bundles: Bags) -> Tensor:
    return unit_rows(pooled(bundles, had_bundles) + pooled(items, had_items))


def expected_sales(sales: np.ndarray) -> np.ndarray:
    """One more than the sales so far, but for bundles sold once or never at most Good and Turing's estimate.

    Where every bundle is one of a kind, that says that one already sold will not sell again.
    """
    frequency = np.bincount(sales, minlength=3)[:3] + 1
    expected = sales + 1.0
    for count in (0, 1):
        expected[sales == count] = (count + 1) * min(1, frequency[count + 1] / frequency[count])
    return expected


class Shares(NamedTuple):
    """The share of a bundle's items that a user has, where it is not zero."""

    users: np.ndarray | Tensor
    bundles: np.ndarray | Tensor
    values: np.ndarray | Tensor


class Catalogue(nn.Module):
    """Builds bundle vectors and scores them: vector product + log popularity + a learned worth of overlap."""

    has_own_vector: Tensor
    training_prior: Tensor
    prior: Tensor

    def __init__(self, relations: Relations, own_dropout: float) -> None:
        super().__init__()
        self.pool = SparseOperator(row_normalised(relations.bundle_item, 0.5))
        self._item_shares = row_normalised(relations.bundle_item).T.tocsr().astype(np.float32)
        self.dropout = Dropout(own_dropout)
        self.overlap_weights = nn.Parameter(torch.zeros(2))
        sales = relations.bundle_user.lengths
        for name, values in {
            "has_own_vector": (sales >= MIN_BUYERS)[:, None],
            # A bundle that nobody has bought may just be new, so it is no negative.
            "training_prior": np.where(sales > 0, np.log1p(sales), -np.inf),
            "prior": np.log(expected_sales(sales)),
        }.items():
            self.register_buffer(
                name, torch.tensor(values, dtype=torch.get_default_dtype()), persistent=False
            )

    def vectors(self, items: Tensor, own: Tensor, step: Step | None = None) -> Tensor:
        return self.pool(items) + self.dropout(own * self.has_own_vector, step, "own", whole_rows=True)

    def shares(self, items: Csr) -> Shares:
        shares = (items.to_scipy() @ self._item_shares).tocoo()
        return Shares(shares.row, shares.col, shares.data)

    def scores(self, queries: Tensor, bundles: Tensor, shares: Shares, training: bool = False) -> Tensor:
        scores = torch.addmm(self.training_prior if training else self.prior, queries, bundles.T)
        linear, square = SCALAR_GAIN * self.overlap_weights
        worth = (linear + square * shares.values) * shares.values
        return scores.index_put_((shares.users, shares.bundles), worth, accumulate=True)

    def loss(self, queries: Tensor, bundles: Tensor, shares: Shares, seen: Bags, hidden: Bags) -> Loss:
        """Cross-entropy of the hidden bundles among those not in view."""
        scores = self.scores(queries, bundles, shares, training=True)
        scores[seen.rows, seen.indices] = torch.finfo(scores.dtype).min
        return Loss(-scores.log_softmax(1)[hidden.rows, hidden.indices].sum(), len(hidden.indices))
