"""The best sellers. Every result is printed beside them."""

from collections.abc import Mapping

from torch import Tensor

from bundlerec.data.interactions import Interactions
from bundlerec.models.base import Model, ModelConfig
from bundlerec.ranking.catalogue import sales_of
from bundlerec.ranking.query import Query
from bundlerec.ranking.scorer import Scorer


class PopularityScorer(Scorer):
    def __init__(self, interactions: Interactions) -> None:
        self.same_for_everyone = sales_of(interactions)

    def scores(self, query: Query) -> Tensor:
        return self.same_for_everyone.repeat(len(query.users), 1)  # type: ignore[union-attr]


class Popularity(Model):
    """A bundle's number of buyers, weighted towards the latest where there are timestamps."""

    @classmethod
    def scorer(cls, config: ModelConfig, relations: Interactions, tensors: Mapping[str, Tensor]) -> Scorer:
        return PopularityScorer(relations)
