"""TensorBoard curves. Rank 0 writes them, from values that are already reduced over the ranks."""

import io
import logging
import os
import resource
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import numpy as np
import torch
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard.summary import hparams

from bundlerec.data.dataset import Dataset
from bundlerec.errors import UserError
from bundlerec.parallel.world import World
from bundlerec.ranking.scorer import Scorer

log = logging.getLogger(__name__)

FLUSH_SECONDS = 10
PROJECTED_ITEMS = 2000
PROJECTOR_CONFIG = (
    b'embeddings { tensor_name: "items" tensor_path: "tensors.tsv" metadata_path: "metadata.tsv" }\n'
)


def peak_memory(world: World) -> dict[str, float]:
    """The most that any rank has used, in megabytes."""
    unit = 1 if sys.platform == "darwin" else 1024
    peaks = {"host_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6}
    if world.device.type == "cuda":
        peaks["gpu_mb"] = torch.cuda.max_memory_allocated(world.device) / 1e6
    everyone = world.gather(peaks)
    return {name: max(rank[name] for rank in everyone) for name in peaks}


class Curves:
    """A curve is not worth a run, so one that cannot be written is reported once and given up.

    torch's `SummaryWriter` writes on a thread, which dies with a traceback when the disk is full.
    """

    def __init__(self, folder: Path, steps_done: int, world: World) -> None:
        self._folder, self._writing = folder, world.is_main
        self._file = folder / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        self._unwritten, self._flushed_at = io.BytesIO(), 0.0
        self._write(file_version="brain.Event:2")
        # A resumed run repeats the steps since its checkpoint. TensorBoard hides their first copies.
        self._write(step=steps_done + 1, session_log=SessionLog(status=SessionLog.START))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.flush()

    def _write(self, **event: Any) -> None:
        if self._writing:
            RecordWriter(self._unwritten).write(Event(wall_time=time.time(), **event).SerializeToString())
            if time.monotonic() - self._flushed_at > FLUSH_SECONDS:
                self.flush()

    def _save(self, file: Path, content: bytes, mode: str = "wb") -> None:
        try:
            if self._writing:
                self._folder.mkdir(exist_ok=True)
                with file.open(mode) as stream:
                    stream.write(content)
        except OSError as error:
            log.warning("cannot write %s: %s. The run goes on without curves", file, error.strerror)
            self._writing = False

    def flush(self) -> None:
        self._save(self._file, self._unwritten.getvalue(), "ab")
        self._unwritten, self._flushed_at = io.BytesIO(), time.monotonic()

    def add(self, group: str, values: Mapping[str, float], step: int) -> None:
        if self._writing and values:
            scalars = [Summary.Value(tag=f"{group}/{name}", simple_value=v) for name, v in values.items()]
            self._write(step=step, summary=Summary(value=scalars))

    def add_settings(self, settings: Mapping[str, Any], metrics: list[str]) -> None:
        """Fill the HParams tab."""
        plain = {name: str(v) if v is None or isinstance(v, list) else v for name, v in settings.items()}
        for summary in hparams(plain, dict.fromkeys(metrics, 0.0)):
            self._write(summary=summary)

    def add_items(self, scorer: Scorer, dataset: Dataset) -> None:
        """The vectors of the best-selling items, for the projector."""
        try:
            vectors = scorer.vectors("item")
        except UserError:  # this model has none
            return
        interactions = dataset.interactions
        sales = (
            interactions.item_user.lengths
            + interactions.bundle_user.lengths @ interactions.bundle_item.to_scipy()
        )
        rows = np.argsort(-sales)[:PROJECTED_ITEMS]
        labels = "".join(" ".join(label.split()) + "\n" for label in dataset.ids["item"].labels(rows))
        np.savetxt(numbers := io.BytesIO(), vectors[rows].cpu().numpy(), "%.6g", "\t")
        self._save(self._folder / "tensors.tsv", numbers.getvalue())
        self._save(self._folder / "metadata.tsv", labels.encode())
        self._save(self._folder / "projector_config.pbtxt", PROJECTOR_CONFIG)
