"""Mean metrics over the users who have a held-out bundle, with the users split over the ranks."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from bundlerec.data.csr import Csr
from bundlerec.data.relations import Relations
from bundlerec.evaluation.metrics import DEPTH, METRICS, metrics_by_user
from bundlerec.evaluation.topk import Ranker, chunks
from bundlerec.models.scoring import Query, Scorer
from bundlerec.parallel.world import World


def judge(answers: Csr, users: np.ndarray, ranked: np.ndarray) -> np.ndarray:
    """The metrics of those of the users who have an answer."""
    asked = answers.lengths_of(users) > 0
    users, ranked = users[asked], ranked[asked]
    wanted, hits = answers[users], np.zeros(ranked.shape, bool)
    rows = wanted.row_ids()
    # A user has few answers, so looking for each among the ranked beats searching the answers for each rank.
    entry, rank = np.divmod(np.flatnonzero(ranked[rows] == wanted.indices[:, None]), ranked.shape[1])
    hits[rows[entry], rank] = True
    return metrics_by_user(hits, wanted.lengths)


def users_of_rank(answers: Csr, world: World) -> np.ndarray:
    """This rank's share of the users who have an answer."""
    return world.share(np.flatnonzero(answers.lengths))


class Evaluator:
    def __init__(self, relations: Relations, answers: Csr, world: World) -> None:
        self._relations, self._answers, self._world = relations, answers, world
        self._users, self._user_count = users_of_rank(answers, world), int(np.count_nonzero(answers.lengths))

    def mean(self, sums: np.ndarray, users: int | None = None) -> dict[str, float]:
        means = self._world.sum(torch.from_numpy(sums)) / (users or self._user_count)
        return dict(zip(METRICS, means.tolist(), strict=True))

    def _queries(self) -> Iterator[Query]:
        """This rank's users, a chunk at a time."""
        return (
            Query.for_users(users, self._relations) for users in chunks(self._users, self._relations.bundles)
        )

    def rankings(self, scorer: Scorer) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each chunk's users, with their best bundles."""
        ranker = Ranker(scorer, self._relations)
        return ((query.users, ranker.rank(query, DEPTH).bundles) for query in self._queries())

    def measure(self, scorer: Scorer, allowed: np.ndarray | None = None) -> dict[str, float]:
        return self.measure_each([scorer], allowed)[0]

    def measure_each(
        self, scorers: Sequence[Scorer], allowed: np.ndarray | None = None
    ) -> list[dict[str, float]]:
        """All get the same queries, so what they have in common is worked out once."""
        rankers = [Ranker(scorer, self._relations, allowed) for scorer in scorers]
        sums = np.zeros((len(rankers), len(METRICS)))
        with self._world.together():
            for query in self._queries():
                for total, ranker in zip(sums, rankers, strict=True):
                    total += judge(self._answers, query.users, ranker.rank(query, DEPTH).bundles).sum(0)
        return [self.mean(row) for row in sums]

    def chance(self) -> dict[str, float]:
        """The exact expectation of a random order."""
        barred, answers = (
            self._relations.barred(self._relations.bundles_of(self._users)),
            self._answers[self._users],
        )
        rows = answers.row_ids()
        known = np.ones(barred.columns, bool) if self._relations.offered is None else self._relations.offered
        within_reach = known[answers.indices] & ~answers.within(barred)
        reachable = np.bincount(rows, within_reach, len(answers))
        offered = known.sum() - barred.keep(known[barred.indices]).lengths
        hits = (reachable / offered.clip(min=1))[:, None] * (np.arange(DEPTH) < offered[:, None])
        return self.mean(metrics_by_user(hits, answers.lengths).sum(0))
