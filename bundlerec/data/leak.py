"""Whether the item histories give away the held-out bundles, and histories that cannot."""

from dataclasses import replace
from typing import Any

import numpy as np

from bundlerec.data.csr import Csr
from bundlerec.data.relations import Relations
from bundlerec.data.shop import Shop
from bundlerec.randomness import generator

SAMPLED_USERS = 5000
PRODUCTS_PER_CHUNK = 2**22
# A split is called leaky when this many held-out bundles are given away, at this many times the chance.
LEAKY_SHARE, LEAKY_TIMES_CHANCE = 0.1, 10


def _covered(relations: Relations, items: Csr) -> Csr:
    """For each row of items, the bundles that it holds whole."""
    holders, sizes = relations.item_bundle.to_scipy(), relations.bundle_item.lengths
    parts, size = [], max(1, PRODUCTS_PER_CHUNK // relations.bundles)
    for start in range(0, len(items), size):
        shared = items[start : start + size].to_scipy() @ holders
        shared.data = shared.data == sizes[shared.indices]
        shared.eliminate_zeros()
        parts.append(Csr.from_scipy(shared))
    return Csr.stack(parts)


def measure_leak(shop: Shop) -> dict[str, Any]:
    """The share of held-out pairs that the item history covers, and the same for random bundles.

    Bundles overlap, so a user's training bundles can cover a held-out one honestly. The verdict rests on
    the `unexplained` share, which they do not cover.
    """
    relations, held_out = shop.relations, shop.held_out["valid"] | shop.held_out["test"]
    if not held_out.pairs:
        return {"share": 0.0, "chance": 0.0, "unexplained": 0.0, "leaks": False}
    users = np.sort(generator("leak").permutation(np.flatnonzero(held_out.lengths))[:SAMPLED_USERS])
    train, answers, covered = (
        relations.user_bundle[users],
        held_out[users],
        _covered(relations, relations.user_item[users]),
    )
    rows = answers.row_ids()
    given_away = covered.contains(rows, answers.indices)
    explained = np.zeros_like(given_away)
    if given_away.any():
        suspects, places = np.unique(rows[given_away], return_inverse=True)
        honest = _covered(relations, train[suspects] @ relations.bundle_item)
        explained[given_away] = honest.contains(places, answers.indices[given_away])

    offered = covered.keep(~train.contains(covered.row_ids(), covered.indices))
    chance = float(
        np.average(offered.lengths / (train.columns - train.lengths).clip(min=1), weights=answers.lengths)
    )
    unexplained = float((given_away & ~explained).mean())
    return {
        "share": float(given_away.mean()),
        "chance": chance,
        "unexplained": unexplained,
        # Before a cut in time, having bought a bundle's items one by one is an honest sign.
        "leaks": shop.split.by != "time" and unexplained >= max(LEAKY_SHARE, LEAKY_TIMES_CHANCE * chance),
    }


def with_rebuilt_history(shop: Shop) -> Shop:
    """Each user's items become those of their training bundles, which owe nothing to the held-out pairs."""
    sales, contents = shop.relations.user_bundle, shop.relations.bundle_item
    return replace(shop, relations=Relations.build(sales, sales @ contents, contents), held_items={})
