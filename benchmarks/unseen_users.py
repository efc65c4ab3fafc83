"""Youshu's recall for users left out of training and given as histories, beside theirs when trained on.

python -m benchmarks.unseen_users [--out runs/unseen]
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

import bundlerec
from benchmarks.support import Targets
from bundlerec.data.dataset import write_dataset
from bundlerec.data.interactions import Interactions
from bundlerec.data.opening import open_dataset
from bundlerec.randomness import generator

LEFT_OUT_SHARE = 0.2


def without(shop, users):
    def kept(pairs):
        return pairs.keep(~np.isin(pairs.row_ids(), users))

    relations = shop.interactions
    return replace(
        shop,
        interactions=Interactions.build(
            kept(relations.user_bundle), kept(relations.user_item), relations.bundle_item
        ),
        held_out={split: kept(pairs) for split, pairs in shop.held_out.items()},
    )


def recall(shop, users, recommend):
    def ids(kind, pairs, user):
        return shop.ids[kind].ids_of(pairs[user : user + 1].indices).to_pylist()

    recalls = []
    for user in users:
        history = {
            kind + "s": ids(kind, getattr(shop.interactions, f"user_{kind}"), user)
            for kind in ("bundle", "item")
        }
        wanted = ids("bundle", shop.held_out["test"], user)
        recalls.append(np.isin(wanted, recommend(user, history)["bundle"].to_pylist()).mean())
    return np.mean(recalls)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/unseen"))
    out, shop, targets = parser.parse_args().out, open_dataset("youshu").dataset, Targets()
    tested = np.flatnonzero(shop.held_out["test"].lengths)
    users = generator("unseen").permutation(tested)[: round(LEFT_OUT_SHARE * len(tested))]
    if not (out / "fewer").exists():
        write_dataset(without(shop, users), out / "fewer")
    for name in ("pooled", "joint"):
        runs = {"youshu": out / f"model={name}", out / "fewer": out / f"fewer-{name}"}
        for data, run in runs.items():
            bundlerec.train(model=name, data=data, out=run)
        knowing, ignorant = map(bundlerec.load, runs.values())
        known = recall(shop, users, lambda user, _, model=knowing: model.recommend(user, history="train"))
        unseen = recall(shop, users, lambda _, history, model=ignorant: model.recommend(**history))
        print(f"{name}, {len(users)} users: Recall@20 {known:.4f} known, {unseen:.4f} unseen")
        targets.check(f"{name}, share kept", unseen / known, at_least=0.9)
    targets.finish()


if __name__ == "__main__":
    main()
