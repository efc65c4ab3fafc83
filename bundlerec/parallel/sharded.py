"""Tables sharded row-wise by TorchRec. Import this module only after `require("torchrec")`."""

import logging
import warnings
from collections.abc import Mapping
from typing import Any

import fbgemm_gpu
import torch
import torch.distributed as dist
import torch.nn.functional as F
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import Tensor
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
)
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, row_wise
from torchrec.distributed.types import ShardingEnv

from bundlerec.data.stream import share_of
from bundlerec.models.base import LearnedConfig, TableSpec
from bundlerec.parallel.optimizers import ADAGRAD_EPSILON, Adam, gradient_of, padded_width
from bundlerec.parallel.tables import Tables, initialise
from bundlerec.parallel.world import World

# Notices about TorchRec's own internals, on which a user cannot act.
for _logger in ("torchrec.distributed.utils", "torch.fx._symbolic_trace"):
    logging.getLogger(_logger).setLevel(logging.ERROR)
warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
warnings.filterwarnings("ignore", "fbgemm::dense_embedding_codegen_lookup_function: an autograd kernel")


def sharding_plan(collection: Any, name: str, sharder: Any, kernel: str, ranks: int, device_type: str) -> Any:
    """Row-wise. TorchRec's planner offers that only for fused tables on GPUs."""
    if device_type == "cuda" and kernel == "fused":
        planner = EmbeddingShardingPlanner(
            Topology(world_size=ranks, compute_device="cuda", hbm_cap=2**50),  # the layout is not its choice
            constraints={name: ParameterConstraints(sharding_types=["row_wise"], compute_kernels=[kernel])},
        )
        return planner.plan(collection, [sharder]).plan[""]
    choice = {name: row_wise(compute_kernel=kernel)}
    return construct_module_sharding_plan(
        collection, choice, sharder=sharder, world_size=ranks, device_type=device_type
    )


