"""A model's metrics, with what is needed to judge them: chance, the rules, the leak and the support."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bundlerec.data.leak import measure_leak
from bundlerec.data.relations import Relations
from bundlerec.data.shop import HELD_OUT, Shop
from bundlerec.evaluation.evaluator import Evaluator
from bundlerec.evaluation.slices import by_slice
from bundlerec.evaluation.task import MIN_RETURNING_USERS, TEST_USERS, objection, support, task_of
from bundlerec.models.rules import RULES
from bundlerec.models.scoring import Scorer
from bundlerec.parallel.world import World

MakeScorer = Callable[[Relations], Scorer]
MONITOR = ("recall@20", "ndcg@20")


def assess(
    model: MakeScorer | None,
    shop: Shop,
    world: World,
    repeats: bool = False,
    users: int | None = TEST_USERS,
    monitor: Sequence[str] = MONITOR,
    least_users: int = MIN_RETURNING_USERS,
) -> dict[str, Any]:
    """Where the data cannot judge a model there are no metrics, and `objection` says why."""
    facts = support(shop, repeats)
    results = {"support": facts, "objection": objection(shop, facts, least_users), "leak": measure_leak(shop)}
    if results["objection"]:
        return results
    tasks = {split: task_of(shop, split, repeats, users) for split in HELD_OUT}

    def measure(make: MakeScorer) -> dict[str, Any]:
        valid = Evaluator(*tasks["valid"], world).measure(make(tasks["valid"].relations))
        return {
            "valid": valid,
            **by_slice(make(tasks["test"].relations), tasks["test"], world, shop.split.by),
        }

    chance = {split: Evaluator(*task, world).chance() for split, task in tasks.items()}
    rules = {name: measure(rule) for name, rule in RULES.items()}
    results["users"] = {split: int(np.count_nonzero(task.answers.lengths)) for split, task in tasks.items()}
    results["baselines"] = {"chance": chance, **rules}
    if model is None:
        return results
    contenders = {"model": measure(model), **rules}
    best = max(contenders, key=lambda name: sum(contenders[name]["valid"][metric] for metric in monitor))
    return contenders["model"] | results | {"best_on_validation": best}
