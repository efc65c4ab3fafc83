"""Which pairs a split asks for, from what is known by then, and whether that can judge a model."""

from typing import Any, NamedTuple

import numpy as np

from bundlerec.data.csr import Csr
from bundlerec.data.relations import Relations
from bundlerec.data.shop import HELD_OUT, Shop
from bundlerec.randomness import generator

# Ranking costs users times bundles. This covers every published benchmark whole.
TEST_USERS = 100_000
# With fewer, the standard error of a recall is about as large as the differences between models.
MIN_RETURNING_USERS = 30


class Task(NamedTuple):
    relations: Relations
    answers: Csr

    def returning(self) -> np.ndarray:
        """For each user, whether they have any history by then."""
        known = [self.relations.user_bundle, self.relations.user_item, *sum(self.relations.since, ())]
        return np.any([pairs.lengths > 0 for pairs in known], 0)


def _on_sale(shop: Shop, split: str) -> Csr:
    """The held-out pairs, but for those of withdrawn bundles, which nothing may offer."""
    pairs = shop.held_out[split]
    return pairs.keep(~shop.withdrawn[pairs.indices]) if shop.withdrawn.any() else pairs


def task_of(shop: Shop, split: Any, repeats: bool = False, users: int | None = None) -> Task:
    """`users` limits it to a fixed sample, in which a smaller one is contained."""
    relations, answers = shop.at(split, repeats), _on_sale(shop, split)
    if relations.bars == "twins":  # what may not be offered cannot be asked for
        asking = np.where(answers.lengths > 0, np.arange(relations.users), -1)
        answers = answers.keep(~answers.within(relations.barred(relations.bundles_of(asking))))
    everyone = np.flatnonzero(answers.lengths)
    if users is not None and len(everyone) > users:
        chosen = np.zeros(len(answers), bool)
        chosen[generator("evaluated").permutation(everyone)[:users]] = True
        answers = answers.keep(np.repeat(chosen, answers.lengths))
    return Task(relations, answers)


def support(shop: Shop, repeats: bool = False) -> dict[str, Any]:
    """For each split, how many of its users have a history, and how many of its bundles sold in training."""
    facts = {}
    for split in HELD_OUT:
        task = task_of(shop, split, repeats)
        asked, wanted = (
            task.answers.lengths > 0,
            np.bincount(task.answers.indices, minlength=task.answers.columns) > 0,
        )
        facts[split] = {
            "users": int(asked.sum()),
            "users_with_history": int((asked & task.returning()).sum()),
            "bundles": int(wanted.sum()),
            "bundles_seen": int((wanted & ~shop.relations.never_bought).sum()),
            "repeats_left_out": _on_sale(shop, split).pairs - task.answers.pairs,
        }
    return facts


def describe_support(facts: dict[str, Any]) -> str:
    return "\n".join(
        f"{split}: {f['users_with_history']:,} of {f['users']:,} users have a history, and "
        f"{f['bundles_seen']:,} of {f['bundles']:,} bundles were seen in training"
        for split, f in facts.items()
    )


def objection(shop: Shop, facts: dict[str, Any], least: int = MIN_RETURNING_USERS) -> str | None:
    """Why this data cannot judge a model, and the remedies. A published split is taken as published."""
    returning = min(facts[split]["users_with_history"] for split in HELD_OUT)
    if shop.split.by == "published" or (returning >= least and all(f["users"] for f in facts.values())):
        return None
    remedies = ["export a longer period, in which customers come back"]
    if shop.split.by == "time":
        remedies.append("import with other cut dates (valid_from=, test_from=)")
    if any(f["repeats_left_out"] for f in facts.values()):
        remedies.append("set repeats=true if customers buy the same bundle again")
    remedies.append("serve a rule, which needs no choosing: train model=overlap or model=popularity")
    return (
        f"this data cannot support a forecast: a held-out split has only {returning} users with a "
        f"history, and choosing a model takes {least}. A figure would mean nothing. Remedies:\n- "
        + "\n- ".join(remedies)
    )
