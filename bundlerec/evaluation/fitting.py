"""What is chosen or fitted on validation after training: the baselines' settings, and a re-ranker."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bundlerec.data.dataset import Dataset
from bundlerec.evaluation.evaluator import Evaluator
from bundlerec.evaluation.task import Task, task_of
from bundlerec.models import HEURISTICS
from bundlerec.models.baselines.heuristic import HeuristicScorer
from bundlerec.parallel.world import World
from bundlerec.protocol import EvaluationConfig, cutoff_of
from bundlerec.ranking.counts import COUNTS, Counts
from bundlerec.ranking.scorer import Scorer

# These bound the cost on a large shop. One setting takes fewer users to choose than a re-ranker to fit.
TUNING_USERS, FITTING_USERS = 2000, 8000


def tuned_baselines(
    dataset: Dataset,
    protocol: EvaluationConfig,
    world: World,
    baselines: Mapping[str, type[HeuristicScorer]] = HEURISTICS,
) -> dict[str, Tensor]:
    """Each baseline's best setting on validation, and the share of its sales that are of unsold bundles."""
    task = task_of(dataset, "valid", protocol, TUNING_USERS)
    if not task.ground_truth.pairs:
        return {}
    evaluator = Evaluator(task._replace(cutoffs=sorted({*map(cutoff_of, protocol.monitor)})), world)
    counts, unsold = Counts(task.interactions, {}), task.interactions.never_bought[task.ground_truth.indices]
    chosen = {f"{COUNTS}.chosen.unsold share": torch.tensor(float(unsold.mean()))}
    for heuristic in baselines.values():
        if variants := [*heuristic.variants(counts)]:
            measured = evaluator.measure_each([scorer for _, scorer in variants])
            best = np.argmax([sum(metrics[metric] for metric in protocol.monitor) for metrics in measured])
            for name, value in variants[best][0].items():
                chosen[f"{COUNTS}.chosen.{name}"] = torch.tensor(float(value))
    return chosen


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
