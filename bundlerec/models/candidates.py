"""The items of a step's softmax: all of a small catalogue, or a sample of a large one."""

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


class Candidates(NamedTuple):
    """Sorted items that stand for the catalogue, and the log of how many times each counts."""

    ids: Any
    log_counts: Any


def log_prior(counts: np.ndarray) -> np.ndarray:
    """Chances in proportion to `counts`, with a tenth spread evenly."""
    smoothed = counts + max(counts.mean(), 1e-9) / 9
    return np.log(smoothed / smoothed.sum())


class CandidateSampler:
    """Draws items by their prior Q. Weighting each by 1 / Q makes the sum of exponentials unbiased."""

    def __init__(self, prior: np.ndarray, settings: SoftmaxSettings) -> None:
        self._prior, self._cumulative = prior, np.exp(prior).cumsum()
        sampled = settings.softmax == "sampled" or (settings.softmax == "auto" and len(prior) > SAMPLED_ABOVE)
        self._samples = settings.softmax_samples if sampled else 0
        log.info("the softmax over items is %s", f"sampled, {self._samples} a step" if sampled else "full")

    def draw(self, step: Step) -> Candidates:
        if not (samples := self._samples):
            return Candidates(np.arange(len(self._prior)), np.zeros(len(self._prior), np.float32))
        # One draw from each of as many equal slices of the distribution, which lowers the variance.
        chances = (np.arange(samples) + generator(step.seed, step.number, "items").random(samples)) / samples
        ids, times = np.unique(
            np.searchsorted(self._cumulative, chances * self._cumulative[-1]), return_counts=True
        )
        return Candidates(ids, (np.log(times / samples) - self._prior[ids]).astype(np.float32))
