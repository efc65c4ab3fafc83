"""Whether the item histories give away the held-out bundles, and histories that cannot."""

from dataclasses import replace
from typing import Any

import numpy as np

from bundlerec.data.csr import Csr
from bundlerec.data.shop import Relations, Shop
from bundlerec.randomness import generator

SAMPLED_USERS = 5000
PRODUCTS_PER_CHUNK = 2**22
# A split is called leaky when this many held-out bundles are given away, at this many times the chance.
LEAKY_SHARE, LEAKY_TIMES_CHANCE = 0.25, 10


def _covered(relations: Relations, users: np.ndarray) -> Csr:
    """For each user, the bundles whose items are all in their item history."""
    holders, sizes = relations.item_bundle.to_scipy(), relations.bundle_item.lengths
    parts, size = [], max(1, PRODUCTS_PER_CHUNK // relations.bundles)
    for start in range(0, len(users), size):
        shared = relations.user_item[users[start : start + size]].to_scipy() @ holders
        shared.data = shared.data == sizes[shared.indices]
        shared.eliminate_zeros()
        parts.append(Csr.from_scipy(shared))
    return Csr.stack(parts)


def measure_leak(shop: Shop) -> dict[str, Any]:
    """The share of held-out pairs that the item history covers, and the same for random bundles."""
    held_out, train = shop.held_out["valid"] | shop.held_out["test"], shop.relations.user_bundle
    users = np.sort(generator("leak").permutation(np.flatnonzero(held_out.lengths))[:SAMPLED_USERS])
    covered, answers = _covered(shop.relations, users), held_out[users]
    share = float(covered.contains(answers.row_ids(), answers.indices).mean())
    offered = covered.keep(~train.contains(users[covered.row_ids()], covered.indices))
    by_user = offered.lengths / (train.columns - train.lengths_of(users)).clip(min=1)
    chance = float(np.average(by_user, weights=answers.lengths))
    return {"share": share, "chance": chance, "leaks": share >= max(LEAKY_SHARE, LEAKY_TIMES_CHANCE * chance)}


def with_rebuilt_history(shop: Shop) -> Shop:
    """Each user's items become those of their training bundles, which owe nothing to the held-out pairs."""
    sales, contents = shop.relations.user_bundle, shop.relations.bundle_item
    return replace(shop, relations=Relations.build(sales, sales @ contents, contents))
