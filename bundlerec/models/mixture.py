"""A weighted sum of several heads' scores. `evaluation/mixing.py` fits the weights."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from bundlerec.data.shop import Relations
from bundlerec.models.scoring import Query, Scorer, Wishes

MIX = "mix"  # its name among a model's tensors


class Mixture(Scorer):
    """`weights[user kind, bundle kind]` has one weight for each head, and then an offset.

    Kind 0 is a user seen in training, or a bundle bought in it; kind 1 is any other. Heads differ in what
    they know of those, so each has a mix of its own.
    """

    def __init__(
        self, heads: Mapping[str, Scorer], relations: Relations, weights: Tensor | None = None
    ) -> None:
        self.heads, self.relations = dict(heads), relations
        self.bundle_kinds = torch.from_numpy(relations.bundle_user.lengths == 0).long()
        even = torch.tensor([*[1 / len(heads)] * len(heads), 0]).repeat(2, 2, 1)
        self.weights = even if weights is None else weights

    def head_scores(self, query: Query) -> list[Tensor]:
        """As log chances, so that no head's scores carry an offset that differs from user to user."""
        return [head.scores(query).log_softmax(1) for head in self.heads.values()]

    def scores(self, query: Query) -> Tensor:
        heads = self.head_scores(query)
        unseen = ~self.relations.has_history(query.users)
        by_bundle = self.weights.to(heads[0])[:, self.bundle_kinds].permute(2, 0, 1).contiguous()
        by_bundle = by_bundle[:, torch.from_numpy(unseen).long() if unseen.any() else slice(1)]
        mixed = torch.addcmul(by_bundle[-1], heads[0], by_bundle[0])
        for scores, weights in zip(heads[1:], by_bundle[1:-1], strict=True):
            mixed.addcmul_(scores, weights)
        return mixed

    def knows(self, query: Query) -> np.ndarray:
        return np.any([head.knows(query) for head in self.heads.values()], 0)

    def compose(self, query: Query, wishes: Wishes, keys: np.ndarray) -> np.ndarray:
        for head in self.heads.values():
            if head.generates:
                return head.compose(query, wishes, keys)
        return super().compose(query, wishes, keys)
