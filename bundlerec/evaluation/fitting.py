"""Fitting a re-ranker, on validation users other than those that stop the run."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from bundlerec.evaluation.evaluator import Evaluator
from bundlerec.evaluation.task import Task
from bundlerec.parallel.world import World
from bundlerec.randomness import generator
from bundlerec.ranking.scorer import Scorer

# A third of the validation users fit the few weights. Telling epochs apart takes more.
MAX_FITTING_USERS = 2000


def split_validation(task: Task) -> tuple[Task, Task]:
    """For the users who fit the re-ranker, and for those who stop the run."""
    pairs = task.ground_truth
    users = generator("mix").permutation(np.flatnonzero(pairs.lengths))
    fitting = np.isin(pairs.row_ids(), users[: min(len(users) // 3, MAX_FITTING_USERS)])
    return task._replace(ground_truth=pairs.keep(fitting)), task._replace(ground_truth=pairs.keep(~fitting))


@torch.no_grad()
def fitting_examples(scorers: Sequence[Scorer], task: Task, world: World) -> list[list[Any]]:
    """What each scorer's re-ranker is fitted on. The ranks share the queries, and all get every example."""
    mine = [
        [
            scorer.reranker.examples(query, scorer, task.ground_truth[rows])
            for scorer in scorers
            if scorer.reranker
        ]
        for rows, query in Evaluator(task, world).queries()
    ]
    chunks = [chunk for theirs in world.gather(mine) for chunk in theirs]
    return [[chunk[n] for chunk in chunks] for n in range(len(scorers))]
