"""Tables of rows indexed by id: the interface, and tables that each process holds whole."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Adam

from bundlerec.parallel.optimizers import gradient_of, moments_of, rowwise_adagrad, started_adam, step_with
from bundlerec.parallel.world import World
from bundlerec.randomness import generator
from bundlerec.tensors.operations import rows_at
from bundlerec.tensors.tables import OptimizerConfig, TableSpec

INITIAL_BLOCK_ROWS = 4096


def initialise(weight: Tensor, name: str, spec: TableSpec, rows: range, seed: int) -> None:
    """Fill `weight` [len(rows), width] with these rows of the table.

    A row starts the same wherever it lives.
    """
    for first in range(rows.start - rows.start % INITIAL_BLOCK_ROWS, rows.stop, INITIAL_BLOCK_ROWS):
        block = generator(seed, name, first).standard_normal((INITIAL_BLOCK_ROWS, spec.width), np.float32)
        start, stop = max(first, rows.start), min(first + INITIAL_BLOCK_ROWS, rows.stop)
        values = torch.from_numpy(block[start - first : stop - first] * spec.init_std)
        weight[start - rows.start : stop - rows.start] = values


class Rows(NamedTuple):
    """Unique rows of a table. The bytes stay on the host when the tensor goes to a device."""

    ids: Tensor
    host_bytes: bytes

    @classmethod
    def of(cls, ids: np.ndarray) -> "Rows":
        return cls(torch.as_tensor(ids), ids.astype(np.int32).tobytes())

    def on_host(self) -> np.ndarray:
        return np.frombuffer(self.host_bytes, np.int32)


class Tables(ABC):
    """`fetch`, `read` and `step` are collective: every rank calls them, in the same order."""

    adam: Adam | None = None
    steps_in_backward = False

    @abstractmethod
    def held_rows(self, name: str) -> range:
        """The rows that this rank stores."""

    @abstractmethod
    def state(self, name: str) -> dict[str, Tensor]:
        """Live views of the held rows: "weight" [rows, width], and the optimizer's state."""

    @abstractmethod
    def fetch(self, wanted: Mapping[str, Rows | None]) -> dict[str, Tensor]:
        """For each table these rows [K, width], or all, to take a gradient. Once a step."""

    @abstractmethod
    def read(self, name: str, ids: np.ndarray | None) -> Tensor:
        """These rows [K, width], or all, with no gradient."""

    @abstractmethod
    def step(self) -> None:
        """Apply the gradients of the fetched rows."""


class LocalTables(Tables):
    """Plain tensors. On several ranks each holds a replica, and the gradients are averaged."""

    def __init__(
        self, specs: Mapping[str, TableSpec], config: OptimizerConfig, seed: int, world: World
    ) -> None:
        self._config, self._world = config, world
        self._fetched: dict[str, tuple[Tensor | None, Tensor]] = {}
        self._weights = {name: torch.empty(s.rows, s.width, device=world.device) for name, s in specs.items()}
        for name, weight in self._weights.items():
            initialise(weight, name, specs[name], self.held_rows(name), seed)
        if config.table_optimizer == "adam":
            self.adam = started_adam({config.lr: list(self._weights.values())}, config.weight_decay)
        else:
            self._squares = {name: weight.new_zeros(len(weight)) for name, weight in self._weights.items()}

    def held_rows(self, name: str) -> range:
        return range(len(self._weights[name]))

    def state(self, name: str) -> dict[str, Tensor]:
        weight = self._weights[name]
        moments = moments_of(self.adam, weight) if self.adam else {"squares": self._squares[name]}
        return {"weight": weight, **moments}

    def read(self, name: str, ids: np.ndarray | None) -> Tensor:
        weight = self._weights[name].detach()
        return weight if ids is None else weight[ids]

    def fetch(self, wanted: Mapping[str, Rows | None]) -> dict[str, Tensor]:
        for name, rows in wanted.items():
            ids = None if rows is None else rows.ids
            self._fetched[name] = ids, rows_at(self._weights[name].detach(), ids).requires_grad_()
        return {name: self._fetched[name][1] for name in wanted}

    def _gradient(self, name: str) -> tuple[Tensor | None, Tensor, Tensor]:
        """The rows to step (None for all), their values, and their gradient averaged over the ranks."""
        (ids, rows), weight, world = self._fetched.pop(name), self._weights[name], self._world
        gradient = gradient_of(rows)
        if ids is None or not (self.adam or world.size > 1):
            return ids, rows.detach(), world.mean(gradient)
        gradient = world.mean(torch.zeros_like(weight).index_copy_(0, ids.long(), gradient))
        if self.adam:
            return None, weight, gradient
        ids = world.sum(weight.new_zeros(len(weight)).index_fill_(0, ids.long(), 1)).nonzero()[:, 0]
        return ids, weight[ids], gradient[ids]

    def step(self) -> None:
        if self.adam:
            step_with(self.adam, [self._gradient(name)[2] for name in self._weights])
            return
        for name, weight in self._weights.items():
            ids, values, gradient = self._gradient(name)
            ids = torch.arange(len(weight), device=weight.device) if ids is None else ids
            gradient = gradient.add(values, alpha=self._config.weight_decay)
            rowwise_adagrad(weight, self._squares[name], ids, gradient, self._config.adagrad_lr)
