"""Epochs, validation, early stopping, phases and checkpoints, for every model and every layout."""

import logging
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from bundlerec.data.prepared import PreparedDataset
from bundlerec.errors import DivergedError, Stopped, UserError
from bundlerec.evaluation.evaluator import Evaluator
from bundlerec.evaluation.task import Task, task_of
from bundlerec.models.base import Step
from bundlerec.models.saved import SavedModel
from bundlerec.training.allocator import HeapWatch, reusing_memory
from bundlerec.training.checkpoints import Checkpoints
from bundlerec.training.config import TrainConfig
from bundlerec.training.copies import WeightCopies
from bundlerec.training.learner import Learner, StepLosses, TensorShard
from bundlerec.training.loading import Loader, Turn, usual_workers
from bundlerec.training.monitoring import Curves, peak_memory
from bundlerec.training.progress import Progress, Record, standard_error
from bundlerec.training.run_folder import CHECKPOINT_FOLDER, SCRATCH_FOLDER
from bundlerec.training.stopping import StopSignal
from bundlerec.training.warm_start import warm_start

log = logging.getLogger(__name__)

GPU_STEPS_UNREAD = 32
CATCHING_UP = 0.4
SAVING_SHARE = 0.1  # large checkpoints are spaced so that they take at most this much of the time


class Recipe(NamedTuple):
    """What validation chose in an earlier run, for one that has none."""

    phases: list[str]  # of each epoch
    kept: dict[str, Tensor]  # what was fitted on validation, such as a re-ranker
    orders: "Recipe | None" = None  # the same for the order model


class Exported(NamedTuple):
    tensors: dict[str, Tensor]
    files: Mapping[Tensor, Path]  # of those that are mapped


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
        self._heads = learner.model.independent_heads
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
        self.progress = Progress.stored(stored or {})
        if config.warm_start and not stored:
            warm_start(learner, prepared.dataset, Path(config.warm_start).expanduser())
        if stored:
            learner.adopt(state, self.progress.step)
            log.info("resuming from step %d, in epoch %d", self.progress.step, self.progress.epoch + 1)
        self._saved_step, self._saved_at = self.progress.step, time.monotonic()
        self._started, self._saving_seconds = self._saved_at - self.progress.seconds, 0.0
        self._unread: list[StepLosses] = []
        self._heap = HeapWatch()

    def _state(self) -> list[TensorShard]:
        return [*self._learner.shards(), *self._copies.shards]

    def _phase(self) -> str | None:
        """That of the epoch to come, or None at the end."""
        progress = self.progress
        if self._recipe:
            return next(iter(self._recipe.phases[progress.epoch :]), None)
        if progress.epoch >= self._config.epochs:
            return None
        if not self._heads:
            return next(iter(self._phases[progress.phase :]), None)
        records = {head: progress.heads.setdefault(head, Record()) for head in self._heads}
        patience = self._learner.config.patience
        return "+".join(head for head, record in records.items() if record.stale_epochs < patience) or None

    def _heads_in(self, phase: str) -> list[str]:
        return phase.split("+") if self._heads else []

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
                for head in self._heads_in(phase) or [None]:  # type: ignore[list-item]
                    self._copies.keep_as_best(head)
                progress.best_epoch, progress.seconds = progress.epoch, time.monotonic() - self._started
            else:
                self._validate(phase, curves)
            # The first checkpoint comes early, so that a folder that cannot take one is found out early.
            self._save_if_due(curves, stop, progress.epoch == 1)

    def export(self, users: np.ndarray | None = None, heads: Sequence[str] = ()) -> Exported:
        """With `users` or `heads`, only those need to be scored or to score."""
        interactions = self._dataset.training if self._valid.carts else self._dataset.interactions
        return Exported(*self._learner.export(interactions, self._scratch, users, heads))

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
                self._heap.after_step()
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

    def _measured(self, heads: Sequence[str]) -> dict[str | None, tuple[dict[str, float], dict[str, float]]]:
        """For each of the `heads`, or for the model as None: its metrics, and those among new bundles."""
        task, evaluator = self._valid, Evaluator(self._valid, self._world)
        with self._copies.averaged():
            tensors = self.export(np.flatnonzero(task.ground_truth.lengths), heads).tensors
            model = SavedModel(self._learner.config, tensors, self._dataset, self._world.device)
            scorer = model.scorer(task.interactions)
            scorers: Any = {head: scorer.heads[head] for head in heads} or {None: scorer}
            metrics, among_new = (
                evaluator.measure_each([*scorers.values()]),
                [dict[str, float]()] * len(scorers),
            )
            if self._new_bundles is not None:
                among_new = evaluator.measure_each([*scorers.values()], self._new_bundles)
        return dict(zip(scorers, zip(metrics, among_new, strict=True), strict=True))

    def _validate(self, phase: str, curves: Curves) -> None:
        progress, began, monitor = self.progress, time.monotonic(), self._config.monitor
        measured, users = (
            self._measured(self._heads_in(phase)),
            np.count_nonzero(self._valid.ground_truth.lengths),
        )
        scores, improved = {}, []
        for head, found in measured.items():
            terms = [metrics[name] for metrics in found if metrics for name in monitor]
            scores[head], noise = (
                sum(terms),
                self._learner.config.min_gain * standard_error(terms, int(users)),
            )
            if head:  # one that trails far behind adds little to the others, so it must gain more to go on
                lead = max(record.best_score for record in progress.heads.values()) - scores[head]
                noise = max(noise, CATCHING_UP * lead) if noise else 0
            if (progress.heads[head] if head else progress).add(progress.epoch, scores[head], noise):
                improved.append(head)
                self._copies.keep_as_best(head)
            if head:
                curves.add(f"valid_{head}", found[0], progress.step)
        metrics, among_new = measured[max(scores, key=scores.__getitem__)]
        progress.seconds = time.monotonic() - self._started
        entry = {"epoch": progress.epoch, "phase": phase, "best": bool(improved), "seconds": progress.seconds}
        if self._heads:
            entry |= {"best_heads": improved, "head_scores": scores}
            progress.best_epoch = max(record.best_epoch for record in progress.heads.values())
        progress.curve.append(entry | {"validation_seconds": time.monotonic() - began} | metrics)
        curves.add("valid", metrics, progress.step)
        curves.add("valid_among_new_bundles", among_new, progress.step)
        curves.add("memory", peak_memory(self._world), progress.step)
        shown = "  ".join(f"{name} {metrics[name]:.4f}" for name in monitor)
        log.info("epoch %d (%s)  valid %s%s", progress.epoch, phase, shown, "  best" if improved else "")
        if progress.stale_epochs >= self._learner.config.patience:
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
