"""A trained `pooled`, which ranks bundles from a history alone."""

from collections.abc import Mapping
from functools import cached_property
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from bundlerec.data.interactions import Interactions
from bundlerec.models.common.exported import restored
from bundlerec.models.common.tower import History, Tower
from bundlerec.models.pooled.config import PooledConfig
from bundlerec.ranking.query import Query
from bundlerec.ranking.scorer import Scorer


class PooledScorer(Scorer):
    def __init__(
        self, config: PooledConfig, interactions: Interactions, tensors: Mapping[str, Tensor]
    ) -> None:
        self._items = tensors["items"]
        self._tower = restored(lambda: Tower(interactions, config, False), tensors, "tower")
        self._bundles = self._tower.with_new_bundles(self._items, tensors["bundles"])

    def users(self, query: Query) -> Tensor:
        """The unit vectors [N, D] of the query's users."""
        history = History.of(query.items, query.bundles, self._items.device)
        return self._tower.users(self._items, self._bundles, history)

    def scores(self, query: Query) -> Tensor:
        return self._tower.scores(self.users(query), self._bundles, query)

    def vectors(self, kind: Literal["bundle", "item"]) -> Tensor:
        return self._bundles if kind == "bundle" else self._items

    @cached_property
    def _bundles_and_prior(self) -> Tensor:
        return torch.cat([self._bundles, self._tower.prior[:, None]], 1)

    def factors(self, query: Query) -> tuple[Tensor, Tensor]:
        if self._tower.settings.overlap:
            return super().factors(query)
        return F.pad(self._tower.sharpened(self.users(query)), (0, 1), value=1), self._bundles_and_prior
