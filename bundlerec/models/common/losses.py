"""Ranking losses, summed over P pairs.

`scores` is [P, 1 + K]: each pair's positive, and then its negatives. `usable` [P, K] says which of those
exist.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from bundlerec.tensors.operations import widened


def _margins(scores: Tensor, usable: Tensor) -> Tensor:
    scores = widened(scores)
    return (scores[:, 1:] - scores[:, :1]).masked_fill(~usable, -torch.inf)


def bpr(scores: Tensor, usable: Tensor) -> Tensor:
    """Bayesian personalised ranking, averaged over a pair's negatives."""
    return F.softplus(_margins(scores, usable)).mean(1).sum()


def softmax(scores: Tensor, usable: Tensor) -> Tensor:
    """Cross-entropy of the positive among its negatives. With one negative it is BPR."""
    return F.pad(_margins(scores, usable), (1, 0)).logsumexp(1).sum()


RANKING_LOSSES = {"bpr": bpr, "softmax": softmax}
