"""BGCN's step time, time to accuracy and peak memory, beside the usual COO form.

python -m benchmarks.bgcn_speed [--data youshu] [--steps-only]
"""

import argparse
import itertools
import statistics
import tempfile
import time

import numpy as np
import torch

import bundlerec
from benchmarks.support import Targets, describe_machine, in_new_process
from benchmarks.usual_bgcn import UsualBgcn
from bundlerec.data.prepare import open_dataset
from bundlerec.data.stream import batches
from bundlerec.evaluation.evaluator import Evaluator
from bundlerec.models.base import Step
from bundlerec.models.scoring import VectorScorer
from bundlerec.parallel.layout import Layout
from bundlerec.parallel.world import World, choose_device
from bundlerec.training.config import compose_config
from bundlerec.training.learner import Learner
from bundlerec.training.monitoring import peak_memory

AUTHORS = ["experiment=bgcn_authors"]
TARGET_RECALL = 0.24
WARM_UP_STEPS, TIMED_STEPS, MAX_EPOCHS = 3, 20, 40


def usual_steps(dataset, world, seed=0):
    """Yields after each step: the model at the end of an epoch, and None otherwise."""
    torch.manual_seed(seed)
    config, relations, rng = (
        compose_config(AUTHORS).model,
        dataset.shop.relations,
        np.random.default_rng(seed),
    )
    model = UsualBgcn(relations, config).to(world.device)
    adam = torch.optim.Adam(model.parameters(), config.lr)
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
        yield learner.step(batch.records, Step(0, number, "uniform"))


def step_seconds(data, steps, *arguments):
    """The median, with reading the batch and sampling included."""
    world, clock = World(choose_device("auto")), []
    for _ in itertools.islice(steps(open_dataset(data), world, *arguments), WARM_UP_STEPS + TIMED_STEPS):
        if world.device.type == "cuda":
            torch.cuda.synchronize()
        clock.append(time.perf_counter())
    return statistics.median(np.diff(clock[WARM_UP_STEPS - 1 :])), peak_memory(world)["host_mb"]


def usual_seconds_to_target(data, seed):
    """Training and validation after every epoch. Building the graphs is included."""
    dataset, world = open_dataset(data), World(choose_device("auto"))
    evaluator, began = (
        Evaluator(dataset.shop.relations, dataset.shop.held_out["valid"], world),
        time.perf_counter(),
    )
    for epoch, model in zip(
        range(1, MAX_EPOCHS + 1), filter(None, usual_steps(dataset, world, seed)), strict=False
    ):
        with torch.no_grad():
            recall = evaluator.measure(VectorScorer(dataset.shop.relations, *model.eval()()))["recall@20"]
        if recall >= TARGET_RECALL:
            return time.perf_counter() - began, epoch
    raise SystemExit(f"the baseline did not reach {TARGET_RECALL} in {MAX_EPOCHS} epochs")


def our_seconds_to_target(data, seed):
    """A whole default run. Its curve leaves out the set-up, so all time outside the loop is added to it."""
    train = bundlerec.train  # imported before the clock starts, as the baseline's libraries are
    with tempfile.TemporaryDirectory() as folder:
        began = time.perf_counter()
        metrics = train(model="bgcn", data=data, out=folder, seed=seed)
        outside = time.perf_counter() - began - metrics["train_seconds"]
    reached = next(epoch for epoch in metrics["curve"] if epoch["recall@20"] >= TARGET_RECALL)
    return reached["seconds"] + outside, reached["epoch"], metrics["peak_memory"]["host_mb"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="youshu")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps-only", action="store_true", help="the recall to reach is Youshu's")
    options, targets = parser.parse_args(), Targets()
    describe_machine()
    open_dataset(options.data)

    contenders = {
        "authors' architecture, usual form": (usual_steps,),
        "authors' architecture, bundlerec": (our_steps, AUTHORS),
        "default bgcn": (our_steps, ["model=bgcn"]),
    }
    steps = {name: in_new_process(step_seconds, options.data, *how) for name, how in contenders.items()}
    for name, (seconds, memory) in steps.items():
        print(f"{name}: {seconds * 1000:.0f} ms a step, {memory:.0f} MB")
    usual, ours, _ = steps.values()
    targets.check("step, times as fast", usual[0] / ours[0], at_least=5)
    targets.check("peak MB, authors' architecture", ours[1], at_most=1000)

    if not options.steps_only:
        usual_seconds, usual_epochs = in_new_process(usual_seconds_to_target, options.data, options.seed)
        seconds, epochs, memory = in_new_process(our_seconds_to_target, options.data, options.seed)
        print(f"\nusual form: Recall@20 of {TARGET_RECALL} in {usual_seconds:.1f} s, {usual_epochs} epochs")
        print(f"default bgcn: in {seconds:.1f} s, {epochs} epochs")
        targets.check("times as soon", usual_seconds / seconds, at_least=10)
        targets.check("peak MB, whole default run", memory, at_most=1000)
    targets.finish()


if __name__ == "__main__":
    main()
