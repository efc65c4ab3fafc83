"""Whether the item histories give away the held-out bundles, and histories that cannot."""

from dataclasses import replace
from typing import Any

import numpy as np

from bundlerec.data.csr import Csr
from bundlerec.data.dataset import Dataset
from bundlerec.data.interactions import Interactions
from bundlerec.randomness import generator

SAMPLED_USERS = 5000
PRODUCTS_PER_CHUNK = 2**22
# A split is called leaky when this many held-out bundles are given away, at this many times the chance.
LEAKY_SHARE, LEAKY_TIMES_CHANCE = 0.1, 10


def _covered(interactions: Interactions, items: Csr) -> Csr:
    """For each row of items, the bundles that it holds whole."""
    holders, sizes = interactions.item_bundle.to_scipy(), interactions.bundle_item.lengths
    parts, size = [], max(1, PRODUCTS_PER_CHUNK // interactions.bundles)
    for start in range(0, len(items), size):
        shared = items[start : start + size].to_scipy() @ holders
        shared.data = shared.data == sizes[shared.indices]
        shared.eliminate_zeros()
        parts.append(Csr.from_scipy(shared))
    return Csr.stack(parts)


def measure_leak(dataset: Dataset) -> dict[str, Any]:
    """The share of held-out pairs that the item history covers, and the same for random bundles.

    Bundles overlap, so a user's training bundles can cover a held-out one honestly. The verdict rests on
    the `unexplained` share, which they do not cover.
    """
    interactions, held_out = dataset.interactions, dataset.held_out["valid"] | dataset.held_out["test"]
    if not held_out.pairs:
        return {"share": 0.0, "chance": 0.0, "unexplained": 0.0, "leaks": False}
    users = np.sort(generator("leak").permutation(np.flatnonzero(held_out.lengths))[:SAMPLED_USERS])
    train, ground_truth, covered = (
        interactions.user_bundle[users],
        held_out[users],
        _covered(interactions, interactions.user_item[users]),
    )
    rows = ground_truth.row_ids()
    given_away = covered.contains(rows, ground_truth.indices)
    explained = np.zeros_like(given_away)
    if given_away.any():
        suspects, indices = np.unique(rows[given_away], return_inverse=True)
        honest = _covered(interactions, train[suspects] @ interactions.bundle_item)
        explained[given_away] = honest.contains(indices, ground_truth.indices[given_away])

    offered = covered.keep(~train.contains(covered.row_ids(), covered.indices))
    chance = float(
        np.average(
            offered.lengths / (train.columns - train.lengths).clip(min=1), weights=ground_truth.lengths
        )
    )
    unexplained = float((given_away & ~explained).mean())
    return {
        "share": float(given_away.mean()),
        "chance": chance,
        "unexplained": unexplained,
        # Before a cut in time, having bought a bundle's items one by one is an honest sign.
        "leaks": dataset.split.by != "time" and unexplained >= max(LEAKY_SHARE, LEAKY_TIMES_CHANCE * chance),
    }


def with_rebuilt_history(dataset: Dataset) -> Dataset:
    """Each user's items become those of their training bundles, which owe nothing to the held-out pairs."""
    sales, contents = dataset.interactions.user_bundle, dataset.interactions.bundle_item
    return replace(
        dataset,
        interactions=Interactions.build(sales, sales @ contents, contents),
        held_items={},
        events=None,
        features={},
    )
