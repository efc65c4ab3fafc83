"""The `demo` verb: a generated shop, trained on and served, with no network."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from bundlerec.data.generated_export import demo_export
from bundlerec.errors import UserError
from bundlerec.importing.job import import_data
from bundlerec.jobs.train import train
from bundlerec.parallel.world import launched
from bundlerec.requests import PathName
from bundlerec.serving.verbs import load

SHOWN_USERS, SHOWN_BUNDLES, SHOWN_ITEMS, SHOWN_PROPOSALS = 3, 4, 5, 3
CART = "0001"


@dataclass(frozen=True)
class Demo:
    metrics: dict[str, Any]
    recommendations: pa.Table
    composed: pa.Table | None  # None for a model that only ranks
    completed: pa.Table | None  # None, like the next, unless the run learns from orders
    proposed: pa.Table | None


def demo(*overrides: str, out: PathName | None = None, **settings: Any) -> Demo:
    """Train on a generated shop, and ask it a few things.

    Args:
        overrides, settings: As for `train`.
        out: A folder in which to keep the run.
    """
    if launched():
        raise UserError("the demo runs on one process; under torchrun, use train")
    with tempfile.TemporaryDirectory() as scratch:
        demo_export(files := Path(scratch) / "export")
        tables = {"orders": "orders.csv", "bundle_item": "catalogue.csv", "items": "products.csv"}
        import_data(**{table: files / name for table, name in tables.items()}, out=Path(scratch) / "shop")
        run = out or Path(scratch) / "run"
        metrics, model = train(*overrides, data=Path(scratch) / "shop", out=run, **settings), load(run)
        regulars = np.flatnonzero(model.dataset.interactions.user_bundle.lengths >= 5)[:SHOWN_USERS]
        users = model.dataset.ids["user"].ids_of(regulars).to_pylist()
        return Demo(
            metrics,
            model.recommend(users, k=SHOWN_BUNDLES),
            model.generate(users[0], size=SHOWN_ITEMS, new_only=True) if model.scorer.generates else None,
            model.complete([CART], k=SHOWN_ITEMS) if model.learned_orders else None,
            model.propose(SHOWN_PROPOSALS) if model.learned_orders else None,
        )
