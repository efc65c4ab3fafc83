"""BGCN's step time, time to accuracy and peak memory, beside the usual COO form.

python -m benchmarks.bgcn_speed [--data youshu] [--steps-only]
"""

import argparse
import tempfile
import time

import torch

import bundlerec
from benchmarks.steps import our_steps, step_seconds, usual_steps
from benchmarks.support import Targets, describe_machine, in_new_process
from benchmarks.usual_bgcn import UsualBgcn
from bundlerec.data.prepare import open_dataset
from bundlerec.evaluation.evaluator import Evaluator
from bundlerec.models.scoring import VectorScorer
from bundlerec.parallel.world import World, choose_device

AUTHORS = ["experiment=bgcn_authors"]
TARGET_RECALL = 0.24
MAX_EPOCHS = 40


def usual_seconds_to_target(data, seed):
    """Training and validation after every epoch. Building the graphs is included."""
    dataset, world = open_dataset(data), World(choose_device("auto"))
    evaluator, began = (
        Evaluator(dataset.shop.relations, dataset.shop.held_out["valid"], world),
        time.perf_counter(),
    )
    for epoch, model in zip(
        range(1, MAX_EPOCHS + 1),
        filter(None, usual_steps(dataset, world, UsualBgcn, AUTHORS, seed)),
        strict=False,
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
        "authors' architecture, usual form": (usual_steps, UsualBgcn, AUTHORS),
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
