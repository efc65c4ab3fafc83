"""BGCN's propagation, BRIDGE's generator and the pooled tower, trained together on one set of tables."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bundlerec.data.interactions import Interactions
from bundlerec.data.shards import Records
from bundlerec.models.base import Loss, Model, Plan, Step
from bundlerec.models.common.exported import inside, under
from bundlerec.models.common.merging import Part, merged
from bundlerec.models.joint.config import HEADS, JointConfig
from bundlerec.ranking.ensemble import Ensemble
from bundlerec.ranking.scorer import RERANKER, Scorer
from bundlerec.tensors.operations import rows_at
from bundlerec.tensors.tables import Store

SHARED_TABLES = ("items", "bundles")


class Joint(Model):
    Config = JointConfig
    stream = "users"
    heads: Any

    def __init__(self, config: JointConfig, relations: Interactions) -> None:
        super().__init__(config, relations)
        self.config, self.phases = config, ["training"]
        if not all(config.head(name).is_sampled(relations) for name in config.heads):
            config = config.model_copy(update={"graph": "whole"})
        self.heads = nn.ModuleDict({name: HEADS[name](config.head(name), relations) for name in config.heads})
        self.sampled = all(head.sampled for head in self.heads.values())
        # Each head reads `dim` columns of the item and bundle tables, starting further right than the last.
        stride = round(config.dim * config.own_columns)
        self._columns = {
            name: slice(n * stride, n * stride + config.dim) for n, name in enumerate(self.heads)
        }
        width = config.dim + (len(self.heads) - 1) * stride
        for head in self.heads.values():
            for name, spec in head.tables.items():
                self.tables.setdefault(name, replace(spec, width=width) if name in SHARED_TABLES else spec)

    def rate_scale(self, weight_name: str) -> float:
        """BGCN's layers learn at the tables' rate, as they do alone. A Transformer cannot."""
        dense_lr = self.config.dense_lr or self.config.lr
        return self.config.lr / dense_lr if weight_name.startswith("heads.bgcn.") else 1

    def plan(self, records: Records, step: Step) -> Plan:
        bundles = records["bundles"]
        streams = {
            "users": records,
            "pairs": {"user": records["user"][bundles.row_ids()], "bundle": bundles.indices},
        }
        return merged({name: head.plan(streams[head.stream], step) for name, head in self.heads.items()})

    def losses(self, rows: Mapping[str, Tensor], inputs: Mapping[str, Part], step: Step) -> dict[str, Loss]:
        by_head: dict[str, dict[str, Tensor]] = {name: {} for name in self.heads}
        for table in rows:
            readers = {name: part.indices[table] for name, part in inputs.items() if table in part.indices}
            windows = [(indices, self._columns_of(name, table)) for name, indices in readers.items()]
            for name, window in zip(readers, _Windows.apply(rows[table], windows), strict=True):
                by_head[name][table] = window
        return {
            f"{name}/{term}": loss.times(self.config.bgcn_weight if name == "bgcn" else 1)
            for name, head in self.heads.items()
            for term, loss in head.losses(by_head[name], inputs[name].inputs, step).items()
        }

    def _columns_of(self, head: str, table: str) -> slice:
        return self._columns[head] if table in SHARED_TABLES else slice(None)

    def _read(self, store: Store, head: str, name: str) -> Tensor:
        table = store.table(name)
        if name not in SHARED_TABLES:
            return table
        return store.rows(len(table), lambda ids: table[:, self._columns[head]][ids])

    def export(self, store: Store) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for name, head in self.heads.items():
            tensors |= under(name, head.export(store.reading(partial(self._read, store, name))))
        return tensors

    @classmethod
    def scorer(cls, config: Any, relations: Interactions, tensors: Mapping[str, Tensor]) -> Scorer:
        names, mix = list(config.heads), tensors.get(f"{RERANKER}.weights")
        if (
            mix is not None
            and len(names) > 1
            and len(tensors.get("bgcn.bundles", ())) in range(1, relations.bundles)
        ):
            # BGCN has no vectors for bundles added since. The mix for unseen users does without it.
            others = torch.arange(mix.shape[2]) != names.index("bgcn")
            mix = mix[[1, 1]][:, :, others]
            names.remove("bgcn")
        heads = {
            name: HEADS[name].scorer(config.head(name), relations, inside(name, tensors)) for name in names
        }
        return Ensemble(heads, relations, mix)


class _Windows(torch.autograd.Function):
    """Each head's rows and columns of a table. Slicing would write a whole gradient for each head."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, windows: list[tuple[Tensor | None, slice]]) -> tuple[Tensor, ...]:
        ctx.windows, ctx.shape = windows, table.shape
        return tuple(rows_at(table[:, columns], indices).contiguous() for indices, columns in windows)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        total = gradients[0].new_zeros(ctx.shape)
        for (indices, columns), gradient in zip(ctx.windows, gradients, strict=True):
            total[slice(None) if indices is None else indices, columns] += gradient  # indices are unique
        return total, None
