"""LightGCN (He et al., SIGIR 2020) on the user-bundle graph."""

from collections.abc import Mapping

from pydantic import Field, PositiveInt
from torch import Tensor

from bundlerec.data.interactions import Interactions
from bundlerec.graph.adjacency import LightGraph
from bundlerec.models.base import Step
from bundlerec.models.pairs import PairConfig, PairModel
from bundlerec.settings import default


class LightGcnConfig(PairConfig):
    layers: PositiveInt = Field(2, le=8, description="rounds of propagation")
    weight_decay: float = default(PairConfig, "weight_decay", 3e-6)
    averaging: float = default(PairConfig, "averaging", 0.8)
    patience: int = default(PairConfig, "patience", 15)


class LightGcn(PairModel):
    Config = LightGcnConfig

    def __init__(self, config: LightGcnConfig, relations: Interactions) -> None:
        super().__init__(config, relations)
        self.graph = LightGraph(relations.user_bundle)

    def vectors(self, rows: Mapping[str, Tensor], step: Step | None = None) -> tuple[Tensor, Tensor]:
        users, bundles = layer = rows["users"], rows["bundles"]
        for _ in range(self.config.layers):
            layer = self.graph(*layer)
            users, bundles = users + layer[0], bundles + layer[1]
        return users / (self.config.layers + 1), bundles / (self.config.layers + 1)