class _ShardedTable:
    """One table in a collection of its own, so that each can be asked for a different number of rows."""

    def __init__(self, name: str, spec: TableSpec, config: LearnedConfig, world: World, group: Any) -> None:
        name = f"{name}_table"  # TorchRec makes it an attribute of a ModuleDict, which has `items` already
        self.name, self.spec, self.world, self.group = name, spec, world, group
        # The CPU build of FBGEMM has no CUDA kernels, so with it the rows stay on the host.
        self.device = torch.device("cpu") if fbgemm_gpu.__variant__ == "cpu" else world.device
        self.rows = share_of(spec.rows, world.rank, world.size)
        self.fused, self.weight_decay = config.table_optimizer == "adagrad", config.weight_decay

        # Padding the table gives every rank a shard of the same size, and none an empty one.
        table = {
            "name": name,
            "num_embeddings": -(-spec.rows // world.size) * world.size,
            "embedding_dim": padded_width(spec.width),
            "feature_names": [name],
        }
        # An `EmbeddingCollection` sends each row once, where bags cost every rank a row for each id. But
        # only bags work with the dense kernel that Adam needs.
        meta = torch.device("meta")
        if self.fused:
            collection = EmbeddingCollection([EmbeddingConfig(**table)], device=meta)
            adagrad = EmbOptimType.EXACT_ROWWISE_ADAGRAD
            sharder = EmbeddingCollectionSharder(
                fused_params={
                    "optimizer": adagrad,
                    "learning_rate": config.adagrad_lr,
                    "eps": ADAGRAD_EPSILON,
                }
            )
        else:
            collection = EmbeddingBagCollection([EmbeddingBagConfig(**table)], device=meta)
            sharder = EmbeddingBagCollectionSharder()
        kernel = "fused" if self.fused else "dense"
        plan = sharding_plan(collection, name, sharder, kernel, world.size, self.device.type)
        self.module = sharder.shard(collection, plan, ShardingEnv.from_process_group(self.group), self.device)
        (stored,) = self.module.state_dict().values()
        self.shard: Tensor = stored.local_shards()[0].tensor.detach()
        (self.parameter,) = self.module.parameters()
        if self.fused:
            (state,) = self.module.fused_optimizer.state_dict()["state"].values()
            self.squares: Tensor = state[f"{name}.momentum1"].local_shards()[0].tensor

    def look_up(self, ids: Tensor) -> Tensor:
        ids = ids.to(self.device, torch.long)
        rows = self._as_sequence(ids) if self.fused else self._as_bags(ids)[: len(ids)]
        return (rows if rows.shape[1] == self.spec.width else rows[:, : self.spec.width]).to(
            self.world.device
        )

    def _as_bags(self, ids: Tensor) -> Tensor:
        # All ranks send as many bags as the busiest, with one id in a bag or none.
        bags = max(1, *self.world.gather(len(ids)))
        lengths = F.pad(torch.ones(len(ids), dtype=torch.int32, device=self.device), (0, bags - len(ids)))
        return self.module(KeyedJaggedTensor([self.name], ids, lengths=lengths)).wait().values()

    def _as_sequence(self, ids: Tensor) -> Tensor:
        features = KeyedJaggedTensor([self.name], ids, lengths=ids.new_full((1,), len(ids)))
        context = self.module.create_context()
        asked = self.module.input_dist(context, features).wait().wait()
        (rows,) = self.module.compute(context, asked)
        if self.weight_decay and rows.requires_grad:
            # FBGEMM's CPU kernel ignores its own weight decay, so the owner of a row adds it to the
            # gradient, shared among the ranks that asked for the row.
            _, row, times = asked[0].values().unique(return_inverse=True, return_counts=True)
            values, decay = rows.detach(), (self.weight_decay / times)[row, None]
            rows.register_hook(lambda gradient: torch.addcmul(gradient, values, decay))
        return self.module.output_dist(context, [rows]).wait()[self.name].values()

    def gather(self) -> Tensor:
        whole = self.shard.new_empty(len(self.shard) * self.world.size, self.shard.shape[1])
        dist.all_gather(list(whole.chunk(self.world.size)), self.shard, group=self.group)
        return whole

    def unpadded(self, whole: Tensor) -> Tensor:
        if whole.shape != (self.spec.rows, self.spec.width):
            whole = whole[: self.spec.rows, : self.spec.width]
        return whole.to(self.world.device)

    def scatter_gradient(self, gradient: Tensor) -> Tensor:
        """The mean over ranks of this rank's rows of a gathered table's gradient."""
        received = torch.empty_like(gradient)
        dist.all_to_all_single(received, gradient, group=self.group)
        return received.view(self.world.size, *self.shard.shape).mean(0)


class ShardedTables(Tables):
    def __init__(
        self, specs: Mapping[str, TableSpec], config: LearnedConfig, seed: int, world: World
    ) -> None:
        self._world, self.steps_in_backward = world, config.table_optimizer == "adagrad"
        on_host = fbgemm_gpu.__variant__ == "cpu" and dist.get_backend() != "gloo"
        group = dist.new_group(backend="gloo") if on_host else dist.group.WORLD
        self._tables = {name: _ShardedTable(name, spec, config, world, group) for name, spec in specs.items()}
        self._gathered: dict[str, Tensor] = {}
        for name, table in self._tables.items():
            initialise(table.shard.zero_()[:, : table.spec.width], name, table.spec, table.rows, seed)
        if config.table_optimizer == "adam":
            self.adam = Adam((t.shard for t in self._tables.values()), config.lr, config.weight_decay)

    def held_rows(self, name: str) -> range:
        return self._tables[name].rows

    def state(self, name: str) -> dict[str, Tensor]:
        table = self._tables[name]
        matrices = {"weight": table.shard, **(self.adam.moments(table.shard) if self.adam else {})}
        state = {part: matrix[: len(table.rows), : table.spec.width] for part, matrix in matrices.items()}
        return state if self.adam else state | {"squares": table.squares[: len(table.rows)]}

    @torch.no_grad()
    def read(self, name: str, ids: Tensor | None) -> Tensor:
        table = self._tables[name]
        return table.unpadded(table.gather()) if ids is None else table.look_up(ids)

    def fetch(self, name: str, ids: Tensor | None) -> Tensor:
        table = self._tables[name]
        if ids is None and not table.fused:
            # Gathering the shards is about three times as fast as looking up every row.
            self._gathered[name] = whole = table.gather().requires_grad_()
            return table.unpadded(whole)
        return table.look_up(torch.arange(table.spec.rows) if ids is None else ids)

    def _gradient(self, name: str) -> Tensor:
        table = self._tables[name]
        if name in self._gathered:
            return table.scatter_gradient(gradient_of(self._gathered.pop(name)))
        gradient, table.parameter.grad = gradient_of(table.parameter), None
        return gradient

    def step(self) -> None:
        if self.adam:  # the fused optimizer has stepped already, inside the backward pass
            self.adam.step([self._gradient(name) for name in self._tables])
