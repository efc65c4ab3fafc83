"""The `train` verb: from settings to a run folder."""

import logging
import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import Tensor

from bundlerec.data.dataset import Dataset
from bundlerec.data.prepare import open_dataset
from bundlerec.errors import DivergedError, UserError
from bundlerec.evaluation.evaluator import report, sampled
from bundlerec.evaluation.metrics import METRICS
from bundlerec.models.base import LearnedConfig
from bundlerec.parallel.layout import Layout
from bundlerec.parallel.world import World, join_world
from bundlerec.serving.saved_model import MODEL_FOLDER, save_model, scorer_of
from bundlerec.storage import read_json, write_json
from bundlerec.training.allocator import reusing_memory
from bundlerec.training.config import TrainConfig, as_override, compose_config
from bundlerec.training.learner import Learner
from bundlerec.training.loop import Loop, Progress
from bundlerec.training.monitoring import Curves, peak_memory
from bundlerec.training.run_folder import claim
from bundlerec.training.stopping import StopSignal

log = logging.getLogger(__name__)

METRICS_FILE = "metrics.json"


def train(
    *overrides: str, data: str | os.PathLike[str], out: str | os.PathLike[str], **settings: Any
) -> dict[str, Any]:
    """Train, stop early on validation, test the best model once, and return the content of `metrics.json`.

    Settings are keywords or Hydra overrides: `train("model.dim=32", data="youshu", out="runs/a", seed=1)`.
    The same call resumes a run that was cut short.
    """
    config = compose_config([*(as_override(key, value) for key, value in settings.items()), *overrides])
    # A rule has no weights to place.
    learns = isinstance(config.model, LearnedConfig)
    layout = config.parallel.resolved() if learns else Layout(tables="local", engine="plain")
    folder = Path(out).expanduser()
    stop = StopSignal()
    with stop.listening(), join_world(config.device, layout.needs_group) as world, ExitStack() as held:
        with world.together():
            layout.import_libraries(world)
            # One rank of each node checks the checksums for all of them.
            dataset = open_dataset(os.fspath(data), config.item_history, verify=world.local_rank == 0)
        if len(set(world.gather(dataset.fingerprint))) > 1:
            raise UserError(f"data={data} is not the same data on every node")
        world.on_main(lambda: held.enter_context(claim(folder, config, os.fspath(data), dataset.fingerprint)))
        with world.together():
            if not folder.is_dir():
                raise UserError(f"out={folder} must be on a file system that all nodes share")
        if world.on_main((folder / METRICS_FILE).exists):
            log.info("%s is already trained", folder)
        else:
            held.enter_context(reusing_memory())
            _train(config, layout, dataset, folder, world, stop)
        return world.on_main(lambda: read_json(folder / METRICS_FILE))


def _train(
    config: TrainConfig, layout: Layout, dataset: Dataset, folder: Path, world: World, stop: StopSignal
) -> None:
    shop, name = dataset.shop, config.model.name
    log.info("%s on %d users, %d bundles and %d items", name, *map(len, shop.ids.values()))
    loop = None
    if isinstance(config.model, LearnedConfig):
        log.info("%d x %s, %s tables, %s engine", world.size, world.device.type, layout.tables, layout.engine)
        learner = Learner(config.model, shop.relations, layout, config.seed, world)
        log.info("a step reads %s", "a sample of the graph" if learner.model.sampled else "the whole graph")
        loop = Loop(config, learner, dataset, folder)
    progress = loop.progress if loop else Progress()

    with Curves(folder / "tensorboard", progress.step, world) as curves:
        curves.add_settings(
            config.decisive(), [f"{group}/{m}" for group in ("best", "test") for m in METRICS]
        )
        tensors: dict[str, Tensor] = {}
        files: Mapping[Tensor, Path] = {}
        if loop:
            try:
                with stop.deferred():
                    loop.run(curves, stop)
            except DivergedError as error:
                kept = (
                    f"The last good checkpoint is {saved[-1]}"
                    if (saved := loop.checkpoints.saved())
                    else "No checkpoint was saved"
                )
                raise DivergedError(f"{error}, so training stopped. {kept}. Try a lower model.lr") from error
            tensors, files, *_ = loop.export()

        scorer = scorer_of(config.model, shop.relations, tensors, world.device)
        results = report(scorer, sampled(shop, config.test_users), world)
        curves.add("best", results["valid"], progress.step)
        curves.add("test", results["test"], progress.step)

    metrics = {
        "model": name,
        **results,
        "train_seconds": progress.seconds,
        "epochs": progress.epoch,
        "best_epoch": progress.best_epoch,
        "peak_memory": peak_memory(world),
        "curve": progress.curve,
    }
    world.on_main(lambda: save_model(folder / MODEL_FOLDER, config.model, tensors, shop, files))
    world.on_main(lambda: write_json(folder / METRICS_FILE, metrics))  # last: it marks the run as finished
