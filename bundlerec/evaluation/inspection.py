"""The `inspect` verb: what a data set holds, and what can be scored on it with no training."""

import os
from typing import Any

import torch

from bundlerec.data.prepare import ItemHistory, open_dataset
from bundlerec.data.shop import Shop
from bundlerec.evaluation.assessment import assess
from bundlerec.parallel.world import World
from bundlerec.settings import Settings


class _Request(Settings):
    item_history: ItemHistory
    repeats: bool


def summary(shop: Shop) -> dict[str, Any]:
    """Sizes, sparsity, and how the split was made."""
    relations = shop.relations
    named = {"train": relations.user_bundle, **shop.held_out}
    named |= {"user_item": relations.user_item, "bundle_item": relations.bundle_item}
    return {
        **{f"{kind}s": len(ids) for kind, ids in shop.ids.items()},
        "split": shop.split.model_dump(exclude={"known", "catalogue", "shared_skus"}),
        "relations": {
            name: {
                "pairs": pairs.pairs,
                "per_row": pairs.pairs / len(pairs),
                "density": pairs.pairs / len(pairs) / pairs.columns,
            }
            for name, pairs in named.items()
        },
    }


def inspect(
    data: str | os.PathLike[str], item_history: ItemHistory = "published", repeats: bool = False
) -> dict[str, Any]:
    """`summary`, the support for a forecast, the leak, and the metrics of chance and the rules."""
    _Request.checked({"item_history": item_history, "repeats": repeats})
    shop = open_dataset(os.fspath(data), item_history).shop
    return assess(None, shop, World(torch.device("cpu")), repeats) | summary(shop)
