"""BRIDGE's retrieval: how like a generated bundle each existing bundle is (Eq. 10 to 14, and 17)."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bundlerec.data.csr import Csr
from bundlerec.data.interactions import Interactions
from bundlerec.models.base import Loss
from bundlerec.models.bridge.likelihood import Items, Softmax
from bundlerec.models.common.layers import unit_rows
from bundlerec.models.common.tower import pooled
from bundlerec.tensors.operations import as_tensors


class Jaccard:
    def __init__(self, interactions: Interactions) -> None:
        self._item_bundle, self._sizes = interactions.item_bundle.to_scipy(), interactions.bundle_item.lengths

    def __call__(self, sets: Csr) -> np.ndarray:
        """[N, B]: the Jaccard similarity of N sets of items to every bundle (Eq. 10)."""
        shared = (sets.to_scipy() @ self._item_bundle).tocoo()
        shared.data /= sets.lengths[shared.row] + self._sizes[shared.col] - shared.data
        return shared.toarray()


class Similarity:
    def __init__(self, interactions: Interactions, unit_items: Tensor, alpha: float) -> None:
        self._jaccard, self._items, self._alpha = Jaccard(interactions), unit_items, alpha
        self.bundles = self._direction(interactions.bundle_item)

    def _direction(self, sets: Csr) -> Tensor:
        """[N, D]: the unit vector of each set's items."""
        return unit_rows(pooled(self._items, as_tensors(sets, self._items.device)))

    def __call__(self, sets: Csr) -> Tensor:
        """[N, B]: `alpha` times the Jaccard similarity, and the rest times the cosine (Eq. 14)."""
        jaccard = torch.from_numpy(self._jaccard(sets)).to(self._items)
        return jaccard.addmm_(self._direction(sets), self.bundles.T, beta=self._alpha, alpha=1 - self._alpha)


def relaxed_ranking_loss(
    softmax: Softmax, unit_items: Tensor, compared: Items, usable: Tensor, size: float, alpha: float
) -> Loss:
    """The ranking loss (Eq. 17). A decoded set has no gradient, so the items expected in it stand in.

    Args:
        softmax: The decoder's distribution.
        unit_items: [I, D].
        compared: [N, 2W]: the positive bundle's items, and then the negative's.
        usable: [N], whether both exist.
        size: How many first draws the expected set has.
        alpha: The weight of Jaccard against cosine.
    """
    present = (compared.ids >= 0).unflatten(1, (2, -1))
    membership = 1 - (1 - softmax.first_probabilities(compared)) ** size
    shared = membership.view_as(present).sum(2)
    jaccard = shared / (size + present.sum(2) - shared).clamp(min=1)

    members = F.embedding(compared.ids.clamp(min=0), unit_items).unflatten(1, (2, -1))
    bundles = unit_rows((members * present[..., None]).sum(2))
    cosine = (unit_rows(softmax.first_mean(unit_items))[:, None] * bundles).sum(2)
    positive, negative = (alpha * jaccard + (1 - alpha) * cosine).unbind(1)
    return Loss((F.softplus(negative - positive) * usable).sum(), usable.sum())
