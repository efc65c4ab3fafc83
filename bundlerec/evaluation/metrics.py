"""Recall and NDCG."""

from collections.abc import Sequence

import numpy as np


def metric_names(cutoffs: Sequence[int]) -> list[str]:
    return [f"{metric}@{k}" for metric in ("recall", "ndcg") for k in cutoffs]


def metrics_by_user(hits: np.ndarray, held_out: np.ndarray, cutoffs: Sequence[int]) -> np.ndarray:
    """[N, metrics] in the order of `metric_names`, from `hits` [N, ranks] and each user's number held out."""
    discounts = 1 / np.log2(np.arange(max(*cutoffs, hits.shape[1])) + 2)
    gains, ideal = hits * discounts[: hits.shape[1]], discounts.cumsum()
    recall = [hits[:, :k].sum(1) / held_out for k in cutoffs]
    ndcg = [gains[:, :k].sum(1) / ideal[np.minimum(held_out, k) - 1] for k in cutoffs]
    return np.stack(recall + ndcg, 1)
