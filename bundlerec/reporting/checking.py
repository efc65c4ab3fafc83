"""The `check` verb: whether a finished run is fit to serve."""

from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

from bundlerec.errors import UserError
from bundlerec.requests import CheckRequest, takes
from bundlerec.storage import METRICS_FILE, MODEL_FOLDER, read_json, read_manifest


def _judged_badly(metrics: dict[str, Any]) -> Iterator[str]:
    if metrics["objection"]:
        yield metrics["objection"]
        return
    for kind, found in metrics.get("orders", {}).items():
        if (best := found["best_on_validation"]) != "model":
            yield (
                f"for the {kind}, the baseline {best} beats it on validation; serve that with "
                f"complete ranker='{best}'"
            )
    if not metrics["support"]:  # a shop with no bundles
        return
    if metrics["leak"]["leaks"]:
        yield "its data leaks the held-out bundles, so its figures measure copying"
    if (heuristic := metrics["best_on_validation"]) != "model":
        yield f"the baseline {heuristic} beats it on validation; serve that with recommend ranker={heuristic}"
    chance = metrics["baselines"]["chance"]["valid"]
    if not any(value > chance[name] + 1e-9 for name, value in metrics["valid"].items()):
        yield "no metric is better than chance on validation"


def _losses(run: Path, earlier: Path, max_drop: float) -> Iterator[str]:
    """Signs that an export was cut short."""
    from bundlerec.data.dataset import Dataset
    from bundlerec.models.saved import model_folder

    def sizes(dataset: Dataset) -> dict[str, int]:
        interactions = dataset.interactions
        return {
            "users": interactions.users,
            "orders": len(dataset.events or ()),
            "bundles on offer": int((~dataset.withdrawn).sum()),
            "items in bundles": interactions.bundle_item.pairs,
            "user-bundle pairs": sum(p.pairs for p in (interactions.user_bundle, *dataset.held_out.values())),
            "user-item pairs": sum(p.pairs for p in (interactions.user_item, *dataset.held_items.values())),
        }

    read_manifest(model_folder(earlier), "model", verify=False)
    now, then = (Dataset.load(model_folder(folder)) for folder in (run, earlier))
    for (what, count), before in zip(sizes(now).items(), sizes(then).values(), strict=True):
        if count < (1 - max_drop) * before:
            yield (
                f"its data has {count:,} {what}, and that of {earlier} had {before:,}: was an export cut off?"
            )
    ends = now.split.last_sale, then.split.last_sale
    # A day's grace, since the last sales may have been cancelled since.
    if (
        max_drop < 1
        and ends[0]
        and ends[1]
        and (datetime.fromisoformat(ends[1]) - datetime.fromisoformat(ends[0])).days > 1
    ):
        yield f"its sales end at {ends[0]}, and those of {earlier} at {ends[1]}: was an export cut off?"


@takes(CheckRequest)
def check(request: CheckRequest) -> list[str]:
    """The reasons not to serve a run's model. An empty list is a pass."""
    run, against, folder = request.run, request.against, Path(request.run).expanduser()
    if not (folder / METRICS_FILE).exists():
        raise UserError(f"run={run} is not the folder of a finished run")
    metrics = read_json(folder / METRICS_FILE)
    if "support" not in metrics:
        raise UserError(f"run={run} is a refit, which holds nothing out: check its source")
    reasons = list(_judged_badly(metrics))
    try:
        read_manifest(folder / MODEL_FOLDER, "model")
    except UserError as error:
        return [*reasons, f"its model is damaged: {error}. Repeat its train command to rebuild it"]
    return [*reasons, *(_losses(folder, Path(against).expanduser(), request.max_drop) if against else ())]
