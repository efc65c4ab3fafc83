"""Rules that need no training. Every result is printed beside them."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from bundlerec.data.relations import Relations
from bundlerec.models.base import Model, ModelConfig
from bundlerec.models.scoring import Query, Scorer


class PopularityScorer(Scorer):
    def __init__(self, relations: Relations) -> None:
        recent = relations.recent_sales
        self.sales = torch.from_numpy(relations.bundle_user.lengths if recent is None else recent).float()

    def scores(self, query: Query) -> Tensor:
        return self.sales.repeat(len(query.users), 1)


class OverlapScorer(Scorer):
    def __init__(self, relations: Relations) -> None:
        self._relations = relations
        self._item_bundle = relations.item_bundle.to_scipy()
        self._sizes = relations.bundle_item.lengths.clip(min=1).astype(np.float32)

    def scores(self, query: Query) -> Tensor:
        shared = (query.all_items(self._relations).to_scipy() @ self._item_bundle).toarray()
        shared /= self._sizes  # dividing last keeps equal shares exactly equal
        return torch.from_numpy(shared)


RULES: dict[str, Callable[[Relations], Scorer]] = {"popularity": PopularityScorer, "overlap": OverlapScorer}


class Popularity(Model):
    """A bundle's number of buyers, weighted towards the latest where there are timestamps."""

    @classmethod
    def scorer(cls, config: ModelConfig, relations: Relations, tensors: Mapping[str, Tensor]) -> Scorer:
        return PopularityScorer(relations)


class Overlap(Model):
    """The share of a bundle's items that the user has, alone or in a bundle."""

    @classmethod
    def scorer(cls, config: ModelConfig, relations: Relations, tensors: Mapping[str, Tensor]) -> Scorer:
        return OverlapScorer(relations)
