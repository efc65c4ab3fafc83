"""Tables sharded row-wise by TorchRec. Import this module only after `require("torchrec")`."""

import logging
import warnings
from collections.abc import Mapping
from typing import Any

import fbgemm_gpu
import numpy as np
import torch
import torch.distributed as dist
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
from torchrec.distributed.embedding_types import KJTList
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.sharding.sequence_sharding import SequenceShardingContext
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, row_wise
from torchrec.distributed.types import ShardingEnv

from bundlerec.data.stream import share_of
from bundlerec.parallel.exchange import Exchange
from bundlerec.parallel.optimizers import (
    ADAGRAD_EPSILON,
    gradient_of,
    moments_of,
    padded_width,
    started_adam,
    step_with,
)
from bundlerec.parallel.packing import Packed
from bundlerec.parallel.tables import Rows, Tables, initialise
from bundlerec.parallel.world import World, timeout
from bundlerec.tensors.operations import as_tensors, rows_at
from bundlerec.tensors.tables import OptimizerConfig, TableSpec

# Notices about TorchRec's own internals, on which a user cannot act.
for _logger in ("torchrec.distributed.utils", "torch.fx._symbolic_trace"):
    logging.getLogger(_logger).setLevel(logging.ERROR)
warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
warnings.filterwarnings("ignore", "fbgemm::dense_embedding_codegen_lookup_function: an autograd kernel")


# FBGEMM's CUDA kernels give a bag one thread or one warp, so a lookup is spread over this many.
BAGS = 4096


def sharding_plan(
    collection: Any, name: str, sharder: Any, kernel: str, ranks: int, ranks_per_node: int, device_type: str
) -> Any:
    """Row-wise, with each shard on its rank's own device."""
    choice = {name: row_wise(compute_kernel=kernel)}
    return construct_module_sharding_plan(collection, choice, sharder, ranks_per_node, ranks, device_type)


