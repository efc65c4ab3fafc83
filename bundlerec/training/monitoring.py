"""TensorBoard curves. Rank 0 writes them, from values that are already reduced over the ranks."""

import resource
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import numpy as np
import torch
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from bundlerec.data.shop import Shop
from bundlerec.errors import UserError
from bundlerec.models.scoring import Scorer
from bundlerec.parallel.world import World

PROJECTED_ITEMS = 2000


def peak_memory(world: World) -> dict[str, float]:
    """The most that any rank has used, in megabytes."""
    unit = 1 if sys.platform == "darwin" else 1024
    peaks = {"host_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6}
    if world.device.type == "cuda":
        peaks["gpu_mb"] = torch.cuda.max_memory_allocated(world.device) / 1e6
    everyone = world.gather(peaks)
    return {name: max(rank[name] for rank in everyone) for name in peaks}


class Curves:
    def __init__(self, folder: Path, steps_done: int, world: World) -> None:
        # A resumed run repeats the steps since its checkpoint. TensorBoard hides their first copies.
        self._writer = (
            SummaryWriter(str(folder), purge_step=steps_done + 1, flush_secs=10) if world.is_main else None
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if self._writer:
            self._writer.close()

    def add(self, group: str, values: Mapping[str, float], step: int) -> None:
        if self._writer:
            for name, value in values.items():
                self._writer.add_scalar(f"{group}/{name}", value, step)

    def add_settings(self, settings: Mapping[str, Any], metrics: list[str]) -> None:
        """Fill the HParams tab. `add_hparams` would make a second run of it."""
        if self._writer:
            plain = {name: str(v) if v is None or isinstance(v, list) else v for name, v in settings.items()}
            for summary in hparams(plain, dict.fromkeys(metrics, 0.0)):
                self._writer._get_file_writer().add_summary(summary)

    def add_items(self, scorer: Scorer, shop: Shop) -> None:
        """The vectors of the best-selling items, for the projector."""
        try:
            vectors = scorer.vectors("item")
        except UserError:  # this model has none
            return
        relations = shop.relations
        sales = relations.item_user.lengths + relations.bundle_user.lengths @ relations.bundle_item.to_scipy()
        rows = np.argsort(-sales)[:PROJECTED_ITEMS]
        labels = [" ".join(label.split()) for label in shop.ids["item"].labels(rows)]  # one line each
        if self._writer:
            # A job killed after this point has left these files, and TensorBoard would say so on stdout.
            shutil.rmtree(Path(self._writer.log_dir, "00000"), ignore_errors=True)
            self._writer.add_embedding(vectors[rows], labels, tag="items")

    def flush(self) -> None:
        if self._writer:
            self._writer.flush()
