"""BGCN's propagation, BRIDGE's generator and the pooled tower, trained together on one set of tables."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, model_validator
from torch import Tensor, nn

from bundlerec.data.shards import Records
from bundlerec.data.shop import Relations
from bundlerec.models.base import LearnedConfig, Loss, Model, Plan, ReadRows, Step, inside
from bundlerec.models.bgcn import Bgcn, BgcnSettings
from bundlerec.models.bridge import Bridge
from bundlerec.models.bridge_config import BridgeSettings
from bundlerec.models.history import HistoryConfig
from bundlerec.models.mixture import MIX, Mixture
from bundlerec.models.pooled import Pooled, PooledSettings
from bundlerec.models.scoring import Scorer

HEADS: dict[str, Any] = {"pooled": Pooled, "bridge": Bridge, "bgcn": Bgcn}


class JointConfig(HistoryConfig):
    heads: list[Literal["pooled", "bridge", "bgcn"]] = Field(
        ["pooled", "bridge", "bgcn"], min_length=1, description="to train and mix"
    )
    pooled: PooledSettings = PooledSettings()
    bridge: BridgeSettings = BridgeSettings()
    bgcn: BgcnSettings = BgcnSettings()
    bgcn_offset: int = 0
    pooled_weight: NonNegativeFloat = Field(0.5, description="of that head's losses")
    bridge_weight: NonNegativeFloat = Field(0.5, description="of that head's losses")
    bgcn_weight: NonNegativeFloat = Field(0.5, description="of that head's losses")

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

    def __init__(self, config: JointConfig, relations: Relations) -> None:
        super().__init__(config, relations)
        self.config, self.phases = config, ["training"]
        self.heads: Any = nn.ModuleDict(
            {name: HEADS[name](config.head(name), relations) for name in config.heads}
        )
        self.tables = {
            table: replace(spec, width=config.dim + config.bgcn_offset)
            for head in self.heads.values()
            for table, spec in head.tables.items()
        }

    def rate_scale(self, weight_name: str) -> float:
        """BGCN's layers learn at the tables' rate, as they do alone. A Transformer cannot."""
        dense_lr = self.config.dense_lr or self.config.lr
        return self.config.lr / dense_lr if weight_name.startswith("heads.bgcn.") else 1

    def _columns(self, head: str, rows: Mapping[str, Tensor]) -> dict[str, Tensor]:
        first = self.config.bgcn_offset if head == "bgcn" else 0
        return {
            name: rows[name][:, first : first + self.config.dim].contiguous()
            for name in self.heads[head].tables
        }

    def plan(self, records: Records, step: Step) -> Plan:
        bundles = records["bundles"]
        streams = {
            "users": records,
            "pairs": {"user": records["user"][bundles.row_ids()], "bundle": bundles.indices},
        }
        inputs = {name: head.plan(streams[head.stream], step).inputs for name, head in self.heads.items()}
        return Plan(dict.fromkeys(self.tables), inputs)

    def losses(self, rows: Mapping[str, Tensor], inputs: Mapping[str, Any], step: Step) -> dict[str, Loss]:
        return {
            f"{name}/{term}": loss.times(getattr(self.config, f"{name}_weight"))
            for name, head in self.heads.items()
            for term, loss in head.losses(self._columns(name, rows), inputs[name], step).items()
        }

    def export(self, read: ReadRows) -> dict[str, Tensor]:
        """The shared tables once, and what else each head needs under its name."""
        rows = {name: read(name, None) for name in self.tables}
        tensors = {}
        for name, head in self.heads.items():
            mine = self._columns(name, rows)
            for key, tensor in head.export(lambda table, _: mine[table]).items():
                tensors[key if tensor is mine.get(key) else f"{name}.{key}"] = tensor
        return tensors

    @classmethod
    def scorer(cls, config: Any, relations: Relations, tensors: Mapping[str, Tensor]) -> Scorer:
        heads = {
            name: HEADS[name].scorer(config.head(name), relations, {**tensors, **inside(name, tensors)})
            for name in config.heads
        }
        return Mixture(heads, relations, tensors.get(MIX))
