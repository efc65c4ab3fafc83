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
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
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


class _ShardedTable:
    """One table in a collection of its own, so that each can be asked for a different number of rows."""

    def __init__(self, name: str, spec: TableSpec, config: LearnedConfig, world: World, group: Any) -> None:
        name = f"{name}_table"  # TorchRec makes it an attribute of a ModuleDict, which has `items` already
        self.name, self.spec, self.world = name, spec, world
        # The CPU build of FBGEMM has no CUDA kernels, so with it the rows stay on the host.
        self.device = torch.device("cpu") if fbgemm_gpu.__variant__ == "cpu" else world.device
        self.group = group
        self.rows = share_of(spec.rows, world.rank, world.size)
        self.fused = config.table_optimizer == "adagrad"

        # Padding the table gives every rank a shard of the same size, and none an empty one.
        padded_rows = -(-spec.rows // world.size) * world.size
        table = EmbeddingBagConfig(
            name=name,
            num_embeddings=padded_rows,
            embedding_dim=padded_width(spec.width),
            feature_names=[name],
        )
        collection = EmbeddingBagCollection([table], device=torch.device("meta"))
        fused_optimizer = {
            "optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
            "learning_rate": config.adagrad_lr,
            "eps": ADAGRAD_EPSILON,
        }
        sharder = EmbeddingBagCollectionSharder(fused_params=fused_optimizer if self.fused else None)
        plan = construct_module_sharding_plan(
            collection,
            {name: row_wise(compute_kernel="fused" if self.fused else "dense")},
            sharder=sharder,
            world_size=world.size,
            device_type=self.device.type,
        )
        self.module = sharder.shard(collection, plan, ShardingEnv.from_process_group(self.group), self.device)
        key = f"embedding_bags.{name}.weight"
        self.shard: Tensor = self.module.state_dict()[key].local_shards()[0].tensor.detach()
        self.parameter = dict(self.module.named_parameters())[key]
        if self.fused:
            (state,) = self.module.fused_optimizer.state_dict()["state"].values()
            self.squares: Tensor = state[f"{name}.momentum1"].local_shards()[0].tensor

    def look_up(self, ids: Tensor) -> Tensor:
        # All ranks send as many bags as the busiest, with one id in a bag or none.
        bags = max(1, *self.world.gather(len(ids)))
        lengths = F.pad(torch.ones(len(ids), dtype=torch.int32, device=self.device), (0, bags - len(ids)))
        features = KeyedJaggedTensor([self.name], ids.to(self.device), lengths=lengths)
        return self.module(features).wait().values()[: len(ids), : self.spec.width].to(self.world.device)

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
        self._world, self._weight_decay = world, config.weight_decay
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
        rows = table.look_up(torch.arange(table.spec.rows) if ids is None else ids)
        if table.fused and self._weight_decay:
            # FBGEMM's CPU kernel ignores its own weight decay, so it goes into the gradient here.
            decay = rows.detach() * (self._weight_decay * (1 if ids is None else self._shares(ids)))
            rows.register_hook(lambda gradient: gradient + decay)
        return rows

    def _shares(self, ids: Tensor) -> Tensor:
        """For each id, a weight whose mean over all ranks is 1, however many of them asked for it."""
        asked, times = torch.cat(self._world.gather(ids.cpu())).unique(return_counts=True)
        return (self._world.size / times[torch.searchsorted(asked, ids.cpu())]).to(ids.device)[:, None]

    def _gradient(self, name: str) -> Tensor:
        table = self._tables[name]
        if name in self._gathered:
            return table.scatter_gradient(gradient_of(self._gathered.pop(name)))
        gradient, table.parameter.grad = gradient_of(table.parameter), None
        return gradient

    def step(self) -> None:
        if self.adam:  # the fused optimizer has stepped already, inside the backward pass
            self.adam.step([self._gradient(name) for name in self._tables])
