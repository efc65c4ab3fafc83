"""The sampled softmax: drawing the ids that stand for a large catalogue, and the loss against them."""

import logging
from typing import Any, Literal, NamedTuple

import numpy as np
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor

from bundlerec.models.base import Loss, Step
from bundlerec.models.common.layers import log_sum_exp
from bundlerec.randomness import generator
from bundlerec.settings import Settings
from bundlerec.tensors.operations import rows_at, widened

log = logging.getLogger(__name__)

SAMPLED_ABOVE = 2048


class SoftmaxSettings(Settings):
    softmax: Literal["auto", "full", "sampled"] = Field(
        "auto", description=f"over items; auto samples above {SAMPLED_ABOVE}"
    )
    softmax_samples: PositiveInt = Field(512, description="items drawn for a sampled softmax")

    def item_sampler(self, prior: np.ndarray) -> "SoftmaxSampler":
        sampled = self.softmax == "sampled" or (self.softmax == "auto" and len(prior) > SAMPLED_ABOVE)
        return SoftmaxSampler("items", prior, self.softmax_samples if sampled else None)


class SoftmaxSample(NamedTuple):
    """Sorted ids that stand for the catalogue, and the log of how many times each counts."""

    ids: Any
    log_counts: Any


def log_prior(counts: np.ndarray) -> np.ndarray:
    """Log probabilities in proportion to `counts`, with a tenth shared evenly."""
    smoothed = counts + max(counts.mean(), 1e-9) / 9
    return np.log(smoothed / smoothed.sum())


class SoftmaxSampler:
    """Draws ids by their prior Q. Weighting each by 1 / Q makes the sum of exponentials unbiased."""

    def __init__(self, kind: str, prior: np.ndarray, samples: int | None) -> None:
        self._kind, self.prior, self._samples = kind, prior, samples
        self._cumulative = np.exp(prior).cumsum()
        log.info("the softmax over %s is %s", kind, f"sampled, {samples} a step" if samples else "full")

    def draw(self, step: Step) -> SoftmaxSample:
        if not (samples := self._samples):
            return SoftmaxSample(np.arange(len(self.prior)), np.zeros(len(self.prior), np.float32))
        # One draw from each of as many equal slices of the distribution, which lowers the variance.
        draws = (np.arange(samples) + generator(step.seed, step.number, self._kind).random(samples)) / samples
        ids, times = np.unique(
            np.searchsorted(self._cumulative, draws * self._cumulative[-1]), return_counts=True
        )
        return SoftmaxSample(ids, (np.log(times / samples) - self.prior[ids]).astype(np.float32))


def sampled_logits(queries: Tensor, vectors: Tensor, log_weights: Tensor) -> Tensor:
    """The logits of the sample that stands for the rest of the catalogue.

    Args:
        queries: [..., D].
        vectors: [S, D], of the ids drawn.
        log_weights: Broadcasts to [..., S]. Each id's log prior, plus the log of how many times it counts.

    Returns:
        [..., S], in full precision.
    """
    return widened(queries @ vectors.T).add_(log_weights)


def sampled_softmax_loss(
    positives: Tensor,
    sample: Tensor,
    owners: Tensor | None = None,
    rivals: bool = False,
    weights: Tensor | None = None,
) -> Loss:
    """Cross-entropy of each positive against its query's sample.

    Args:
        positives: [P] logits.
        sample: [Q, S], from `sampled_logits`.
        owners: [P], the query of each positive. None if each query has one, in order.
        rivals: Whether a query's other positives are in the softmax too.
        weights: [P], with `rivals`: how much each counts. One of weight 0 is only a rival.
    """
    log_rest = log_sum_exp(sample)[:, 0]
    if not rivals or owners is None:
        return Loss(F.softplus(rows_at(log_rest, owners) - positives).sum(), len(positives))
    peak = log_rest.detach().scatter_reduce(0, owners, positives.detach(), "amax")
    log_total = (log_rest - peak).exp().index_add(0, owners, (positives - peak[owners]).exp()).log() + peak
    losses = log_total.index_select(0, owners) - positives
    return Loss((losses if weights is None else losses * weights).sum(), len(positives))
