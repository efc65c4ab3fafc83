"""Mean metrics over the users who have a held-out bundle, with the users split over the ranks."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from bundlerec.data.csr import Csr
from bundlerec.data.leak import measure_leak
from bundlerec.data.shop import Relations, Shop
from bundlerec.evaluation.metrics import DEPTH, METRICS, metrics_by_user
from bundlerec.evaluation.topk import Ranker, chunks
from bundlerec.models.rules import OverlapScorer, PopularityScorer
from bundlerec.models.scoring import Query, Scorer
from bundlerec.parallel.world import World
from bundlerec.randomness import generator

# Ranking costs users times bundles. This covers every published benchmark whole.
TEST_USERS = 100_000


def judge(answers: Csr, users: np.ndarray, ranked: np.ndarray) -> np.ndarray:
    """The metrics of those of the users who have an answer."""
    asked = answers.lengths_of(users) > 0
    users, ranked = users[asked], ranked[asked]
    return metrics_by_user(answers.contains(users[:, None], ranked), answers.lengths_of(users))


def users_of_rank(answers: Csr, world: World) -> np.ndarray:
    """This rank's share of the users who have an answer."""
    return world.share(np.flatnonzero(answers.lengths))


def sample_of(answers: Csr, users: int | None) -> Csr:
    """The answers of a fixed sample of the users. A larger sample holds a smaller one."""
    everyone = np.flatnonzero(answers.lengths)
    if users is None or len(everyone) <= users:
        return answers
    chosen = np.zeros(len(answers), bool)
    chosen[generator("evaluated").permutation(everyone)[:users]] = True
    return answers.keep(np.repeat(chosen, answers.lengths))


def sampled(shop: Shop, users: int | None) -> Shop:
    return replace(shop, held_out={split: sample_of(pairs, users) for split, pairs in shop.held_out.items()})


class Evaluator:
    def __init__(self, relations: Relations, answers: Csr, world: World) -> None:
        self._relations, self._answers, self._world = relations, answers, world
        self._users, self._user_count = users_of_rank(answers, world), int(np.count_nonzero(answers.lengths))

    def mean(self, sums: np.ndarray, users: int | None = None) -> dict[str, float]:
        means = self._world.sum(torch.from_numpy(sums)) / (users or self._user_count)
        return dict(zip(METRICS, means.tolist(), strict=True))

    def rankings(
        self, scorer: Scorer, allowed: np.ndarray | None = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """This rank's users, a chunk at a time, with their best bundles."""
        ranker = Ranker(scorer, self._relations, allowed)
        for users in chunks(self._users, self._relations.bundles):
            yield users, ranker.rank(Query.for_users(users, self._relations), DEPTH).bundles

    def measure(self, scorer: Scorer, allowed: np.ndarray | None = None) -> dict[str, float]:
        sums = np.zeros(len(METRICS))
        with self._world.together():
            for users, ranked in self.rankings(scorer, allowed):
                sums += judge(self._answers, users, ranked).sum(0)
        return self.mean(sums)

    def chance(self) -> dict[str, float]:
        """The exact expectation of a random order."""
        train, answers = self._relations.user_bundle, self._answers[self._users]
        rows = answers.row_ids()
        reachable = np.bincount(rows, ~train.contains(self._users[rows], answers.indices), len(answers))
        offered = train.columns - train.lengths_of(self._users)
        hits = (reachable / offered.clip(min=1))[:, None] * (np.arange(DEPTH) < offered[:, None])
        return self.mean(metrics_by_user(hits, answers.lengths).sum(0))


def on_both_splits(scorer: Scorer, shop: Shop, world: World) -> dict[str, Any]:
    return {
        split: Evaluator(shop.relations, answers, world).measure(scorer)
        for split, answers in shop.held_out.items()
    }


def baselines(shop: Shop, world: World) -> dict[str, Any]:
    """The metrics of chance and the rules."""
    return {
        "chance": {
            split: Evaluator(shop.relations, answers, world).chance()
            for split, answers in shop.held_out.items()
        },
        "popularity": on_both_splits(PopularityScorer(shop.relations), shop, world),
        "overlap": on_both_splits(OverlapScorer(shop.relations), shop, world),
    }


def report(scorer: Scorer, shop: Shop, world: World) -> dict[str, Any]:
    """A model's metrics, with what is needed to judge them."""
    return on_both_splits(scorer, shop, world) | {
        "users": {split: int(np.count_nonzero(pairs.lengths)) for split, pairs in shop.held_out.items()},
        "baselines": baselines(shop, world),
        "leak": measure_leak(shop),
    }
