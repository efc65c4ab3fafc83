"""Nearest neighbours: the bundles that share the most buyers with the user's own."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from bundlerec.models.baselines.heuristic import Heuristic, HeuristicScorer
from bundlerec.ranking.counts import Counts
from bundlerec.ranking.query import Query

# How far a neighbour's own sales are discounted. 0 is an association rule's confidence, and 0.5 the cosine.
POWERS = (0, 0.15, 0.3, 0.5, 0.7)


class ItemKnnScorer(HeuristicScorer):
    def __init__(self, counts: Counts, power: float | None = None) -> None:
        super().__init__(counts)
        power = np.float32(counts.settings["itemknn"] if power is None else power)  # type: ignore[assignment]
        self._of_own, self._of_other = counts.buyers ** (power - 1), counts.buyers**-power  # type: ignore[operator]

    @classmethod
    def variants(cls, counts: Counts) -> Iterator[tuple[dict[str, float], HeuristicScorer]]:
        return (({"itemknn": power}, cls(counts, power)) for power in POWERS)

    def scores(self, query: Query) -> Tensor:
        had = query.bundles.to_scipy()
        had.data = self._of_own[had.indices]
        found = had @ self.counts.by_buyers
        found.data *= self._of_other[found.indices]
        return torch.from_numpy(found.toarray())


class ItemKnn(Heuristic):
    Scorer = ItemKnnScorer
