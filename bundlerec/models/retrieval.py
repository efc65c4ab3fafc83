"""BRIDGE's retrieval: how like a generated bundle each existing bundle is, (10) to (14) and (17)."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bundlerec.data.csr import Csr
from bundlerec.data.relations import Relations
from bundlerec.models.base import Loss, as_tensors
from bundlerec.models.layers import unit_rows
from bundlerec.models.likelihood import Items, Softmax
from bundlerec.models.pooling import pooled


class Jaccard:
    def __init__(self, relations: Relations) -> None:
        self._item_bundle, self._sizes = relations.item_bundle.to_scipy(), relations.bundle_item.lengths

    def __call__(self, sets: Csr) -> np.ndarray:
        """(10), as sets by bundles. The caller keeps the sets few enough for that to fit."""
        shared = (sets.to_scipy() @ self._item_bundle).tocoo()
        shared.data /= sets.lengths[shared.row] + self._sizes[shared.col] - shared.data
        return shared.toarray()


class Similarity:
    def __init__(self, relations: Relations, unit_items: Tensor, alpha: float) -> None:
        self._jaccard, self._items, self._alpha = Jaccard(relations), unit_items, alpha
        self.bundles = self._direction(relations.bundle_item)

    def _direction(self, sets: Csr) -> Tensor:
        return unit_rows(pooled(self._items, as_tensors(sets, self._items.device)))

    def __call__(self, sets: Csr) -> Tensor:
        """(14)."""
        jaccard = torch.from_numpy(self._jaccard(sets)).to(self._items)
        return jaccard.addmm_(self._direction(sets), self.bundles.T, beta=self._alpha, alpha=1 - self._alpha)


def relaxed_ranking_loss(
    softmax: Softmax, unit_items: Tensor, compared: Items, usable: Tensor, size: float, alpha: float
) -> Loss:
    """(17). A decoded set has no gradient, so it is replaced by the items expected in `size` first draws.

    A row of `compared` is the positive bundle's items and then the negative's, in halves of equal width.
    """
    present = (compared.ids >= 0).unflatten(1, (2, -1))
    membership = 1 - (1 - softmax.first_chances(compared)) ** size
    shared = membership.view_as(present).sum(2)
    jaccard = shared / (size + present.sum(2) - shared).clamp(min=1)

    members = F.embedding(compared.ids.clamp(min=0), unit_items).unflatten(1, (2, -1))
    bundles = unit_rows((members * present[..., None]).sum(2))
    cosine = (unit_rows(softmax.first_mean(unit_items))[:, None] * bundles).sum(2)
    positive, negative = (alpha * jaccard + (1 - alpha) * cosine).unbind(1)
    return Loss((F.softplus(negative - positive) * usable).sum(), usable.sum())
