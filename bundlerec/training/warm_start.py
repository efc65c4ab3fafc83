"""Starting from an earlier run's best weights, matched by id."""

import logging
from pathlib import Path

import numpy as np
import torch

from bundlerec.data.dataset import KINDS, Dataset
from bundlerec.errors import UserError
from bundlerec.formats import current_name
from bundlerec.models.saved import model_folder
from bundlerec.storage import read_manifest
from bundlerec.training.checkpoints import Checkpoints, stored_parts
from bundlerec.training.copies import BEST
from bundlerec.training.learner import Learner
from bundlerec.training.run_folder import CHECKPOINT_FOLDER

log = logging.getLogger(__name__)


def _has_seen_held_out_pairs(old: Dataset, new: Dataset, old_rows: dict[str, np.ndarray]) -> bool:
    if old.split.valid_from and new.split.valid_from:
        return old.split.valid_from > new.split.valid_from
    for pairs in new.held_out.values():
        users, bundles = pairs.row_ids(), pairs.indices
        seen = old.interactions.user_bundle.contains(old_rows["user"][users], old_rows["bundle"][bundles])
        if (seen & ~new.interactions.user_bundle.contains(users, bundles)).any():
            return True
    return False


def warm_start(learner: Learner, dataset: Dataset, run: Path) -> None:
    """Ids that the earlier run did not train keep their fresh rows. The optimizers start afresh."""
    world, setting = learner.world, f"warm_start={run}"
    name = world.on_main(lambda: read_manifest(model_folder(run), "model"))["config"]["name"]
    if name != learner.config.name:
        raise UserError(f"{setting} holds model={name}, not {learner.config.name}")
    old = Dataset.load(model_folder(run))
    old_rows = {kind: dataset.ids[kind].rows_in(old.ids[kind]) for kind in KINDS}
    if _has_seen_held_out_pairs(old, dataset, old_rows):
        raise UserError(
            f"{setting} was trained on sales that this data holds out, so validation would flatter it. "
            "Start from a run of `train`, not of `refit`, whose cut is no later"
        )
    if (newest := Checkpoints(run / CHECKPOINT_FOLDER, world).newest()) is None:
        raise UserError(f"{setting} has no checkpoint; keep its {CHECKPOINT_FOLDER}/ folder")

    folder, manifest = newest
    weights = {f"{BEST}/{shard.name}": shard for shard in learner.weights()}
    if weights.keys() != {
        current_name(n, manifest)
        for e in manifest["files"].values()
        for n in e["first_rows"]
        if n.startswith(BEST)
    }:
        raise UserError(f"{setting} has other layers than this model: give it the same model settings")
    for (shard_name, tensor, rows), stored, first in stored_parts(folder, manifest, weights):
        if stored.shape[rows is not None :] != tensor.shape[rows is not None :]:
            raise UserError(f"{setting} has other widths than this model: give it the same model.dim")
        if rows is None:
            tensor.copy_(stored)
        elif (kind := shard_name.split("/")[1].removesuffix("s")) in old_rows:
            indices = old_rows[kind][rows.start : rows.stop] - first
            found = np.flatnonzero((indices >= 0) & (indices < len(stored)))
            tensor[torch.from_numpy(found)] = stored[indices[found]].to(tensor.device)
    learner.engine.adopt()
    counts = {kind: [getattr(s.training, f"{kind}s") for s in (old, dataset)] for kind in KINDS}
    fresh = {
        kind: (old_rows[kind][:now] < 0) | (old_rows[kind][:now] >= then)
        for kind, (then, now) in counts.items()
    }
    new = (f"{rows.sum():,} {kind}s" for kind, rows in fresh.items())
    log.info("warm start from %s; new since: %s", run, ", ".join(new))
