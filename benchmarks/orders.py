"""Measure `complete` and `propose` on real orders, beside every baseline, and check the targets.

python -m benchmarks.orders --data FOLDER [--only NAME ...] [--seeds 0 1 2] [--tuning] [SETTING ...]

FOLDER holds online-retail/, tafeng/ and amazon-titles/; see docs/results.md. Each run is import, train and
refit with the defaults, and is asked through the public verbs. Choose settings with --tuning, which reads no
test data.
"""

import argparse
import logging
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import get_args

import numpy as np

import bundlerec
from benchmarks.order_protocols import amazon_titles, online_retail, reach_and_lift, recall_and_ndcg, tafeng
from benchmarks.plots import draw_orders
from benchmarks.support import Targets
from bundlerec.requests import OrderRanker

PROTOCOLS = {"online-retail": online_retail, "tafeng": tafeng}
PROTOCOLS |= {name: partial(amazon_titles, domain=name) for name in ("electronic", "food", "clothing")}
# The least first figure, or both figures, of a question and a ranker.
TARGETS = {
    ("online-retail", "cart", "model"): [0.26],
    ("online-retail", "cart", "generator alone"): [0.215],
    ("online-retail", "next order", "model"): [0.21],
    ("online-retail", "reach, lift", "model"): [0.27, 100],
    ("online-retail", "new items: times chance, recall", "model"): [5],
    ("tafeng", "next order", "model"): [0.165],
    ("electronic", "cart", "model"): [0.47],
    ("food", "cart", "model"): [0.59],
    ("clothing", "cart", "model"): [0.58],
}


def figures(protocol, model, k):
    for question, (asked, hidden) in protocol.questions.items():
        for ranker in get_args(OrderRanker):
            recall, ndcg = recall_and_ndcg(model.complete(**asked, k=k, ranker=ranker), hidden, k)
            if question == "new items":  # among all items, old and new
                chance = k / len({*model.dataset.ids["item"].ids.to_pylist(), *asked["titles"]})
                yield "new items: times chance, recall", ranker, (recall / chance, recall)
            else:
                yield question, ranker, (recall, ndcg)
    for ranker in ("model", "without generator") if protocol.later else ():
        yield "reach, lift", ranker, reach_and_lift(model.propose(50, 3, ranker=ranker), protocol.later)


def live_model(protocol, folder, seed, options):
    encoder = {"text_encoder": options.text_encoder} if options.text_encoder else {}
    bundlerec.import_data(**protocol.tables, **encoder, seed=seed, out=folder / "data")
    bundlerec.train(*options.settings, data=folder / "data", out=folder / "run", seed=seed)
    bundlerec.refit(run=folder / "run", out=folder / "live")
    return bundlerec.load(folder / "live")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=PROTOCOLS, default=list(PROTOCOLS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--tuning", action="store_true")
    parser.add_argument("--text-encoder")
    parser.add_argument("--folder", type=Path, help="keeps the runs")
    parser.add_argument(
        "--plot", type=Path, help="draws online-retail's figures, as in docs/plots/orders.png"
    )
    options, targets = parser.parse_args(), Targets()
    logging.getLogger("bundlerec").setLevel(logging.ERROR)
    for name in options.only:
        found, k = defaultdict(list), 10 if name in ("online-retail", "tafeng") else 20
        for seed in options.seeds:
            protocol = PROTOCOLS[name](options.data, seed, options.tuning)
            with tempfile.TemporaryDirectory() as scratch:
                model = live_model(
                    protocol, (options.folder or Path(scratch)) / f"{name}-{seed}", seed, options
                )
                for question, ranker, values in figures(protocol, model, k):
                    found[name, question, ranker].append(values)
        print(f"\n## {name}: recall@{k}, its spread, and ndcg@{k}\n")
        for key, values in found.items():
            means, spread = np.mean(values, 0), np.std(values, 0)[0]
            print(f"| {key[1]} | {key[2]} | {means[0]:.4f} | {spread:.4f} | {means[1]:.4f} |", flush=True)
            for mean, least in zip(means, () if options.tuning else TARGETS.get(key, ()), strict=False):
                targets.check(", ".join(key), mean, least)
        if options.plot and name == "online-retail":
            recalls = {
                title: {key[2]: np.mean(values, 0)[0] for key, values in found.items() if key[1] == question}
                for question, title in {"cart": "Completing a cart", "next order": "The next order"}.items()
            }
            draw_orders(recalls, options.plot)
    targets.finish()


if __name__ == "__main__":
    main()
