"""Training steps, of bundlerec and of a baseline, and how long one takes."""

import itertools
import statistics
import time

import numpy as np
import torch

from bundlerec.data.prepare import open_dataset
from bundlerec.data.stream import batches, prefetched
from bundlerec.models.base import Step
from bundlerec.parallel.world import World, choose_device
from bundlerec.training.allocator import reusing_memory
from bundlerec.training.config import compose_config
from bundlerec.training.learner import Learner
from bundlerec.training.monitoring import peak_memory

WARM_UP_STEPS, TIMED_STEPS, ENOUGH_SECONDS = 3, 20, 20


def usual_steps(dataset, world, baseline, overrides, seed=0):
    """Yields after each step: the model at the end of an epoch, and None otherwise."""
    torch.manual_seed(seed)
    config, relations, rng = (
        compose_config(overrides).model,
        dataset.shop.relations,
        np.random.default_rng(seed),
    )
    model = baseline(relations, config).to(world.device)
    adam = torch.optim.Adam(model.parameters(), config.lr, weight_decay=config.weight_decay)
    sales = relations.user_bundle
    users, size = sales.row_ids(), config.batch_size_for(sales.pairs)
    while True:
        model.train()
        order = rng.permutation(sales.pairs)
        for start in range(0, sales.pairs, size):
            rows = order[start : start + size]
            triples = (
                users[rows],
                sales.indices[rows],
                sales.draw_non_member(users[rows], rng.random(len(rows))),
            )
            adam.zero_grad()
            model.loss(*(torch.as_tensor(ids, device=world.device) for ids in triples)).backward()
            adam.step()
            yield model if start + size >= sales.pairs else None


def learner_steps(learner, dataset):
    """Yields each step's plan, after the step. Reading and sampling run ahead, as in training."""
    shards, world = dataset.streams[learner.model.stream], learner.world
    size = learner.config.batch_size_for(shards.records)
    epochs = (batches(shards, size, 0, epoch, 0, world.rank, world.size) for epoch in itertools.count())
    numbered = zip(
        itertools.chain.from_iterable(epochs), (Step(0, n, "") for n in itertools.count()), strict=False
    )
    with reusing_memory():
        for plan, step in prefetched(
            (learner.prepare(batch.records, step), step) for batch, step in numbered
        ):
            learner.step(plan, step)
            yield plan


def learner_of(dataset, world, overrides):
    config = compose_config(overrides)
    return Learner(config.model, dataset.shop.training, config.parallel.resolved(), 0, world)


def our_steps(dataset, world, overrides):
    return learner_steps(learner_of(dataset, world, overrides), dataset)


def timed(steps, device):
    """The median time of a step, with reading the batch and sampling included, and what the last yielded."""
    clock = []
    for value in itertools.islice(steps, WARM_UP_STEPS + TIMED_STEPS):  # noqa: B007
        if device.type == "cuda":
            torch.cuda.synchronize()
        clock.append(time.perf_counter())
        if len(clock) > WARM_UP_STEPS and clock[-1] - clock[0] > ENOUGH_SECONDS:
            break
    return statistics.median(np.diff(clock[WARM_UP_STEPS - 1 :])), value


def step_seconds(data, steps, *arguments):
    world = World(choose_device("auto"))
    seconds, _ = timed(steps(open_dataset(data), world, *arguments), world.device)
    return seconds, peak_memory(world)["host_mb"]
