"""The `check` verb: whether a finished run is fit to serve."""

import os
from pathlib import Path

from bundlerec.errors import UserError
from bundlerec.storage import METRICS_FILE, read_json


def check(run: str | os.PathLike[str]) -> list[str]:
    """The reasons not to serve the run's model. None is a pass."""
    if not (file := Path(run).expanduser() / METRICS_FILE).exists():
        raise UserError(f"run={run} is not the folder of a finished run")
    metrics = read_json(file)
    if "support" not in metrics:
        raise UserError(f"run={run} is a refit, which holds nothing out: check its source")
    if metrics["objection"]:
        return [metrics["objection"]]
    rule = metrics["best_on_validation"]
    reasons = {
        "its data leaks the held-out bundles, so its figures measure copying": metrics["leak"]["leaks"],
        f"the rule {rule} beats it on validation; serve that with recommend ranker={rule}": rule != "model",
    }
    return [reason for reason, holds in reasons.items() if holds]
