"""The `demo` verb: a generated shop, trained on and served, with no network."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from bundlerec.data.dataset import write_dataset
from bundlerec.data.generated import ShopShape, generate_shop
from bundlerec.errors import UserError
from bundlerec.jobs.train import train
from bundlerec.parallel.world import launched
from bundlerec.requests import PathName
from bundlerec.serving.verbs import load

SHOWN_USERS, SHOWN_BUNDLES, SHOWN_ITEMS = 3, 4, 5


@dataclass(frozen=True)
class Demo:
    metrics: dict[str, Any]
    recommendations: pa.Table
    composed: pa.Table | None  # None for a model that only ranks


def demo(*overrides: str, out: PathName | None = None, **settings: Any) -> Demo:
    """Train on a generated shop, and recommend for a few of its users.

    Args:
        overrides, settings: As for `train`.
        out: A folder in which to keep the run.
    """
    if launched():
        raise UserError("the demo runs on one process; under torchrun, use train")
    dataset = generate_shop(ShopShape(), named=True)
    with tempfile.TemporaryDirectory() as scratch:
        run = out or Path(scratch) / "run"
        metrics = train(*overrides, data=write_dataset(dataset, Path(scratch) / "shop"), out=run, **settings)
        regulars = np.flatnonzero(dataset.interactions.user_bundle.lengths >= 5)[:SHOWN_USERS]
        users = dataset.ids["user"].ids_of(regulars).to_pylist()
        model = load(run)
        composed = (
            model.generate(users[0], size=SHOWN_ITEMS, new_only=True) if model.scorer.generates else None
        )
        return Demo(metrics, model.recommend(users, k=SHOWN_BUNDLES), composed)
