"""EASE (Steck, 2019), a linear model with a closed form, on the users' bundles and perhaps their items."""

from collections.abc import Iterator

import torch
from torch import Tensor

from bundlerec.models.baselines.heuristic import Heuristic, HeuristicScorer
from bundlerec.ranking.counts import Counts, EaseWeights
from bundlerec.ranking.query import Query

PENALTIES = (0.25, 1, 4, 10, 25, 60, 150, 400)
# The best penalty hardly depends on the bundles that sell least, and each try costs the cube of their number.
TUNED_BUNDLES = 1500


class EaseScorer(HeuristicScorer):
    def __init__(self, counts: Counts, weights: EaseWeights | None = None) -> None:
        super().__init__(counts)
        self._weights = counts.ease if weights is None else weights

    @classmethod
    def variants(cls, counts: Counts) -> Iterator[tuple[dict[str, float], HeuristicScorer]]:
        tried = {False: PENALTIES, True: PENALTIES[1::2]} if counts.has_items else {False: PENALTIES}
        for with_items, penalties in tried.items():
            gram = counts.gram(TUNED_BUNDLES, with_items)
            for penalty in penalties:
                yield {"ease": penalty, "ease items": with_items}, cls(counts, counts.ease_of(gram, penalty))

    def scores(self, query: Query) -> Tensor:
        of_bundles, of_items = self._weights
        found = query.bundles.to_scipy() @ of_bundles + query.items.to_scipy() @ of_items
        return torch.from_numpy(found.toarray())


class Ease(Heuristic):
    Scorer = EaseScorer
    ranks_by_ease = True
