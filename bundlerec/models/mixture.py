"""A weighted sum of several heads' scores. `evaluation/mixing.py` fits the weights."""

from collections.abc import Mapping
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from bundlerec.data.relations import Relations
from bundlerec.models.hints import HINTS, Hints
from bundlerec.models.scoring import Query, Scorer, Wishes

MIX = "mix"  # its name among a model's tensors


def even_mix(usable: list[bool]) -> Tensor:
    return torch.tensor([*(use / max(sum(usable), 1) for use in usable), *[0.0] * (len(HINTS) + 1)])


class Mixture(Scorer):
    """`weights[user kind, bundle kind]` has one weight for each head, one for each hint, and an offset.

    Kind 0 is a user seen in training, or a bundle bought in it; kind 1 is any other. Heads differ in what
    they know of those, so each has a mix of its own.
    """

    def __init__(
        self, heads: Mapping[str, Scorer], relations: Relations, weights: Tensor | None = None
    ) -> None:
        self.heads, self.relations = dict(heads), relations
        self.bundle_kinds = torch.from_numpy(relations.never_bought).long()
        self.generates = any(head.generates for head in heads.values())
        self._hints = relations.remembered(Hints)
        self.weights = even_mix([True] * len(heads)).repeat(2, 2, 1) if weights is None else weights

    def features(self, query: Query) -> list[Tensor]:
        """The heads' scores are logs of times chance, so that none has an offset of its own for a user."""
        heads = [
            head.scores(query).log_softmax(1).add_(np.log(self.relations.bundles))
            for head in self.heads.values()
        ]
        return heads + query.remembered(self._hints, lambda: self._hints(query, heads[0].device))

    def scores(self, query: Query) -> Tensor:
        features = self.features(query)
        unseen = ~self.relations.has_history(query.users)
        by_bundle = self.weights.to(features[0])[:, self.bundle_kinds].permute(2, 0, 1).contiguous()
        by_bundle = by_bundle[:, torch.from_numpy(unseen).long() if unseen.any() else slice(1)]
        mixed = torch.addcmul(by_bundle[-1], features[0], by_bundle[0])
        for scores, weights in zip(features[1:], by_bundle[1:-1], strict=True):
            mixed.addcmul_(scores, weights)
        return mixed

    def vectors(self, kind: Literal["bundle", "item"]) -> Tensor:
        best = max(self.heads.values(), key=lambda head: head.serves_unseen_users)  # those have both kinds
        return best.vectors(kind)

    def knows(self, query: Query) -> np.ndarray:
        return np.any([head.knows(query) for head in self.heads.values()], 0)

    def compose(self, query: Query, wishes: Wishes, keys: np.ndarray) -> np.ndarray:
        for head in self.heads.values():
            if head.generates:
                return head.compose(query, wishes, keys)
        return super().compose(query, wishes, keys)
