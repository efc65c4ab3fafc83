"""What a model is. It knows nothing about ranks or devices."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeVar

import numpy as np
import scipy.sparse as sp
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from bundlerec.data.csr import Csr
from bundlerec.data.relations import Relations
from bundlerec.data.shards import Records
from bundlerec.graph.operator import SparseOperator
from bundlerec.graph.sampling import renumbered
from bundlerec.models.scoring import Scorer, VectorScorer
from bundlerec.randomness import torch_seeded
from bundlerec.settings import Settings

Module = TypeVar("Module", bound=nn.Module)
# Small data gets small batches, so that an epoch makes progress before validation judges it.
MIN_STEPS_PER_EPOCH = 16
TUNED_PAIRS = 50_000  # the default weight decays were chosen on data of up to this size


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
    decay_pairs: PositiveInt | None = Field(
        None, description="with more training pairs than this, both decays shrink in proportion"
    )
    table_optimizer: Literal["auto", "adam", "adagrad"] = Field(
        "auto", description="dense Adam or row-wise Adagrad; auto: adagrad if the graph is sampled"
    )
    adagrad_lr: PositiveFloat = Field(0.03, description="the tables' learning rate under row-wise Adagrad")
    batch_size: PositiveInt = Field(2048, description="records a step over all ranks; see min_steps")
    min_steps: PositiveInt = Field(
        MIN_STEPS_PER_EPOCH, description="batches shrink to give this many an epoch"
    )
    averaging: float = Field(
        0.0, ge=0, lt=1, description="decay, by epoch, of the running mean of the weights"
    )
    patience: PositiveInt = Field(5, description="epochs with no gain on validation that end a phase")

    def settled(self, pairs: int, sampled: bool) -> Self:
        """With the choices made that depend on the data. A prior must weigh less against more evidence."""
        share = min(1, (self.decay_pairs or pairs) / pairs)
        dense = self.weight_decay if self.dense_weight_decay is None else self.dense_weight_decay
        update: dict[str, Any] = {
            "weight_decay": share * self.weight_decay,
            "dense_weight_decay": share * dense,
        }
        if self.table_optimizer == "auto":
            update["table_optimizer"] = "adagrad" if sampled else "adam"
        return self.model_copy(update=update)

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
    rows: dict[str, Any]  # for each table, unique ids, or None for all rows
    inputs: dict[str, Any]  # handed to `losses` through `as_tensors`


class Bags(NamedTuple):
    """A `Csr` on a device."""

    indptr: Tensor
    indices: Tensor
    rows: Tensor


def as_tensors(value: Any, device: torch.device) -> Any:
    """Arrays as tensors, `Csr` as `Bags` and sparse matrices as operators, inside containers too."""
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, dict):
        return {name: as_tensors(part, device) for name, part in value.items()}
    if isinstance(value, list):
        return [as_tensors(part, device) for part in value]
    if isinstance(value, Csr):
        value = Bags(value.indptr, value.indices.astype(np.int64), value.row_ids())  # type: ignore[arg-type]
    if isinstance(value, tuple):
        return type(value)(*(as_tensors(part, device) for part in value))
    if isinstance(value, sp.sparray):
        value = SparseOperator(value)
    if isinstance(value, nn.Module):
        return value.to(device)
    tensor = torch.as_tensor(value)
    return tensor.to(device, torch.get_default_dtype() if tensor.is_floating_point() else None, True)


def rows_at(values: Tensor, places: Tensor | None) -> Tensor:
    """None stands for every row, as in a plan."""
    return values if places is None else values.index_select(0, places)


def merged(plans: Mapping[str, Plan]) -> Plan:
    """One plan that fetches each row once. For each part: its `inputs`, and the `places` of its rows."""
    rows: dict[str, np.ndarray | None] = {}
    places: dict[str, dict[str, Any]] = {part: {} for part in plans}
    for table in dict.fromkeys(table for plan in plans.values() for table in plan.rows):
        wanted = {part: plan.rows[table] for part, plan in plans.items() if table in plan.rows}
        if any(ids is None for ids in wanted.values()):
            rows[table], found = None, wanted
        elif len(wanted) == 1:
            rows[table], found = next(iter(wanted.values())), dict.fromkeys(wanted)
        else:
            rows[table], found = renumbered(**wanted)
        for part, ids in found.items():
            places[part][table] = ids
    return Plan(rows, {part: {"inputs": plan.inputs, "places": places[part]} for part, plan in plans.items()})


class Store:
    """Where `export` reads the tables and keeps what it derives. This one holds everything in memory.

    For a sampled model it is a `parallel.store.FileStore`, and what it returns is memory-mapped.
    """

    def __init__(self, read: Callable[[str], Tensor], users: np.ndarray | None = None) -> None:
        self.table = cache(read)
        self.files: dict[Tensor, Path] = {}  # of the matrices that are memory-mapped
        self.users = users  # the only users who will be scored, if not all

    def rows(
        self, count: int, compute: Callable[[np.ndarray], Tensor], only: np.ndarray | None = None
    ) -> Tensor:
        """A matrix whose rows `compute` gives for any sorted ids. Those outside `only` may be left zero."""
        return compute(np.arange(count))

    def release(self, exported: Iterable[Tensor]) -> dict[Tensor, Path]:
        """Let go of all that was read or derived on the way. Returns the files of the exported tensors."""
        files = {tensor: self.files[tensor] for tensor in exported if tensor in self.files}
        self.files.clear()
        self.table.cache_clear()
        return files

    def reading(self, read: Callable[[str], Tensor]) -> "Store":
        """The same store, with other tables."""
        other = copy.copy(self)
        other.table = cache(read)
        return other


class Loss(NamedTuple):
    """The loop divides the total over all ranks by the count over all ranks."""

    total: Tensor
    terms: int | Tensor

    def times(self, weight: float) -> "Loss":
        return self if weight == 1 else Loss(self.total * weight, self.terms)


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def inside(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        name.removeprefix(f"{prefix}."): t for name, t in tensors.items() if name.startswith(f"{prefix}.")
    }


def restored(build: Callable[[], Module], tensors: Mapping[str, Tensor], prefix: str) -> Module:
    """A module for serving, with the weights that were exported `under(prefix)`, on their device."""
    weights = inside(prefix, tensors)
    with torch_seeded(0):
        module = build()
    module.to(next(iter(weights.values())).device).load_state_dict(weights)
    return module.requires_grad_(False)


class Model(nn.Module):
    """The module's own parameters are the dense weights. Tables are only declared here."""

    Config: ClassVar[type[ModelConfig]] = ModelConfig
    stream: ClassVar[Literal["pairs", "users"]] = "pairs"
    sampled = False  # whether its plans name only some rows, so that no rank needs a whole table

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

    def export(self, store: Store) -> dict[str, Tensor]:
        """The tensors that `scorer` needs. They are what a saved model holds."""
        return {}

    @classmethod
    def scorer(cls, config: ModelConfig, relations: Relations, tensors: Mapping[str, Tensor]) -> Scorer:
        """Validation and serving both score through this. By default, an inner product of vectors."""
        return VectorScorer(relations, tensors["users"], tensors["bundles"], int(tensors.get("biases", 0)))
