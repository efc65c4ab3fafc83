"""The `check` verb: whether a finished run is fit to serve."""

import os
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic import Field

from bundlerec.errors import UserError
from bundlerec.settings import Settings
from bundlerec.storage import METRICS_FILE, MODEL_FOLDER, read_json, read_manifest

MAX_DROP = 0.2


class _Request(Settings):
    max_drop: float = Field(ge=0, le=1)


def _judged_badly(metrics: dict[str, Any]) -> Iterator[str]:
    if metrics["objection"]:
        yield metrics["objection"]
        return
    if metrics["leak"]["leaks"]:
        yield "its data leaks the held-out bundles, so its figures measure copying"
    if (rule := metrics["best_on_validation"]) != "model":
        yield f"the rule {rule} beats it on validation; serve that with recommend ranker={rule}"
    chance = metrics["baselines"]["chance"]["valid"]
    if not any(value > chance[name] + 1e-9 for name, value in metrics["valid"].items()):
        yield "no metric is better than chance on validation"


def _losses(run: Path, earlier: Path, max_drop: float) -> Iterator[str]:
    """Signs that an export was cut short."""
    from bundlerec.data.shop import Shop  # which imports torch
    from bundlerec.serving.saved_model import model_folder

    def sizes(shop: Shop) -> dict[str, int]:
        relations = shop.relations
        return {
            "users": relations.users,
            "bundles on offer": int((~shop.withdrawn).sum()),
            "items in bundles": relations.bundle_item.pairs,
            "user-bundle pairs": sum(p.pairs for p in (relations.user_bundle, *shop.held_out.values())),
            "user-item pairs": sum(p.pairs for p in (relations.user_item, *shop.held_items.values())),
        }

    read_manifest(model_folder(earlier), "model", verify=False)
    now, then = (Shop.load(model_folder(folder)) for folder in (run, earlier))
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


def check(
    run: str | os.PathLike[str], against: str | os.PathLike[str] | None = None, max_drop: float = MAX_DROP
) -> list[str]:
    """The reasons not to serve the run's model. None is a pass.

    `against` is the last good run. This one's data may be smaller than that one's by the share `max_drop`.
    """
    request, folder = _Request.checked({"max_drop": max_drop}), Path(run).expanduser()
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
