"""The softmax over every bundle. A group of users gets its gradients while its scores are in the cache."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bundlerec.ranking.overlap import Columnwise, Shares, add_overlap
from bundlerec.tensors.operations import MASK_VALUE, widened


class Question(NamedTuple):
    """All that the loss needs and that takes no gradient. `prior` and `root_sizes` are [B, 1]."""

    masked: Columnwise
    hidden: Columnwise
    prior: Tensor
    root_sizes: Tensor
    shares: Iterator[Shares] | None


def _cross_entropy(scores: Tensor, hidden: Tensor, counts: Tensor) -> Tensor:
    """The summed loss of `scores` [B, users], which it replaces by their gradient.

    `hidden` are the flat indices of the right bundles, and `counts` [users] how many each user has.
    """
    flat = scores.sub_(scores.amax(0)).view(-1)
    wanted = flat.index_select(0, hidden)
    totals = scores.exp_().sum(0)
    scores.mul_(counts / totals)
    flat.index_add_(0, hidden, torch.full_like(wanted, -1))
    return (counts * totals.log()).sum() - wanted.sum()


def _overlap_gradient(errors: Tensor, shares: Shares, root_sizes: Tensor) -> Tensor:
    """[3], for the weights of `add_overlap`, from the scores' gradient [B, users], which it overwrites."""
    by_share, flat = errors.mul_(shares.share), errors.view(-1)
    cosine = root_sizes[:, 0].dot(widened(by_share.mv(shares.counts.clamp(min=1).rsqrt())))
    return torch.stack([flat.sum(), flat.dot(shares.share.view(-1)), cosine])


class _CatalogueLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, queries: Tensor, bundles: Tensor, weights: Any, question: Question) -> Tensor:
        masked, hidden, prior, root_sizes, shares = question
        padded = F.pad(queries, (0, 0, 0, hidden.lengths.numel() - len(queries)))
        loss, to_weights = prior.new_zeros(()), prior.new_zeros(3)
        to_queries, to_bundles = torch.empty_like(padded), torch.zeros_like(bundles)
        for n, share in enumerate(shares or [None] * len(hidden.indices)):
            group = slice(n * hidden.size, (n + 1) * hidden.size)
            scores = widened(bundles @ padded[group].T).add_(prior)
            if share is not None:
                add_overlap(scores, share, root_sizes, weights)
            scores.view(-1).index_fill_(0, masked.indices[n], MASK_VALUE)
            loss += _cross_entropy(scores, hidden.indices[n], hidden.lengths[n])
            if any(ctx.needs_input_grad):
                to_queries[group] = scores.T @ bundles
                to_bundles += scores @ padded[group]
                if share is not None:
                    to_weights += _overlap_gradient(scores, share, root_sizes)
        ctx.save_for_backward(to_queries[: len(queries)], to_bundles, None if weights is None else to_weights)
        return loss

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if part is None else part * gradient for part in ctx.saved_tensors), None


def catalogue_loss(queries: Tensor, bundles: Tensor, weights: Tensor | None, question: Question) -> Tensor:
    """The sum, over the hidden pairs, of the cross-entropy among the bundles that are not masked.

    Args:
        queries: [N, D].
        bundles: [B, D].
        weights: [3], of the overlap term, if there is one.
        question: The sets, laid out by groups of users.
    """
    return _CatalogueLoss.apply(queries, bundles, weights, question)
