"""The bundles that a user has bought most, and then the best sellers."""

from collections.abc import Iterator

import torch
from torch import Tensor

from bundlerec.data.order_log import HISTORY_CHANNELS
from bundlerec.models.baselines.heuristic import Heuristic, HeuristicScorer
from bundlerec.ranking.counts import Counts
from bundlerec.ranking.query import Query


class BuyAgainScorer(HeuristicScorer):
    """Its setting is how the user's own counts fade: one of `HISTORY_CHANNELS`."""

    def __init__(self, counts: Counts, channel: int | None = None) -> None:
        super().__init__(counts)
        self._channel = int(counts.settings["buy_again"]) if channel is None else channel
        if counts.interactions.masking != "nothing":  # what a user has may not be offered
            self.same_for_everyone = self.tie_breaks

    @classmethod
    def variants(cls, counts: Counts) -> Iterator[tuple[dict[str, float], HeuristicScorer]]:
        matters = counts.interactions.masking == "nothing"
        return (
            ({"buy_again": channel}, cls(counts, channel))
            for channel in range(len(HISTORY_CHANNELS) - 1)
            if matters
        )

    def scores(self, query: Query) -> Tensor:
        had = query.bundles.to_scipy()
        if self.counts.interactions.timed:
            had = had + had.multiply(
                query.histories(self.counts.interactions, "bundle").weighted(self._channel).to_scipy()
            )
        return torch.from_numpy(had.toarray())


class BuyAgain(Heuristic):
    Scorer = BuyAgainScorer
