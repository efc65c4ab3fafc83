"""Ranking features: facts about a user and a bundle that need no training.

They matter most for a bundle that nobody has bought, which has no popularity and no vector of its own.
"""

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from bundlerec.data.interactions import Interactions
from bundlerec.graph.adjacency import reciprocal, row_normalised
from bundlerec.ranking.overlap import catalogue_shares
from bundlerec.ranking.query import Query

FEATURE_NAMES = (
    "rare items had alone",
    "cosine of all items had",
    "size",
    "popularity of items",
    "sales of related bundles",
)
# Brings the two overlaps to about the range of a log probability, so that one shrinkage suits all weights.
OVERLAP_SCALE = 10


def _related_sales(interactions: Interactions) -> np.ndarray:
    """Over a bundle's items, the mean log of how well the other sold bundles that hold the item sell."""
    contents, sales = interactions.bundle_item, interactions.bundle_user.lengths
    bundles, items = contents.row_ids(), contents.indices
    total, holders = (
        np.bincount(items, own, interactions.items)[items] - own
        for own in (sales[bundles], sales[bundles] > 0)
    )
    return np.bincount(bundles, np.log1p(total / holders.clip(min=1)), len(contents)) * reciprocal(
        contents.lengths
    )


class RankingFeatures:
    def __init__(self, interactions: Interactions) -> None:
        buyers, contents = interactions.item_user.lengths, interactions.bundle_item
        rarity = sp.diags_array(OVERLAP_SCALE * reciprocal(buyers.clip(min=1), 0.5))
        self._rare_holders = (rarity @ row_normalised(contents, 0.5).T).tocsr().astype(np.float32)
        self._interactions = interactions
        self._root_sizes = torch.from_numpy(OVERLAP_SCALE * np.sqrt(contents.lengths)).float()
        fixed = [
            np.log1p(contents.lengths),
            row_normalised(contents) @ np.log1p(buyers),
            _related_sales(interactions),
        ]
        self._of_bundles = torch.tensor(
            np.stack([values - values.mean() for values in fixed]), dtype=torch.float32
        )

    def __call__(self, query: Query, device: torch.device) -> list[Tensor]:
        """One [N, B] matrix for each of `FEATURE_NAMES`."""
        rare = torch.from_numpy((query.items.to_scipy() @ self._rare_holders).toarray()).to(device)
        share, counts = catalogue_shares(query, self._interactions, device)
        cosine = (share * self._root_sizes.to(device)).mul_(counts.clamp(min=1).rsqrt())
        return [rare, cosine, *(row.expand_as(rare) for row in self._of_bundles.to(device))]
