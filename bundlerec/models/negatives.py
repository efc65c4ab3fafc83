"""Negative bundles. Each draw follows from the seed, the step and the pair, whichever rank makes it."""

from typing import Literal

import numpy as np

from bundlerec.data.csr import Csr, offsets_of
from bundlerec.data.relations import Relations
from bundlerec.models.base import Step
from bundlerec.randomness import hashed, uniform

HardNegatives = Literal["both", "item", "bundle", "none"]
# A walk that keeps ending on the user's own bundles gives way to a uniform draw.
WALK_ATTEMPTS = 3


class OverlapWalk:
    """From rows of items to bundles, each in proportion to how many items it shares with the row."""

    def __init__(self, items: Csr, item_bundle: Csr) -> None:
        self._items, self._item_bundle = items.indices, item_bundle
        # Number every path row -> item -> bundle; a draw is one of its row's paths.
        self._item_starts = offsets_of(item_bundle.lengths_of(items.indices))
        self._row_starts = self._item_starts[items.indptr]

    def draw(self, rows: np.ndarray, chance: np.ndarray) -> np.ndarray:
        """-1 where the row overlaps no bundle."""
        first, paths = self._row_starts[rows], self._row_starts[rows + 1] - self._row_starts[rows]
        path = (first + (chance * paths).astype(np.int64))[paths > 0]
        entry = np.searchsorted(self._item_starts, path, side="right") - 1
        position = self._item_bundle.indptr[self._items[entry]] + path - self._item_starts[entry]
        bundles = np.full(len(rows), -1)
        bundles[paths > 0] = self._item_bundle.indices[position]
        return bundles


def draw_negatives(
    relations: Relations,
    users: np.ndarray,
    positives: np.ndarray,
    count: int,
    step: Step,
    hard: HardNegatives = "none",
    hard_share: float = 0.0,
) -> np.ndarray:
    """`count` bundles for each pair that its user did not have in training; -1 if they had every one.

    A share of them is hard: bundles that hold the user's items ("item"), bundles that overlap the
    positive ("bundle"), or half of each.
    """
    keys = hashed(step.seed, step.number, users[:, None], positives[:, None], np.arange(count))
    negatives = relations.user_bundle.draw_non_member(users[:, None], uniform(keys, "uniform"))

    starts = {"item": (relations.user_item, users), "bundle": (relations.bundle_item, positives)}
    kinds = [kind for kind in starts if hard in (kind, "both")]
    choice = uniform(keys, "kind") * len(kinds)
    for place, kind in enumerate(kinds):
        relation, owners = starts[kind]
        owners, owner_of_pair = np.unique(owners, return_inverse=True)
        walk = OverlapWalk(relation[owners], relations.item_bundle)
        pair, slot = np.nonzero((place * hard_share <= choice) & (choice < (place + 1) * hard_share))
        for attempt in range(WALK_ATTEMPTS):
            found = walk.draw(owner_of_pair[pair], uniform(keys[pair, slot], attempt))
            good = (found >= 0) & ~relations.user_bundle.contains(users[pair], found)
            negatives[pair[good], slot[good]] = found[good]
            pair, slot = pair[~good], slot[~good]
    return negatives
