"""Training steps, of bundlerec and of a baseline, and how long one takes."""

import itertools
import statistics
import time

import numpy as np
import torch

from bundlerec.data.prepare import open_dataset
from bundlerec.data.stream import batches
from bundlerec.models.base import Step
from bundlerec.parallel.layout import Layout
from bundlerec.parallel.world import World, choose_device
from bundlerec.training.config import compose_config
from bundlerec.training.learner import Learner
from bundlerec.training.monitoring import peak_memory

WARM_UP_STEPS, TIMED_STEPS = 3, 20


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


def our_steps(dataset, world, overrides):
    config, shards = compose_config(overrides).model, dataset.streams["pairs"]
    learner = Learner(config, dataset.shop.relations, Layout().resolved(), 0, world)
    epochs = (batches(shards, config.batch_size_for(shards.records), 0, epoch) for epoch in itertools.count())
    for number, batch in enumerate(itertools.chain.from_iterable(epochs)):
        step = Step(0, number, "uniform")
        yield learner.step(learner.prepare(batch.records, step), step)


def step_seconds(data, steps, *arguments):
    """The median, with reading the batch and sampling included."""
    world, clock = World(choose_device("auto")), []
    for _ in itertools.islice(steps(open_dataset(data), world, *arguments), WARM_UP_STEPS + TIMED_STEPS):
        if world.device.type == "cuda":
            torch.cuda.synchronize()
        clock.append(time.perf_counter())
    return statistics.median(np.diff(clock[WARM_UP_STEPS - 1 :])), peak_memory(world)["host_mb"]
