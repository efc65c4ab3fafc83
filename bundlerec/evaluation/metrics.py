"""Recall and NDCG."""

import numpy as np

CUTOFFS = (1, 2, 20, 40, 80)
METRICS = tuple(f"{metric}@{k}" for metric in ("recall", "ndcg") for k in CUTOFFS)
DEPTH = max(CUTOFFS)
_DISCOUNTS = 1 / np.log2(np.arange(DEPTH) + 2)


def metrics_by_user(hits: np.ndarray, held_out: np.ndarray) -> np.ndarray:
    """Users by `METRICS`, from the hits at each rank and each user's number of held-out bundles."""
    ideal = _DISCOUNTS.cumsum()
    gains = hits * _DISCOUNTS[: hits.shape[1]]
    recall = [hits[:, :k].sum(1) / held_out for k in CUTOFFS]
    ndcg = [gains[:, :k].sum(1) / ideal[np.minimum(held_out, k) - 1] for k in CUTOFFS]
    return np.stack(recall + ndcg, 1)
