"""The bundles whose items a user has already. Every result is printed beside them."""

from collections.abc import Mapping

from torch import Tensor

from bundlerec.data.interactions import Interactions
from bundlerec.models.base import Model, ModelConfig
from bundlerec.ranking.catalogue import sales_of
from bundlerec.ranking.overlap import CatalogueShares
from bundlerec.ranking.query import Query
from bundlerec.ranking.scorer import Scorer
from bundlerec.tensors.operations import CPU


class OverlapScorer(Scorer):
    def __init__(self, interactions: Interactions) -> None:
        # Most bundles share no item with a user, and the best sellers among those make the strongest list.
        self._interactions, self.tie_breaks = interactions, sales_of(interactions)

    def scores(self, query: Query) -> Tensor:
        return self._interactions.remembered(CatalogueShares, CPU)(query).share


class Overlap(Model):
    """The share of a bundle's items that the user has, alone or in a bundle. Best sellers win its ties."""

    @classmethod
    def scorer(cls, config: ModelConfig, relations: Interactions, tensors: Mapping[str, Tensor]) -> Scorer:
        return OverlapScorer(relations)
