"""Ranking and generating from a loaded model, and starting up."""

import statistics
import timeit
from functools import partial

import numpy as np
import torch

import bundlerec
from benchmarks.support import BUNDLEREC, in_new_process, timed_process
from bundlerec.data.csr import Csr
from bundlerec.evaluation.evaluator import Evaluator
from bundlerec.evaluation.task import Task
from bundlerec.parallel.devices import choose_device
from bundlerec.parallel.world import World
from bundlerec.ranking.query import Query
from bundlerec.training.monitoring import peak_memory

DECODED_USERS, K = 500, 20


def trained(options, *settings):
    run = options.folder / "-".join(settings)
    return run, bundlerec.train(*settings, data="youshu", out=run)


def median_seconds(function, repeat=7):
    function()
    return statistics.median(timeit.repeat(function, number=1, repeat=repeat))


def ranking_figures(run):
    model = bundlerec.load(run, "cpu")
    every_user = median_seconds(lambda: model.recommend(k=K))
    one_user = statistics.median(
        timeit.timeit(lambda u=user: model.recommend(u, K), number=1) for user in range(1000)
    )
    peak, now = peak_memory(World(torch.device("cpu")))["host_mb"], model.dataset.at("now")
    users, bundles = (
        model.scorer.users(Query.for_users(np.arange(now.users), now)),
        model.scorer.vectors("bundle"),
    )
    return every_user, one_user, peak, median_seconds(lambda: (users @ bundles.T).topk(K))


def evaluation_seconds(run):
    """Every user is ranked and judged, whether or not they have a held-out bundle of their own."""
    model = bundlerec.load(run)
    relations, world = model.dataset.interactions, World(choose_device("auto"))
    answers = Csr.from_padded(np.zeros((relations.users, 1), int), relations.bundles)
    return median_seconds(
        lambda: Evaluator(Task(relations, answers | model.dataset.held_out["test"]), world).measure(
            model.scorer
        )
    )


def serving(options, targets):
    for settings in (["model=pooled"], ["model=pooled", "model.overlap=false"]):
        name, (run, metrics) = " ".join(settings), trained(options, *settings)
        every_user, one_user, peak, plain = in_new_process(ranking_figures, run)
        recall = metrics["test"]["recall@20"]
        print(f"{name} (Recall@20 {recall:.4f}): {every_user:.3f} s, {peak:.0f} MB; plain {plain:.3f} s")
        targets.check(f"{name}, top {K} for all, times the plain product", every_user / plain, at_most=1)
        targets.check(f"{name}, ms for one user", one_user * 1000, at_most=2)
    run, metrics = trained(options, "model=bgcn")
    curve = metrics["curve"]
    epoch = statistics.median(
        np.diff([e["seconds"] for e in curve]) - [e["validation_seconds"] for e in curve[1:]]
    )
    seconds = in_new_process(evaluation_seconds, run)
    targets.check(f"evaluating all users ({seconds:.2f} s), in epochs of bgcn", seconds / epoch, at_most=1)


def decoding(options, targets):
    """The usual form runs the decoder over the whole prefix again for each item."""
    model = bundlerec.load(trained(options, "model=joint")[0])
    users, decoder = (
        model.dataset.ids["user"].ids[:DECODED_USERS].to_pylist(),
        model.scorer.heads["bridge"].decoder,
    )
    for size in (10, 50):
        seconds, items = [], []
        for decoder.cached in (False, True):
            items.append(model.generate(users, size=size)["item"].to_numpy())
            seconds.append(median_seconds(partial(model.generate, users, size=size), 1))
        equal = (items[0] == items[1]).mean()
        print(f"{size} items: {seconds[0]:.2f} s uncached, {seconds[1]:.2f} s cached; {equal:.2%} equal")
        if torch.cuda.is_available():
            targets.check(f"decoding {size} items, times as fast", seconds[0] / seconds[1], at_least=5)


def starting(options, targets):
    targets.check(
        "--help, seconds", min(timed_process([*BUNDLEREC, "--help"])[0] for _ in range(3)), at_most=0.3
    )
    targets.check("demo, seconds", timed_process([*BUNDLEREC, "demo"])[0], at_most=90)
