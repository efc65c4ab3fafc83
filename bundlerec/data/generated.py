"""Generated shops of any size, with skewed popularity and planted tastes."""

from dataclasses import dataclass

import numpy as np

from bundlerec.data.csr import Csr
from bundlerec.data.dataset import HELD_OUT, SPLIT_ENDS, Dataset
from bundlerec.data.interactions import Interactions
from bundlerec.data.vocabulary import Vocabulary
from bundlerec.randomness import generator

THEMES = {
    "camping": ("tent", "stove", "lantern", "mat", "flask", "compass"),
    "baking": ("whisk", "tin", "sieve", "scales", "apron", "rack"),
    "cycling": ("helmet", "pump", "lock", "light", "saddle", "bell"),
    "painting": ("easel", "brush", "canvas", "palette", "varnish", "pastel"),
    "garden": ("spade", "hose", "shears", "planter", "trellis", "rake"),
    "coffee": ("grinder", "kettle", "filter", "mug", "beans", "press"),
    "running": ("shoes", "socks", "watch", "vest", "cap", "bottle"),
    "music": ("strings", "tuner", "capo", "stand", "strap", "cable"),
}
# A share x of a taste's members draws a share x ** (1 / SKEW) of its sales: the top tenth get 40%.
SKEW = 2.5


@dataclass(frozen=True)
class ShopShape:
    """Pair counts are numbers of draws; repeats then count once."""

    users: int = 2000
    bundles: int = 400
    items: int = 1200
    user_bundle_pairs: int = 16_000
    user_item_pairs: int = 24_000
    bundle_size: float = 6
    tastes: int = 8
    loyalty: float = 0.85  # the chance that a choice follows the chooser's taste


def _names(kind: str, indices: np.ndarray, tastes: int) -> Vocabulary:
    themes = list(THEMES)
    names = []
    for row, index in enumerate(indices.tolist()):
        theme = themes[index % tastes % len(themes)]
        noun = THEMES[theme][index // tastes % len(THEMES[theme])] if kind == "item" else "kit"
        names.append(f"{theme}-fan-{row}" if kind == "user" else f"{theme}-{noun}-{row}")
    return Vocabulary(names)


def generate_shop(shape: ShopShape, seed: int = 0, named: bool = False) -> Dataset:
    """A data set in which every user, bundle and item has one planted taste.

    Args:
        shape: Its sizes.
        seed: Decides all of it.
        named: Whether each id says its taste, or is only a number.
    """
    rng = generator(seed, "shop")
    counts = {"user": shape.users, "bundle": shape.bundles, "item": shape.items}
    tastes = min(shape.tastes, *counts.values())
    # The entity at place p has taste p % tastes and is the more popular the lower p is.
    # Ids are a shuffle of the places, so that they give nothing away.
    id_at = {kind: rng.permutation(count).astype(np.int32) for kind, count in counts.items()}
    place_of = {kind: np.argsort(ids).astype(np.int32) for kind, ids in id_at.items()}

    def choose(chooser: str, activity: np.ndarray, chosen: str, draws: float, least: int) -> Csr:
        extra = max(round(draws) - least * len(activity), 0)
        lengths = least + rng.multinomial(extra, activity / activity.sum())
        rows = np.repeat(np.arange(len(activity), dtype=np.int32), lengths)
        taste = place_of[chooser][rows] % tastes
        strays = rng.random(len(rows), np.float32) >= shape.loyalty
        taste[strays] = rng.integers(tastes, size=strays.sum())
        members = (counts[chosen] - taste + tastes - 1) // tastes
        indices = (rng.random(len(rows)) ** SKEW * members).astype(np.int32) * tastes + taste
        return Csr.from_pairs(rows, id_at[chosen][indices], (len(activity), counts[chosen]))

    activity, breadth = rng.lognormal(0, 0.8, shape.users), rng.lognormal(0, 0.5, shape.bundles)
    bundle_item = choose("bundle", breadth, "item", shape.bundles * shape.bundle_size, least=2)
    user_item = choose("user", activity, "item", shape.user_item_pairs, least=0)
    sales = choose("user", activity, "bundle", shape.user_bundle_pairs, least=1)

    buyers, side = sales.row_ids(), np.digitize(rng.permutation(sales.pairs) / sales.pairs, SPLIT_ENDS)
    train, *held_out = (
        Csr.from_pairs(buyers[side == part], sales.indices[side == part], (shape.users, shape.bundles))
        for part in range(3)
    )
    ids = {
        kind: _names(kind, place_of[kind], tastes) if named else Vocabulary.numbered(count)
        for kind, count in counts.items()
    }
    return Dataset(
        Interactions.build(train, user_item, bundle_item), dict(zip(HELD_OUT, held_out, strict=True)), ids
    )
