"""Test metrics for kinds of user and kinds of bundle, and for each head of a mixture."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bundlerec.data.csr import Csr
from bundlerec.data.relations import Relations
from bundlerec.evaluation.evaluator import Evaluator, judge
from bundlerec.evaluation.metrics import METRICS
from bundlerec.evaluation.mixing import MixFitter, split_validation
from bundlerec.evaluation.task import Task
from bundlerec.models.mixture import Mixture
from bundlerec.models.scoring import Query, Scorer
from bundlerec.parallel.world import World

ACTIVITY = {
    "users with 0-3 bundles": (0, 3),
    "users with 4-15 bundles": (4, 15),
    "users with 16+ bundles": (16, np.inf),
}
POPULAR_SHARE = 0.2
COVERAGE_CUTOFF = 20
RETURNING, NEW = "returning users", "new users"
NEVER_BOUGHT, AMONG_NEVER_BOUGHT = "bundles never bought", "bundles never bought, among themselves"


def _slices(task: Task, split_by: str) -> dict[str, Csr]:
    """Each is a subset of the held-out pairs. Kinds are told from what came before them."""
    relations, answers = task
    activity = relations.user_bundle.lengths[answers.row_ids()]
    sales, least_popular = (
        relations.bundle_user.lengths[answers.indices],
        np.quantile(relations.bundle_user.lengths, 1 - POPULAR_SHARE),
    )
    chosen = {name: (low <= activity) & (activity <= high) for name, (low, high) in ACTIVITY.items()} | {
        "popular bundles": sales > least_popular,
        "long-tail bundles": (sales > 0) & (sales <= least_popular),
        NEVER_BOUGHT: sales == 0,
    }
    if split_by == "time":
        returning = task.returning()[answers.row_ids()]
        chosen = {RETURNING: returning, NEW: ~returning} | chosen
    return {name: answers.keep(entries) for name, entries in chosen.items() if entries.any()}


def by_slice(scorer: Scorer, task: Task, world: World, split_by: str) -> dict[str, Any]:
    """Metrics for all pairs and for each slice that has one, and the share of bundles in someone's top 20."""
    relations, answers = task
    evaluator, slices = Evaluator(relations, answers, world), {"test": answers} | _slices(task, split_by)
    sums, shown = {name: np.zeros(len(METRICS)) for name in slices}, torch.zeros(relations.bundles)
    for users, ranked in evaluator.rankings(scorer):
        top = ranked[:, :COVERAGE_CUTOFF]
        shown[top[top >= 0]] = 1
        for name, pairs in slices.items():
            sums[name] += judge(pairs, users, ranked).sum(0)

    counts = {name: int(np.count_nonzero(pairs.lengths)) for name, pairs in slices.items()}
    results = {name: {"users": counts[name], **evaluator.mean(sums[name], counts[name])} for name in slices}
    if NEVER_BOUGHT in slices:
        among = Evaluator(relations, slices[NEVER_BOUGHT], world).measure(scorer, relations.never_bought)
        results[AMONG_NEVER_BOUGHT] = {"users": counts[NEVER_BOUGHT], **among}
    whole = results.pop("test")
    coverage = (world.sum(shown) > 0).float().mean().item()
    return {
        "test": {m: whole[m] for m in METRICS},
        "slices": results,
        f"coverage@{COVERAGE_CUTOFF}": coverage,
    }


def by_head(make: Callable[[Relations], Any], valid: Task, test: Task, world: World) -> dict[str, Any]:
    """Each head alone, and the mix fitted again without it. All were trained together."""
    fitter = MixFitter(make(valid.relations), split_validation(valid.answers)[0], world)
    heads = {name: _Remembering(head) for name, head in make(test.relations).heads.items()}
    scorers: dict[str, Scorer] = {f"{name} alone": head for name, head in heads.items()}
    for name in heads if len(heads) > 1 else ():
        scorers[f"without {name}"] = Mixture(heads, test.relations, fitter.weights(name))
    return dict(zip(scorers, Evaluator(*test, world).measure_each([*scorers.values()]), strict=True))


class _Remembering(Scorer):
    """A head that scores each query once."""

    def __init__(self, head: Scorer) -> None:
        self._head = head

    def scores(self, query: Query) -> Tensor:
        return query.remembered(self, lambda: self._head.scores(query)).clone()

    def knows(self, query: Query) -> np.ndarray:
        return self._head.knows(query)
