"""BGCN's propagation, BRIDGE's generator and the pooled tower, trained together on one set of tables."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, model_validator
from torch import Tensor, nn

from bundlerec.data.shards import Records
from bundlerec.data.shop import Relations
from bundlerec.models.base import LearnedConfig, Loss, Model, Plan, ReadRows, Step, default, inside, under
from bundlerec.models.bgcn import Bgcn, BgcnSettings
from bundlerec.models.bridge import Bridge
from bundlerec.models.bridge_config import BridgeSettings
from bundlerec.models.history import HistoryConfig
from bundlerec.models.mixture import MIX, Mixture
from bundlerec.models.pooled import Pooled, PooledSettings
from bundlerec.models.scoring import Scorer

HEADS: dict[str, Any] = {"pooled": Pooled, "bridge": Bridge, "bgcn": Bgcn}
SHARED_TABLES = ("items", "bundles")


class JointConfig(HistoryConfig):
    heads: list[Literal["pooled", "bridge", "bgcn"]] = Field(
        ["pooled", "bridge", "bgcn"], min_length=1, description="to train and mix"
    )
    pooled: PooledSettings = PooledSettings()
    bridge: BridgeSettings = BridgeSettings()
    bgcn: BgcnSettings = BgcnSettings()
    own_columns: float = Field(
        0.75, ge=0, le=1, description="share of a head's columns that the next does not read"
    )
    bgcn_weight: NonNegativeFloat = Field(
        6.0, description="of BGCN's loss, which thus keeps its usual weight decay"
    )
    # A stronger decay makes the other heads peak later, when BGCN does.
    weight_decay: float = default(HistoryConfig, "weight_decay", 2e-4)
    patience: int = default(HistoryConfig, "patience", 6)

    def head(self, name: str) -> LearnedConfig:
        return HEADS[name].Config.checked({"name": name, "dim": self.dim, **dict(getattr(self, name))})

    @model_validator(mode="after")
    def _heads_are_valid(self) -> "JointConfig":
        for name in self.heads:
            self.head(name)
        return self


class Joint(Model):
    Config = JointConfig
    stream = "users"
    heads: Any

    def __init__(self, config: JointConfig, relations: Relations) -> None:
        super().__init__(config, relations)
        self.config, self.phases = config, ["training"]
        self.heads = nn.ModuleDict({name: HEADS[name](config.head(name), relations) for name in config.heads})
        # Each head reads `dim` columns of the item and bundle tables, starting further right than the last.
        stride = round(config.dim * config.own_columns)
        self._first_columns = {name: place * stride for place, name in enumerate(self.heads)}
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
        inputs = {name: head.plan(streams[head.stream], step).inputs for name, head in self.heads.items()}
        return Plan(dict.fromkeys(self.tables), inputs)

    def _rows_for(self, head: str, rows: Mapping[str, Tensor]) -> dict[str, Tensor]:
        columns = slice(self._first_columns[head], self._first_columns[head] + self.config.dim)
        return {
            name: rows[name][:, columns].contiguous() if name in SHARED_TABLES else rows[name]
            for name in self.heads[head].tables
        }

    def losses(self, rows: Mapping[str, Tensor], inputs: Mapping[str, Any], step: Step) -> dict[str, Loss]:
        return {
            f"{name}/{term}": loss.times(self.config.bgcn_weight if name == "bgcn" else 1)
            for name, head in self.heads.items()
            for term, loss in head.losses(self._rows_for(name, rows), inputs[name], step).items()
        }

    def export(self, read: ReadRows) -> dict[str, Tensor]:
        rows = {name: read(name, None) for name in self.tables}
        tensors: dict[str, Tensor] = {}
        for name, head in self.heads.items():
            exported = head.export(partial(_take, self._rows_for(name, rows)))
            tensors |= under(name, {key: tensor.clone() for key, tensor in exported.items()})
        return tensors

    @classmethod
    def scorer(cls, config: Any, relations: Relations, tensors: Mapping[str, Tensor]) -> Scorer:
        heads = {
            name: HEADS[name].scorer(config.head(name), relations, inside(name, tensors))
            for name in config.heads
        }
        return Mixture(heads, relations, tensors.get(MIX))


def _take(rows: Mapping[str, Tensor], name: str, ids: Tensor | None) -> Tensor:
    return rows[name] if ids is None else rows[name][ids]
