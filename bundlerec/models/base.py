"""What a model is. It knows nothing about ranks or devices."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from bundlerec.data.csr import Csr
from bundlerec.data.shards import Records
from bundlerec.data.shop import Relations
from bundlerec.models.scoring import Scorer, VectorScorer
from bundlerec.settings import Settings

# Rows of a table by name and ids; None asks for every row.
ReadRows = Callable[[str, Tensor | None], Tensor]
Module = TypeVar("Module", bound=nn.Module)
# Small data gets small batches, so that an epoch makes progress before validation judges it.
MIN_STEPS_PER_EPOCH = 16


def default(config: type[Settings], name: str, value: Any) -> Any:
    """An inherited field with another default. It keeps its bounds and its description."""
    field = copy.copy(config.model_fields[name])
    field.default = value
    return field


class ModelConfig(Settings):
    name: str


class LearnedConfig(ModelConfig):
    """How a model is optimised. A model's own config overrides the defaults that do not suit it."""

    dim: PositiveInt = Field(64, le=4096, description="width of the tables and of every layer")
    lr: PositiveFloat = Field(0.01, description="learning rate")
    weight_decay: NonNegativeFloat = Field(0.0, description="L2 penalty on all weights, in the optimizer")
    dense_lr: PositiveFloat | None = Field(None, description="for the dense weights, if not lr")
    dense_weight_decay: NonNegativeFloat | None = Field(None, description="for them, if not weight_decay")
    table_optimizer: Literal["adam", "adagrad"] = Field("adam", description="dense Adam or row-wise Adagrad")
    adagrad_lr: PositiveFloat = Field(0.03, description="the tables' learning rate under row-wise Adagrad")
    batch_size: PositiveInt = Field(2048, description="records a step over all ranks; see min_steps")
    min_steps: PositiveInt = Field(
        MIN_STEPS_PER_EPOCH, description="batches shrink to give this many an epoch"
    )
    averaging: float = Field(
        0.0, ge=0, lt=1, description="decay, by epoch, of the running mean of the weights"
    )
    patience: PositiveInt = Field(5, description="epochs with no gain on validation that end a phase")

    def batch_size_for(self, records: int) -> int:
        return min(self.batch_size, -(-records // self.min_steps))


@dataclass(frozen=True)
class TableSpec:
    """Weights indexed by an id. They start normal, with standard deviation `spread`."""

    rows: int
    width: int
    spread: float


@dataclass(frozen=True)
class Step:
    seed: int
    number: int
    phase: str


class Plan(NamedTuple):
    rows: dict[str, np.ndarray | None]  # for each table, unique ids, or None for all rows
    inputs: dict[str, Any]  # handed to `losses` through `as_tensors`


class Bags(NamedTuple):
    """A `Csr` on a device."""

    indptr: Tensor
    indices: Tensor
    rows: Tensor

    def entries(self, first: int, last: int) -> tuple[Tensor, Tensor]:
        """The rows, counted from `first`, and the columns of the entries in rows `first` to `last - 1`."""
        span = slice(self.indptr[first], self.indptr[last])
        return self.rows[span] - first, self.indices[span]


def as_tensors(value: Any, device: torch.device) -> Any:
    """Arrays as tensors and `Csr` as `Bags`, inside dictionaries and named tuples too."""
    if isinstance(value, dict):
        return {name: as_tensors(part, device) for name, part in value.items()}
    if isinstance(value, Csr):
        value = Bags(*(torch.from_numpy(a).long() for a in (value.indptr, value.indices, value.row_ids())))
    if isinstance(value, tuple):
        return type(value)(*(as_tensors(part, device) for part in value))
    return torch.as_tensor(value, device=device)


class Loss(NamedTuple):
    """The loop divides the total over all ranks by the count over all ranks."""

    total: Tensor
    terms: int | Tensor

    def times(self, weight: float) -> "Loss":
        return Loss(self.total * weight, self.terms)


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def inside(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        name.removeprefix(f"{prefix}."): t for name, t in tensors.items() if name.startswith(f"{prefix}.")
    }


def restored(build: Callable[[], Module], tensors: Mapping[str, Tensor], prefix: str) -> Module:
    """A module for serving, with the weights that were exported `under(prefix)`, on their device."""
    weights = inside(prefix, tensors)
    with torch.random.fork_rng(devices=[]):  # building draws numbers, and the caller's stream must not move
        module = build()
    module.to(next(iter(weights.values())).device).load_state_dict(weights)
    return module.requires_grad_(False)


class Model(nn.Module):
    """The module's own parameters are the dense weights. Tables are only declared here."""

    Config: ClassVar[type[ModelConfig]] = ModelConfig
    stream: ClassVar[Literal["pairs", "users"]] = "pairs"

    def __init__(self, config: ModelConfig, relations: Relations) -> None:
        super().__init__()
        self.relations = relations
        self.tables: dict[str, TableSpec] = {}
        # Each phase starts from the best weights so far and runs until validation stalls. A rule has none.
        self.phases: Sequence[str] = ()

    def rate_scale(self, weight_name: str) -> float:
        """What the dense learning rate is multiplied by for this parameter."""
        return 1

    def plan(self, records: Records, step: Step) -> Plan:
        """Sample what the step needs and name its rows. `records` may be empty."""
        raise NotImplementedError

    def losses(self, rows: Mapping[str, Tensor], inputs: Mapping[str, Any], step: Step) -> dict[str, Loss]:
        """The named terms of the loss, already weighted."""
        raise NotImplementedError

    def export(self, read: ReadRows) -> dict[str, Tensor]:
        """The tensors that `scorer` needs. They are what a saved model holds."""
        return {}

    @classmethod
    def scorer(cls, config: ModelConfig, relations: Relations, tensors: Mapping[str, Tensor]) -> Scorer:
        """Validation and serving both score through this. By default, an inner product of vectors."""
        return VectorScorer(relations, tensors["users"], tensors["bundles"])
