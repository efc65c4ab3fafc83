"""Which pairs a split asks for, from what is known by then, and whether that can judge a model."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bundlerec.data.csr import Csr
from bundlerec.data.dataset import HELD_OUT, Dataset
from bundlerec.data.interactions import Interactions
from bundlerec.models.orders.item_scorer import item_catalogue
from bundlerec.protocol import CUTOFFS, MIN_RETURNING_USERS, EvaluationConfig
from bundlerec.randomness import generator
from bundlerec.ranking.catalogue import Catalogue
from bundlerec.ranking.query import Query


class Carts(NamedTuple):
    """For each held-out order: its customer or -1, and the items in view."""

    users: np.ndarray
    shown: Csr
    repeats: bool  # whether items that the customer has had may be offered


class Task(NamedTuple):
    """What is known as of a time, the user-bundle pairs that came after it, and the ranks to measure at."""

    interactions: Interactions
    ground_truth: Csr
    cutoffs: Sequence[int] = CUTOFFS
    carts: Carts | None = None  # if the ground truth is of items, and its rows are orders

    def query(self, rows: np.ndarray) -> Query:
        if self.carts is None:
            return Query.for_users(rows, self.interactions)
        return Query.for_users(self.carts.users[rows], self.interactions, self.carts.shown[rows])

    def catalogue(self) -> Catalogue:
        if self.carts is None:
            return Catalogue.of_bundles(self.interactions)
        return item_catalogue(self.interactions, self.carts.repeats)

    def returning(self) -> np.ndarray:
        """For each user, whether they have any history by then."""
        known = [
            self.interactions.user_bundle,
            self.interactions.user_item,
            *sum(self.interactions.since, ()),
        ]
        return np.any([pairs.lengths > 0 for pairs in known], 0)


def _on_sale(dataset: Dataset, split: str) -> Csr:
    """The held-out pairs, but for those of withdrawn bundles, which nothing may offer."""
    pairs = dataset.held_out[split]
    return pairs.keep(~dataset.withdrawn[pairs.indices]) if dataset.withdrawn.any() else pairs


def task_of(dataset: Dataset, split: Any, protocol: EvaluationConfig, users: int | None = None) -> Task:
    """`users` limits it to a fixed sample, in which a smaller one is contained."""
    interactions, ground_truth = dataset.at(split, protocol.repeats), _on_sale(dataset, split)
    if interactions.masking == "duplicates":  # what may not be offered cannot be asked for
        asking = np.where(ground_truth.lengths > 0, np.arange(interactions.users), -1)
        ground_truth = ground_truth.keep(
            ~ground_truth.within(interactions.masked(interactions.bundles_of(asking)))
        )
    everyone = np.flatnonzero(ground_truth.lengths)
    if users is not None and len(everyone) > users:
        chosen = np.zeros(len(ground_truth), bool)
        chosen[generator("evaluated").permutation(everyone)[:users]] = True
        ground_truth = ground_truth.keep(np.repeat(chosen, ground_truth.lengths))
    return Task(interactions, ground_truth, protocol.all_cutoffs)


def split_statistics(dataset: Dataset, repeats: bool = False) -> dict[str, Any]:
    """For each split, how many of its users have a history, and how many of its bundles sold in training."""
    statistics = {}
    for split in HELD_OUT:
        task = task_of(dataset, split, EvaluationConfig(repeats=repeats))
        asked, wanted = (
            task.ground_truth.lengths > 0,
            np.bincount(task.ground_truth.indices, minlength=task.ground_truth.columns) > 0,
        )
        statistics[split] = {
            "users": int(asked.sum()),
            "users_with_history": int((asked & task.returning()).sum()),
            "bundles": int(wanted.sum()),
            "bundles_seen": int((wanted & ~dataset.interactions.never_bought).sum()),
            "repeats_left_out": _on_sale(dataset, split).pairs - task.ground_truth.pairs,
        }
    return statistics


def describe_splits(statistics: dict[str, Any]) -> str:
    return "\n".join(
        f"{split}: {f['users_with_history']:,} of {f['users']:,} users have a history, and "
        f"{f['bundles_seen']:,} of {f['bundles']:,} bundles were seen in training"
        for split, f in statistics.items()
    )


def why_not_evaluable(
    dataset: Dataset, statistics: dict[str, Any], least: int = MIN_RETURNING_USERS
) -> str | None:
    """Why this data cannot judge a model, and the remedies. A published split is taken as published."""
    returning = min(statistics[split]["users_with_history"] for split in HELD_OUT)
    if dataset.split.by == "published" or (
        returning >= least and all(f["users"] for f in statistics.values())
    ):
        return None
    remedies = ["export a longer period, in which customers come back"]
    if dataset.split.by == "time":
        remedies.append("import with other cut dates (valid_from=, test_from=)")
    if any(f["repeats_left_out"] for f in statistics.values()):
        remedies.append("set repeats=true if customers buy the same bundle again")
    remedies.append(
        "serve a heuristic baseline, which needs no choosing: train model=overlap or model=popularity"
    )
    return (
        f"this data cannot support a forecast: a held-out split has only {returning} users with a "
        f"history, and choosing a model takes {least}. A figure would mean nothing. Remedies:\n- "
        + "\n- ".join(remedies)
    )