class _ShardedTable:
    """One table in a collection of its own, since the tables of one must all be as wide."""

    def __init__(self, name: str, spec: TableSpec, config: OptimizerConfig, world: World, group: Any) -> None:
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
        # Only bags work with the dense kernel that Adam needs.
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
        ranks_per_node = max(world.gather(world.local_rank)) + 1
        kernel = "fused" if self.fused else "dense"
        plan = sharding_plan(collection, name, sharder, kernel, world.size, ranks_per_node, self.device.type)
        self.module = sharder.shard(collection, plan, ShardingEnv.from_process_group(self.group), self.device)
        (stored,) = self.module.state_dict().values()
        self.shard: Tensor = stored.local_shards()[0].tensor.detach()
        (self.parameter,) = self.module.parameters()
        if self.fused:
            (state,) = self.module.fused_optimizer.state_dict()["state"].values()
            self.squares: Tensor = state[f"{name}.momentum1"].local_shards()[0].tensor

    def bag_lengths(self, count: int) -> np.ndarray:
        """For a lookup of this many rows. The dense kernel sums a bag, so there each has one row."""
        bags = max(1, min(count, BAGS) if self.fused else count)
        return np.diff(np.arange(bags + 1) * count // bags)

    def look_up(self, ids: Tensor, lengths: Tensor) -> Tensor:
        """Unique rows of this rank's shard, [len(ids), padded width]."""
        context = self.module.create_context()
        if self.fused:
            context.sharding_contexts.append(SequenceShardingContext())
        (rows,) = self.module.compute(
            context, KJTList([KeyedJaggedTensor([self.name], ids, lengths=lengths)])
        )
        if self.fused and self.weight_decay and rows.requires_grad:  # FBGEMM's CPU kernel ignores its own
            values = rows.detach()
            rows.register_hook(lambda gradient: gradient.add(values, alpha=self.weight_decay))
        return rows if self.fused else rows[: len(ids)]

    def gather(self) -> Tensor:
        whole = self.shard.new_empty(len(self.shard) * self.world.size, self.shard.shape[1])
        dist.all_gather(list(whole.chunk(self.world.size)), self.shard, group=self.group)
        return whole

    def unpadded(self, rows: Tensor) -> Tensor:
        if len(rows) > self.spec.rows or rows.shape[1] > self.spec.width:
            rows = rows[: self.spec.rows, : self.spec.width]
        return rows.to(self.world.device)

    def scatter_gradient(self, gradient: Tensor) -> Tensor:
        """The mean over ranks of this rank's rows of a gathered table's gradient."""
        received = torch.empty_like(gradient)
        dist.all_to_all_single(received, gradient, group=self.group)
        return received.view(self.world.size, *self.shard.shape).mean(0)


class ShardedTables(Tables):
    def __init__(
        self, specs: Mapping[str, TableSpec], config: OptimizerConfig, seed: int, world: World
    ) -> None:
        self._world, self.steps_in_backward = world, config.table_optimizer == "adagrad"
        on_host = fbgemm_gpu.__variant__ == "cpu" and dist.get_backend() != "gloo"
        self._group = group = (
            dist.new_group(backend="gloo", timeout=timeout()) if on_host else dist.group.WORLD
        )
        self._tables = {name: _ShardedTable(name, spec, config, world, group) for name, spec in specs.items()}
        self._gathered: dict[str, Tensor] = {}
        for name, table in self._tables.items():
            initialise(table.shard.zero_()[:, : table.spec.width], name, table.spec, table.rows, seed)
        if config.table_optimizer == "adam":
            self.adam = started_adam(
                {config.lr: [t.shard for t in self._tables.values()]}, config.weight_decay
            )

    def held_rows(self, name: str) -> range:
        return self._tables[name].rows

    def state(self, name: str) -> dict[str, Tensor]:
        table = self._tables[name]
        matrices = {"weight": table.shard, **(moments_of(self.adam, table.shard) if self.adam else {})}
        state = {part: matrix[: len(table.rows), : table.spec.width] for part, matrix in matrices.items()}
        return state if self.adam else state | {"squares": table.squares[: len(table.rows)]}

    def _look_up(self, wanted: Mapping[str, np.ndarray]) -> dict[str, Tensor]:
        tables = [self._tables[name] for name in wanted]
        exchange = Exchange(list(wanted.values()), [len(table.shard) for table in tables], self._world)
        lengths = [table.bag_lengths(len(ids)) for table, ids in zip(tables, exchange.owned, strict=True)]
        routes = as_tensors([exchange.owned, lengths, exchange.indices, exchange.orders])
        ids, lengths, indices, orders = Packed.of(routes).on(tables[0].device)
        sent = [t.look_up(ids[n], lengths[n]).index_select(0, indices[n]) for n, t in enumerate(tables)]
        received = zip(wanted, tables, exchange(sent, self._group), orders, strict=True)
        return {name: table.unpadded(rows_at(rows, order)) for name, table, rows, order in received}

    @torch.no_grad()
    def read(self, name: str, ids: np.ndarray | None) -> Tensor:
        table = self._tables[name]
        return table.unpadded(table.gather()) if ids is None else self._look_up({name: ids})[name]

    def fetch(self, wanted: Mapping[str, Rows | None]) -> dict[str, Tensor]:
        fetched, ids = {}, {}
        for name, rows in wanted.items():
            table = self._tables[name]
            if rows is None and not table.fused:
                # Gathering the shards is about three times as fast as looking up every row.
                self._gathered[name] = whole = table.gather().requires_grad_()
                fetched[name] = table.unpadded(whole)
            else:
                ids[name] = np.arange(table.spec.rows) if rows is None else rows.on_host()
        return fetched | (self._look_up(ids) if ids else {})

    def _gradient(self, name: str) -> Tensor:
        table = self._tables[name]
        if name in self._gathered:
            return table.scatter_gradient(gradient_of(self._gathered.pop(name)))
        gradient, table.parameter.grad = gradient_of(table.parameter), None
        return gradient

    def step(self) -> None:
        if self.adam:  # the fused optimizer has stepped already, inside the backward pass
            step_with(self.adam, [self._gradient(name) for name in self._tables])
