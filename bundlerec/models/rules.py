"""Rules that need no training. Every result is printed beside them."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from bundlerec.data.relations import Relations
from bundlerec.models.base import Model, ModelConfig
from bundlerec.models.overlap import CatalogueShares
from bundlerec.models.scoring import Query, Scorer


class PopularityScorer(Scorer):
    def __init__(self, relations: Relations) -> None:
        recent = relations.recent_sales
        self.sales = torch.from_numpy(relations.bundle_user.lengths if recent is None else recent).float()

    def scores(self, query: Query) -> Tensor:
        return self.sales.repeat(len(query.users), 1)


class OverlapScorer(Scorer):
    def __init__(self, relations: Relations) -> None:
        # Most bundles share no item with a user, and the best sellers among those make the strongest list.
        self._relations, self.tie_breaks = relations, PopularityScorer(relations).sales

    def scores(self, query: Query) -> Tensor:
        return self._relations.remembered(CatalogueShares, torch.device("cpu"))(query).share


RULES: dict[str, Callable[[Relations], Scorer]] = {"popularity": PopularityScorer, "overlap": OverlapScorer}


class Popularity(Model):
    """A bundle's number of buyers, weighted towards the latest where there are timestamps."""

    @classmethod
    def scorer(cls, config: ModelConfig, relations: Relations, tensors: Mapping[str, Tensor]) -> Scorer:
        return PopularityScorer(relations)


class Overlap(Model):
    """The share of a bundle's items that the user has, alone or in a bundle. Best sellers win its ties."""

    @classmethod
    def scorer(cls, config: ModelConfig, relations: Relations, tensors: Mapping[str, Tensor]) -> Scorer:
        return OverlapScorer(relations)
