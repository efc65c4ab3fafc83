"""BRIDGE's settings."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from bundlerec.models.base import LearnedConfig
from bundlerec.models.generator import GeneratorConfig

SAMPLED_ABOVE_ITEMS = 2048


class BridgeConfig(GeneratorConfig, LearnedConfig):
    generator: bool = Field(
        True, description="false is 'w/o Gen': a user's instructions are the pseudo bundle"
    )
    instructions: Literal["clusters", "history"] = Field(
        "clusters", description="the paper's (7), or the authors' code"
    )
    instruction_share: float = Field(
        0.05, ge=0, le=1, description="of the decoder's targets; 0 is 'w/o Inst'"
    )
    hide_share: float = Field(
        0.4, ge=0, le=1, description="of a user's bundles, hidden and predicted; 0 leaves targets in view"
    )
    hide_items: float = Field(
        0.5, ge=0, le=1, description="chance that hidden bundles take their items with them"
    )
    ordered_targets: bool = Field(
        False, description="the target is the next item, not any item still to come"
    )
    summary: bool = Field(
        True, description="the Transformer also gets the pooled vector of the whole history"
    )
    item_prior: bool = Field(True, description="the logits start from the items' log popularity")
    softmax: Literal["auto", "full", "sampled"] = Field(
        "auto", description=f"auto samples above {SAMPLED_ABOVE_ITEMS} items"
    )
    softmax_samples: PositiveInt = Field(768, description="items drawn for a sampled softmax")
    retrieval: Literal["learned", "similarity"] = Field(
        "learned", description="similarity is Jaccard and cosine (14)"
    )
    alpha: float = Field(0.6, ge=0, le=1, description="weight of Jaccard against cosine")
    own_dropout: float = Field(0.3, ge=0, lt=1, description="share of bundles whose own vector is dropped")
    graph_layers: NonNegativeInt = Field(1, le=8, description="of LightGCN on the co-occurrence graph")
    max_neighbours: PositiveInt = Field(16, description="of an item in that graph")
    clustering_weight: NonNegativeFloat = Field(0.1, description="of the loss (15)")
    generation_weight: NonNegativeFloat = Field(1.0, description="of the loss (16)")
    ranking_weight: NonNegativeFloat = Field(1.0, description="of the loss (17)")

    lr: PositiveFloat = Field(0.01, description="the tables' learning rate")
    dense_lr: PositiveFloat | None = Field(0.001, description="the Transformer's")
    weight_decay: NonNegativeFloat = Field(1e-4, description="L2 penalty on the tables, in the optimizer")
    dense_weight_decay: NonNegativeFloat | None = Field(1e-4, description="on the Transformer")
    batch_size: PositiveInt = Field(512, description="users a step over all ranks; see min_steps")
    patience: PositiveInt = Field(10, description="epochs with no gain on validation that end the run")

    @model_validator(mode="after")
    def _parts_fit_together(self) -> "BridgeConfig":
        if self.retrieval == "learned" and not (self.generator and self.hide_share):
            raise ValueError(
                "model.retrieval=learned needs model.generator=true and a model.hide_share above 0; "
                "set model.retrieval=similarity"
            )
        return self
