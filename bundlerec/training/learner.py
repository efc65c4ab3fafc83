"""A model with its tables and its engine: one step, and the state that a step changes."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from bundlerec.data.shards import Records
from bundlerec.data.shop import Relations
from bundlerec.errors import DivergedError
from bundlerec.models import model_class
from bundlerec.models.base import LearnedConfig, Step, as_tensors
from bundlerec.parallel.layout import Layout
from bundlerec.parallel.world import World


class Piece(NamedTuple):
    """The part of a named tensor that this rank holds."""

    name: str
    tensor: Tensor
    rows: range | None  # global row numbers; None for a dense weight, which every rank holds whole


class Learner:
    def __init__(
        self, config: LearnedConfig, relations: Relations, layout: Layout, seed: int, world: World
    ) -> None:
        self.config, self.world = config, world
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.model = model_class(config.name)(config, relations)
        self.tables, self.engine = layout.place(self.model, config, seed, world)

    def step(self, records: Records, step: Step) -> dict[str, float]:
        """Train on this rank's part of a batch. Returns the losses of the whole batch."""
        plan, device = self.model.plan(records, step), self.world.device
        rows = {
            name: self.tables.fetch(name, None if ids is None else torch.as_tensor(ids, device=device).long())
            for name, ids in plan.rows.items()
        }
        losses = self.model.losses(rows, as_tensors(plan.inputs, device), step)

        totals = torch.stack([loss.total for loss in losses.values()])
        local = [
            totals.detach().cpu().double(),
            torch.tensor([float(loss.terms) for loss in losses.values()]),
        ]
        sums, terms = self.world.sum(torch.stack(local))
        terms.clamp_(min=1)
        means = dict(zip(losses, (sums / terms).tolist(), strict=True))
        # All ranks see the same sums, and stop here together: a fused optimizer steps inside backward.
        for name, mean in means.items():
            if not math.isfinite(mean):
                raise DivergedError(f"the {name} loss is {mean} at step {step.number + 1}")

        self.engine.backward(totals @ (self.world.size / terms).to(totals))
        self.engine.step()
        self.tables.step()
        return means

    def pieces(self) -> Iterator[Piece]:
        """Live views of the weights and of their optimizer state."""
        for name in self.model.tables:
            for part, tensor in self.tables.state(name).items():
                yield Piece(f"tables/{name}/{part}", tensor, self.tables.held_rows(name))
        for name, state in self.engine.state().items():
            for part, tensor in state.items():
                yield Piece(f"dense/{name}/{part}", tensor, None)

    def weights(self) -> list[Piece]:
        return [piece for piece in self.pieces() if piece.name.endswith("/weight")]

    def set_steps(self, steps: int) -> None:
        for adam in filter(None, [self.tables.adam, *self.engine.adams]):
            adam.set_steps(steps)

    @torch.no_grad()
    def export(self) -> dict[str, Tensor]:
        return self.model.export(self.tables.read)
