"""Mean metrics over the users who have a held-out bundle, with the users split over the ranks."""

from typing import Any

import numpy as np
import torch

from bundlerec.data.shop import HELD_OUT, Shop
from bundlerec.data.stream import share_of
from bundlerec.evaluation.metrics import DEPTH, METRICS, metrics_by_user
from bundlerec.evaluation.topk import Ranker
from bundlerec.models.rules import OverlapScorer, PopularityScorer
from bundlerec.models.scoring import Query, Scorer
from bundlerec.parallel.world import World


class Evaluator:
    def __init__(self, shop: Shop, split: str, world: World) -> None:
        self._relations, self._answers, self._world = shop.relations, shop.held_out[split], world
        users = np.flatnonzero(self._answers.lengths)
        mine = share_of(len(users), world.rank, world.size)
        self._users, self._user_count = users[mine.start : mine.stop], len(users)

    def _mean(self, sums: np.ndarray) -> dict[str, float]:
        means = self._world.sum(torch.from_numpy(sums)) / self._user_count
        return dict(zip(METRICS, means.tolist(), strict=True))

    def measure(self, scorer: Scorer) -> dict[str, float]:
        ranker, sums = Ranker(scorer, self._relations), np.zeros(len(METRICS))
        with self._world.together():
            for users in ranker.chunks(self._users):
                ranking = ranker.rank(Query.for_users(users, self._relations), DEPTH)
                hits = self._answers.contains(users[:, None], ranking.bundles)
                sums += metrics_by_user(hits, self._answers.lengths_of(users)).sum(0)
        return self._mean(sums)

    def chance(self) -> dict[str, float]:
        """The exact expectation of a random order."""
        train, answers = self._relations.user_bundle, self._answers[self._users]
        rows = answers.row_ids()
        reachable = np.bincount(rows, ~train.contains(self._users[rows], answers.indices), len(answers))
        offered = train.columns - train.lengths_of(self._users)
        hits = (reachable / offered.clip(min=1))[:, None] * (np.arange(DEPTH) < offered[:, None])
        return self._mean(metrics_by_user(hits, answers.lengths).sum(0))


def report(scorer: Scorer, shop: Shop, world: World) -> dict[str, Any]:
    """A model's metrics on both held-out splits, beside those of chance and the rules."""
    evaluators = {split: Evaluator(shop, split, world) for split in HELD_OUT}
    rules = {"popularity": PopularityScorer(shop.relations), "overlap": OverlapScorer(shop.relations)}
    baselines = {"chance": {split: evaluator.chance() for split, evaluator in evaluators.items()}}
    for name, rule in rules.items():
        baselines[name] = {split: evaluator.measure(rule) for split, evaluator in evaluators.items()}
    return {split: evaluator.measure(scorer) for split, evaluator in evaluators.items()} | {
        "baselines": baselines
    }
