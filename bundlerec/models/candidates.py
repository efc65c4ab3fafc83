"""The items or bundles of a step's softmax: all of a small catalogue, or a sample of a large one."""

import logging
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import Field, PositiveInt

from bundlerec.models.base import Step
from bundlerec.randomness import generator
from bundlerec.settings import Settings

log = logging.getLogger(__name__)

SAMPLED_ABOVE = 2048


class SoftmaxSettings(Settings):
    softmax: Literal["auto", "full", "sampled"] = Field(
        "auto", description=f"over items; auto samples above {SAMPLED_ABOVE}"
    )
    softmax_samples: PositiveInt = Field(512, description="items drawn for a sampled softmax")

    def item_sampler(self, prior: np.ndarray) -> "CandidateSampler":
        sampled = self.softmax == "sampled" or (self.softmax == "auto" and len(prior) > SAMPLED_ABOVE)
        return CandidateSampler("items", prior, self.softmax_samples if sampled else None)


class Candidates(NamedTuple):
    """Sorted ids that stand for the catalogue, and the log of how many times each counts."""

    ids: Any
    log_counts: Any


def log_prior(counts: np.ndarray) -> np.ndarray:
    """Chances in proportion to `counts`, with a tenth spread evenly."""
    smoothed = counts + max(counts.mean(), 1e-9) / 9
    return np.log(smoothed / smoothed.sum())


class CandidateSampler:
    """Draws ids by their prior Q. Weighting each by 1 / Q makes the sum of exponentials unbiased."""

    def __init__(self, kind: str, prior: np.ndarray, samples: int | None) -> None:
        self._kind, self.prior, self._samples = kind, prior, samples
        self._cumulative = np.exp(prior).cumsum()
        log.info("the softmax over %s is %s", kind, f"sampled, {samples} a step" if samples else "full")

    def draw(self, step: Step) -> Candidates:
        if not (samples := self._samples):
            return Candidates(np.arange(len(self.prior)), np.zeros(len(self.prior), np.float32))
        # One draw from each of as many equal slices of the distribution, which lowers the variance.
        chances = (
            np.arange(samples) + generator(step.seed, step.number, self._kind).random(samples)
        ) / samples
        ids, times = np.unique(
            np.searchsorted(self._cumulative, chances * self._cumulative[-1]), return_counts=True
        )
        return Candidates(ids, (np.log(times / samples) - self.prior[ids]).astype(np.float32))
