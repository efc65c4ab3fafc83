"""Epochs, validation, early stopping, phases and checkpoints, for every model and every layout."""

import logging
import sys
import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from bundlerec.data.prepared import PreparedDataset
from bundlerec.errors import DivergedError, Stopped, UserError
from bundlerec.evaluation.evaluator import Evaluator
from bundlerec.evaluation.fitting import fitting_examples, split_validation
from bundlerec.evaluation.task import Task, task_of
from bundlerec.models.base import Step
from bundlerec.models.common.exported import under
from bundlerec.models.saved import SavedModel
from bundlerec.ranking.scorer import RERANKER, Scorer
from bundlerec.training.allocator import reusing_memory
from bundlerec.training.checkpoints import Checkpoints
from bundlerec.training.config import TrainConfig
from bundlerec.training.copies import WeightCopies
from bundlerec.training.learner import Learner, StepLosses, TensorShard
from bundlerec.training.loading import Loader, Turn, usual_workers
from bundlerec.training.monitoring import Curves, peak_memory
from bundlerec.training.run_folder import CHECKPOINT_FOLDER, SCRATCH_FOLDER
from bundlerec.training.stopping import StopSignal
from bundlerec.training.warm_start import warm_start

log = logging.getLogger(__name__)

GPU_STEPS_UNREAD = 32
SAVING_SHARE = 0.1  # large checkpoints are spaced so that they take at most this much of the time


class Recipe(NamedTuple):
    """What validation chose in an earlier run, for one that has none."""

    phases: list[str]  # of each epoch
    kept: dict[str, Tensor]  # what was fitted on validation, such as a re-ranker
    orders: "Recipe | None" = None  # the same for the order model


class Exported(NamedTuple):
    tensors: dict[str, Tensor]
    files: Mapping[Tensor, Path]
    scorer: Scorer
    task: Task  # the validation pairs that played no part in the scorer


@dataclass
class Progress:
    """With the weights and the optimizer state, all that a run needs in order to go on."""

    step: int = 0
    epoch: int = 0
    offset: int = 0  # records of this epoch already trained on
    phase: int = 0
    best_score: float = -1.0
    best_epoch: int = 0
    stale_epochs: int = 0
    seconds: float = 0.0
    curve: list[dict[str, Any]] = field(default_factory=list)


