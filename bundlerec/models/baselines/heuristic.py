"""What the baselines that need no training share. They stand beside every result."""

from collections.abc import Iterator, Mapping
from typing import ClassVar

from torch import Tensor

from bundlerec.data.interactions import Interactions
from bundlerec.models.base import Model, ModelConfig
from bundlerec.ranking.catalogue import sales_of
from bundlerec.ranking.counts import Counts
from bundlerec.ranking.scorer import Scorer


class HeuristicScorer(Scorer):
    def __init__(self, counts: Counts) -> None:
        # Most bundles score nothing for a user, and the best sellers among those make the strongest list.
        self.counts, self.tie_breaks = counts, sales_of(counts.interactions)

    @classmethod
    def variants(cls, counts: Counts) -> Iterator[tuple[dict[str, float], "HeuristicScorer"]]:
        """The values of its `Counts.settings` among which validation chooses, each with its scorer."""
        return iter(())


class Heuristic(Model):
    Scorer: ClassVar[type[HeuristicScorer]]

    @classmethod
    def scorer(
        cls, config: ModelConfig, relations: Interactions, tensors: Mapping[str, Tensor]
    ) -> HeuristicScorer:
        return cls.Scorer(Counts(relations, tensors))
