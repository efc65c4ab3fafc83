"""The settings of `joint`."""

from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, model_validator

from bundlerec.models.bgcn.config import BgcnSettings
from bundlerec.models.bgcn.model import Bgcn
from bundlerec.models.bridge.config import BridgeSettings
from bundlerec.models.bridge.model import Bridge
from bundlerec.models.common.history import HistoryConfig
from bundlerec.models.pooled.config import PooledSettings
from bundlerec.models.pooled.model import Pooled
from bundlerec.settings import default

HEADS: dict[str, Any] = {"pooled": Pooled, "bridge": Bridge, "bgcn": Bgcn}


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

    def head(self, name: str) -> Any:
        shared = {"name": name, "dim": self.dim, "graph": self.graph}
        return HEADS[name].Config.checked(shared | dict(getattr(self, name)))

    @model_validator(mode="after")
    def _heads_are_valid(self) -> "JointConfig":
        for name in self.heads:
            self.head(name)
        return self
