"""Epochs, validation, early stopping, phases and checkpoints, for every model and every layout."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor
from tqdm import tqdm

from bundlerec.data.csr import Csr
from bundlerec.data.dataset import Dataset
from bundlerec.data.stream import batches
from bundlerec.evaluation.evaluator import Evaluator
from bundlerec.evaluation.mixing import MixFitter, split_validation
from bundlerec.models.base import Step
from bundlerec.models.mixture import MIX, Mixture
from bundlerec.models.scoring import Scorer
from bundlerec.training.checkpoints import Checkpoints
from bundlerec.training.config import TrainConfig
from bundlerec.training.learner import Learner, Piece
from bundlerec.training.monitoring import Curves, peak_memory

log = logging.getLogger(__name__)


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
        self, config: TrainConfig, learner: Learner, dataset: Dataset, checkpoints: Checkpoints
    ) -> None:
        self._config, self._learner, self._checkpoints = config, learner, checkpoints
        self._world, self._phases = learner.world, learner.model.phases
        self._shards = dataset.streams[learner.model.stream]
        self._batch_size = learner.config.batch_size_for(self._shards.records)
        self._valid = dataset.shop.held_out["valid"]
        # Where the answers are mostly new bundles, a model that ranks those below the old ones scores zero
        # at every epoch. How well it ranks them among themselves then still tells the epochs apart.
        unsold = dataset.shop.relations.never_bought
        self._new_bundles = unsold if unsold[self._valid.indices].mean() > 0.5 else None
        self._best = self._copy_of_weights("best")
        self._mean = self._copy_of_weights("mean") if learner.config.averaging else []

        stored = checkpoints.load(self._state())
        self.progress = Progress(**stored or {})
        if stored:
            learner.set_steps(self.progress.step)
            log.info("resuming from step %d, in epoch %d", self.progress.step, self.progress.epoch + 1)
        self._saved_step, self._saved_at = self.progress.step, time.monotonic()
        self._started = self._saved_at - self.progress.seconds

    def _copy_of_weights(self, label: str) -> list[Piece]:
        return [
            Piece(f"{label}/{name}", tensor.to("cpu", copy=True), rows)
            for name, tensor, rows in self._learner.weights()
        ]

    def _state(self) -> list[Piece]:
        return [*self._learner.pieces(), *self._best, *self._mean]

    def run(self, curves: Curves) -> None:
        """Train to the end, and leave the best weights in the learner."""
        progress = self.progress
        while progress.epoch < self._config.epochs and progress.phase < len(self._phases):
            self._train_epoch(curves)
            self._validate(curves)
            # The first checkpoint comes early, so that a folder that cannot take one is found out early.
            if progress.epoch == 1 or self._checkpoint_is_due():
                self._save(curves)
        if self._saved_step < progress.step:
            self._save(curves)
        self._restore_best()

    def export(self) -> tuple[dict[str, Tensor], Scorer, Csr]:
        """The model's tensors, its scorer, and the validation pairs that played no part in either."""
        model, tensors, answers = self._learner.model, self._learner.export(), self._valid
        scorer = model.scorer(self._learner.config, model.relations, tensors)
        if isinstance(scorer, Mixture):
            fitting, answers = split_validation(answers)
            tensors[MIX] = scorer.weights = MixFitter(scorer, fitting, self._world).weights()
        return tensors, scorer, answers

    def _train_epoch(self, curves: Curves) -> None:
        progress, world, seed, records = self.progress, self._world, self._config.seed, self._shards.records
        phase = self._phases[progress.phase]
        stream = batches(
            self._shards, self._batch_size, seed, progress.epoch, progress.offset, world.rank, world.size
        )
        with tqdm(
            desc=f"epoch {progress.epoch + 1}",
            initial=progress.offset,
            total=records,
            unit=f" {self._learner.model.stream}",
            leave=False,
            disable=None if self._config.progress and world.is_main else True,
        ) as bar:
            began = time.monotonic()
            for batch in stream:
                losses = self._learner.step(batch.records, Step(seed, progress.step, phase))
                progress.step += 1
                progress.offset += batch.size
                curves.add("loss", losses | {"total": sum(losses.values())}, progress.step)
                curves.add(
                    "speed", {"records_per_second": batch.size / (time.monotonic() - began)}, progress.step
                )
                bar.set_postfix(losses, refresh=False)
                bar.update(batch.size)
                if progress.offset < records and self._checkpoint_is_due():
                    self._save(curves)
                began = time.monotonic()
        progress.epoch += 1
        progress.offset = 0

    @contextmanager
    def _averaged_weights(self) -> Iterator[None]:
        """Add this epoch's weights to their running mean, and put the mean in their place for a while."""
        pairs = list(zip(self._mean, self._learner.weights(), strict=False))
        decay, latest = self._learner.config.averaging, [live.tensor.clone() for _, live in pairs]
        for mean, live in pairs:
            mean.tensor.lerp_(live.tensor.cpu(), (1 - decay) / (1 - decay**self.progress.epoch))
            live.tensor.copy_(mean.tensor)
        yield
        for (_, live), tensor in zip(pairs, latest, strict=True):
            live.tensor.copy_(tensor)

    def _validate(self, curves: Curves) -> None:
        progress, learner = self.progress, self._learner
        with self._averaged_weights():
            _, scorer, answers = self.export()
            evaluator = Evaluator(learner.model.relations, answers, self._world)
            metrics = evaluator.measure(scorer)
            among_new = {} if self._new_bundles is None else evaluator.measure(scorer, self._new_bundles)
        phase = self._phases[progress.phase]
        progress.seconds = time.monotonic() - self._started
        progress.curve.append(
            {"epoch": progress.epoch, "phase": phase, "seconds": progress.seconds, **metrics}
        )
        curves.add("valid", metrics, progress.step)
        curves.add("valid_among_new_bundles", among_new, progress.step)
        curves.add("memory", peak_memory(self._world), progress.step)

        score = sum(metrics[name] + among_new.get(name, 0) for name in self._config.monitor)
        improved = score > progress.best_score
        shown = "  ".join(f"{name} {metrics[name]:.4f}" for name in self._config.monitor)
        log.info("epoch %d (%s)  valid %s%s", progress.epoch, phase, shown, "  best" if improved else "")
        progress.stale_epochs += 1
        if improved:
            progress.best_score, progress.best_epoch, progress.stale_epochs = score, progress.epoch, 0
            for best, live in zip(self._best, self._mean or learner.weights(), strict=True):
                best.tensor.copy_(live.tensor)
        elif progress.stale_epochs >= learner.config.patience:
            progress.phase, progress.stale_epochs = progress.phase + 1, 0
            self._restore_best()

    def _restore_best(self) -> None:
        for best, live in zip(self._best, self._learner.weights(), strict=True):
            live.tensor.copy_(best.tensor)

    def _checkpoint_is_due(self) -> bool:
        return self._world.any(time.monotonic() - self._saved_at >= self._config.checkpoint_seconds)

    def _save(self, curves: Curves) -> None:
        curves.flush()
        self.progress.seconds = time.monotonic() - self._started
        self._checkpoints.save(self.progress.step, self._state(), asdict(self.progress))
        self._saved_step, self._saved_at = self.progress.step, time.monotonic()
