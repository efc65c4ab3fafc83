"""BRIDGE's settings."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from bundlerec.data.interactions import Interactions
from bundlerec.models.bridge.generator import GeneratorSettings
from bundlerec.models.common.history import HistoryConfig
from bundlerec.models.common.softmax import SoftmaxSettings
from bundlerec.models.common.tower import PoolingSettings


class BridgeSettings(GeneratorSettings, PoolingSettings, SoftmaxSettings):
    generator: bool = Field(
        True, description="false is 'w/o Gen': a user's instructions are the pseudo bundle"
    )
    instructions: Literal["clusters", "history"] = Field(
        "clusters", description="the paper's Eq. 7, or the authors' code"
    )
    instruction_share: float = Field(
        0.05, ge=0, le=1, description="of the decoder's targets; 0 is 'w/o Inst'"
    )
    ordered_targets: bool = Field(
        False, description="the target is the next item, not any item still to come"
    )
    summary: bool = Field(
        True, description="the Transformer also gets the pooled vector of the whole history"
    )
    item_prior: bool = Field(True, description="the logits start from the items' log popularity")
    retrieval: Literal["learned", "similarity"] = Field(
        "learned", description="similarity is Jaccard and cosine (Eq. 14)"
    )
    alpha: float = Field(0.6, ge=0, le=1, description="weight of Jaccard against cosine")
    graph_layers: NonNegativeInt = Field(1, le=8, description="of LightGCN on the co-occurrence graph")
    max_neighbours: PositiveInt = Field(16, description="of an item in that graph")
    clustering_weight: NonNegativeFloat = Field(0.1, description="of the clustering loss (Eq. 15)")
    generation_weight: NonNegativeFloat = Field(0.3, description="of the generation loss (Eq. 16)")
    ranking_weight: NonNegativeFloat = Field(1.0, description="of the ranking loss (Eq. 17)")


class BridgeConfig(BridgeSettings, HistoryConfig):
    @model_validator(mode="after")
    def _parts_fit_together(self) -> "BridgeConfig":
        if self.dim % self.heads:
            raise ValueError(f"model.dim={self.dim} must be a multiple of the {self.heads} attention heads")
        if self.retrieval == "learned" and not (self.generator and self.hide_share):
            raise ValueError(
                "model.retrieval=learned needs model.generator=true and a model.hide_share above 0; "
                "set model.retrieval=similarity"
            )
        if self.retrieval == "similarity" and self.graph == "sampled":
            raise ValueError("model.retrieval=similarity needs the whole graph: set model.graph=whole")
        return self

    def is_sampled(self, interactions: Interactions) -> bool:
        return self.retrieval == "learned" and super().is_sampled(interactions)
