"""Several heads as one scorer, whose re-ranker weighs their scores."""

from collections.abc import Mapping
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from bundlerec.data.interactions import Interactions
from bundlerec.ranking.features import RankingFeatures
from bundlerec.ranking.linear_mix import LinearMix
from bundlerec.ranking.query import Query
from bundlerec.ranking.scorer import Constraints, Scorer


class Ensemble(Scorer):
    """`weights` are those of a `LinearMix` that was fitted before. Without them the heads count equally."""

    reranker: LinearMix

    def __init__(
        self, heads: Mapping[str, Scorer], interactions: Interactions, weights: Tensor | None = None
    ) -> None:
        self.heads, self._counted = dict(heads), interactions.remembered(RankingFeatures)
        self.generates = any(head.generates for head in heads.values())
        self.reranker = LinearMix(
            [head.serves_unseen_users for head in heads.values()], interactions, weights
        )

    def _head_scores(self, query: Query) -> list[Tensor]:
        """[N, B] for each head: log probabilities against a uniform choice, so none has an offset of its
        own.
        """
        logs = (head.scores(query).log_softmax(1) for head in self.heads.values())
        return [scores.add_(np.log(scores.shape[1])) for scores in logs]

    def scores(self, query: Query) -> Tensor:
        return torch.stack(self._head_scores(query)).mean(0)

    def features(self, query: Query, candidates: Tensor | None) -> list[Tensor]:
        heads = self._head_scores(query)
        features = heads + query.remembered(self._counted, lambda: self._counted(query, heads[0].device))
        return features if candidates is None else [feature.gather(1, candidates) for feature in features]

    def vectors(self, kind: Literal["bundle", "item"]) -> Tensor:
        best = max(self.heads.values(), key=lambda head: head.serves_unseen_users)  # those have both kinds
        return best.vectors(kind)

    def knows(self, query: Query) -> np.ndarray:
        return np.any([head.knows(query) for head in self.heads.values()], 0)

    def compose(self, query: Query, constraints: Constraints, keys: np.ndarray) -> np.ndarray:
        for head in self.heads.values():
            if head.generates:
                return head.compose(query, constraints, keys)
        return super().compose(query, constraints, keys)