class Loop:
    def __init__(
        self,
        config: TrainConfig,
        learner: Learner,
        prepared: PreparedDataset,
        folder: Path,
        recipe: Recipe | None,
        carts: Task | None = None,
    ) -> None:
        """It validates on held-out bundles, or on `carts` if they are given."""
        self._config, self._learner = config, learner
        self._scratch = folder.parent / SCRATCH_FOLDER / folder.name if carts else folder / SCRATCH_FOLDER
        self.checkpoints = Checkpoints(folder / CHECKPOINT_FOLDER, learner.world)
        self._world, self._phases = learner.world, learner.model.phases
        if learner.model.stream not in prepared.streams:
            raise UserError(
                f"model={config.model.name} learns from orders, and this data has none: import it (again)"
            )
        self._shards = prepared.streams[learner.model.stream]
        self._batch_size = learner.config.batch_size_for(self._shards.records)
        self._epoch_records = min(
            self._shards.records, self._batch_size * (config.epoch_steps or sys.maxsize)
        )
        self._dataset, self._recipe = prepared.dataset, recipe
        self._valid = carts or task_of(prepared.dataset, "valid", config, config.valid_users)
        # Where the held-out pairs are mostly new bundles, a model that ranks those below the old ones scores
        # zero at every epoch. How well it ranks them among themselves then still tells the epochs apart.
        unsold, wanted = prepared.dataset.interactions.never_bought, self._valid.ground_truth.indices
        self._new_bundles = unsold if not carts and unsold[wanted].sum() > len(wanted) / 2 else None
        self._copies = WeightCopies(learner)

        stored = self.checkpoints.load(state := self._state())
        self.progress = Progress(**stored or {})
        if config.warm_start and not stored:
            warm_start(learner, prepared.dataset, Path(config.warm_start).expanduser())
        if stored:
            learner.adopt(state, self.progress.step)
            log.info("resuming from step %d, in epoch %d", self.progress.step, self.progress.epoch + 1)
        self._saved_step, self._saved_at = self.progress.step, time.monotonic()
        self._started, self._saving_seconds = self._saved_at - self.progress.seconds, 0.0
        self._unread: list[StepLosses] = []

    def _state(self) -> list[TensorShard]:
        return [*self._learner.shards(), *self._copies.shards]

    def _phase(self) -> str | None:
        """That of the epoch to come, or None at the end."""
        progress = self.progress
        if self._recipe:
            return next(iter(self._recipe.phases[progress.epoch :]), None)
        return (
            next(iter(self._phases[progress.phase :]), None) if progress.epoch < self._config.epochs else None
        )

    def run(self, curves: Curves, stop: StopSignal) -> None:
        """Train to the end, and leave the best weights in the learner."""
        workers = self._config.parallel.workers
        workers = usual_workers(self._world) if workers is None else workers
        if workers:
            log.info("%d loader workers for each rank", workers)
        try:
            with stop.deferred(), reusing_memory():
                loader = Loader(self._learner, self._shards, self._batch_size, self._config.seed, workers)
                with closing(loader):
                    self._run_epochs(loader, curves, stop)
                self._save_if_due(curves, stop, True)
        except DivergedError as error:
            saved, rate = self.checkpoints.saved(), "orders.lr" if self._valid.carts else "model.lr"
            kept = f"The last good checkpoint is {saved[-1]}" if saved else "No checkpoint was saved"
            raise DivergedError(f"{error}, so training stopped. {kept}. Try a lower {rate}") from error
        self._copies.restore_best()
        del self._copies  # twice the tables, which the final export has use for

    def _run_epochs(self, loader: Loader, curves: Curves, stop: StopSignal) -> None:
        progress = self.progress
        while phase := self._phase():
            self._train_epoch(loader, phase, curves, stop)
            self._copies.add_to_mean(progress.epoch)
            if self._recipe:
                log.info("epoch %d of %d (%s)", progress.epoch, len(self._recipe.phases), phase)
                self._copies.keep_as_best()
                progress.best_epoch, progress.seconds = progress.epoch, time.monotonic() - self._started
            else:
                self._validate(phase, curves)
            # The first checkpoint comes early, so that a folder that cannot take one is found out early.
            self._save_if_due(curves, stop, progress.epoch == 1)

    def export(self, everyone: bool = True) -> Exported:
        """Unless it is for `everyone`, it can score only the validation users, and only as known users."""
        task, world = self._valid, self._world
        users = None if everyone else np.flatnonzero(task.ground_truth.lengths)
        tensors, files = self._learner.export(
            self._dataset.training if task.carts else self._dataset.interactions, self._scratch, users
        )
        scorer = SavedModel(self._learner.config, tensors, self._dataset, world.device).scorer(
            task.interactions
        )
        if self._recipe:
            tensors |= self._recipe.kept
        elif scorer.reranker:
            fitting, task = split_validation(task)
            scorer.reranker.fit(fitting_examples([scorer], fitting, world)[0], final=everyone)
            tensors |= under(RERANKER, scorer.reranker.state())
        return Exported(tensors, files, scorer, task)

    def _turns(self, phase: str) -> list[Turn]:
        """What is left of the epoch."""
        progress = self.progress
        offsets = enumerate(range(progress.offset, self._epoch_records, self._batch_size), progress.step)
        return [Turn(Step(self._config.seed, n, phase), progress.epoch, offset) for n, offset in offsets]

    def _train_epoch(self, loader: Loader, phase: str, curves: Curves, stop: StopSignal) -> None:
        progress, world = self.progress, self._world
        bar = tqdm(
            desc=f"epoch {progress.epoch + 1}",
            initial=progress.offset,
            total=self._epoch_records,
            unit=f" {self._learner.model.stream}",
            leave=False,
            disable=None if self._config.progress and world.is_main else True,
        )
        with bar, closing(loader.plans(turns := self._turns(phase))) as plans:
            began = time.monotonic()
            for plan, (step, _, offset) in zip(plans, turns, strict=True):
                size = min(self._batch_size, self._shards.records - offset)
                self._unread.append(self._learner.step(plan, step))
                progress.step += 1
                progress.offset += size
                if world.device.type == "cpu" or len(self._unread) == GPU_STEPS_UNREAD:
                    bar.set_postfix(self._read_losses(curves), refresh=False)
                curves.add("speed", {"records_per_second": size / (time.monotonic() - began)}, progress.step)
                bar.update(size)
                if progress.offset < self._epoch_records:
                    self._save_if_due(curves, stop)
                began = time.monotonic()
        self._read_losses(curves)
        progress.epoch += 1
        progress.offset = 0

    def _read_losses(self, curves: Curves) -> dict[str, float]:
        losses: dict[str, float] = {}
        while self._unread:
            report = self._unread.pop(0)
            losses = report.read()
            curves.add("loss", losses | {"total": sum(losses.values())}, report.step)
        return losses

    def _validate(self, phase: str, curves: Curves) -> None:
        progress, began = self.progress, time.monotonic()
        with self._copies.averaged():
            *_, scorer, task = self.export(everyone=False)
            evaluator = Evaluator(task, self._world)
            metrics = evaluator.measure(scorer)
            among_new = {} if self._new_bundles is None else evaluator.measure(scorer, self._new_bundles)
        score = sum(metrics[name] + among_new.get(name, 0) for name in self._config.monitor)
        improved, progress.seconds = score > progress.best_score, time.monotonic() - self._started
        times = {"seconds": progress.seconds, "validation_seconds": time.monotonic() - began}
        progress.curve.append({"epoch": progress.epoch, "phase": phase, "best": improved, **times, **metrics})
        curves.add("valid", metrics, progress.step)
        curves.add("valid_among_new_bundles", among_new, progress.step)
        curves.add("memory", peak_memory(self._world), progress.step)
        shown = "  ".join(f"{name} {metrics[name]:.4f}" for name in self._config.monitor)
        log.info("epoch %d (%s)  valid %s%s", progress.epoch, phase, shown, "  best" if improved else "")

        progress.stale_epochs += 1
        if improved:
            progress.best_score, progress.best_epoch, progress.stale_epochs = score, progress.epoch, 0
            self._copies.keep_as_best()
        elif progress.stale_epochs >= self._learner.config.patience:
            progress.phase, progress.stale_epochs = progress.phase + 1, 0
            self._copies.restore_best()

    def _save_if_due(self, curves: Curves, stop: StopSignal, always: bool = False) -> None:
        """The ranks decide together, so a signal to any one of them saves all at the same step."""
        wait = self._config.checkpoint_seconds
        late = time.monotonic() - self._saved_at >= (wait and max(wait, self._saving_seconds / SAVING_SHARE))
        due, stopping = self._world.sum(torch.tensor([int(late or always), int(stop.received)])).tolist()
        if (due or stopping) and self._saved_step < self.progress.step:
            self._read_losses(curves)
            curves.flush()
            began = time.monotonic()
            self.progress.seconds = began - self._started
            self.checkpoints.save(self.progress.step, self._state(), asdict(self.progress))
            self._saved_step, self._saved_at = self.progress.step, time.monotonic()
            self._saving_seconds = self._saved_at - began
        if stopping:
            raise Stopped(
                f"stopped by a signal, and saved step {self.progress.step}; the same command resumes"
            )
