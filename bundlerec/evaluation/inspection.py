"""The `inspect` verb: what a data set holds, and what can be scored on it with no training."""

import os
from typing import Any

import numpy as np
import torch

from bundlerec.data.leak import measure_leak
from bundlerec.data.prepare import ItemHistory, open_dataset
from bundlerec.evaluation.evaluator import baselines
from bundlerec.parallel.world import World
from bundlerec.settings import Settings


class _Request(Settings):
    item_history: ItemHistory


def inspect(data: str | os.PathLike[str], item_history: ItemHistory = "published") -> dict[str, Any]:
    """Sizes, sparsity, cold shares, the leak, and the metrics of chance and the rules."""
    _Request.checked({"item_history": item_history})
    shop = open_dataset(os.fspath(data), item_history).shop
    relations = shop.relations
    named = {
        "train": relations.user_bundle,
        **shop.held_out,
        "user_item": relations.user_item,
        "bundle_item": relations.bundle_item,
    }
    cold = {}
    for split, pairs in shop.held_out.items():
        users = np.flatnonzero(pairs.lengths)
        cold[split] = {
            "users": len(users),
            "users_with_no_history": float(np.mean(~relations.has_history(users))),
            "pairs_with_unsold_bundle": float(np.mean(relations.never_bought[pairs.indices])),
        }
    return {
        **{f"{kind}s": len(ids) for kind, ids in shop.ids.items()},
        "relations": {
            name: {
                "pairs": pairs.pairs,
                "per_row": pairs.pairs / len(pairs),
                "density": pairs.pairs / len(pairs) / pairs.columns,
            }
            for name, pairs in named.items()
        },
        "cold": cold,
        "leak": measure_leak(shop),
        "baselines": baselines(shop, World(torch.device("cpu"))),
    }
