"""The settings `orders.*`."""

from typing import Literal

from pydantic import Field, PositiveInt

from bundlerec.models.base import LearnedConfig
from bundlerec.models.bridge.generator import GeneratorSettings
from bundlerec.models.common.scale import GraphChoice
from bundlerec.settings import default


class OrdersConfig(GeneratorSettings, GraphChoice, LearnedConfig):
    name: Literal["orders"] = "orders"
    enabled: bool | None = Field(
        None, description="learn from orders; null: for joint and bridge, or with no bundles"
    )
    generator: bool = Field(True, description="false ranks by the counts alone")
    repeats: bool | None = Field(
        None, description="offer items that a customer has had; null: as repeats, or by the data"
    )
    word_rows: PositiveInt = Field(2**14, le=2**24, description="rows of the table of hashed words")
    softmax_samples: PositiveInt = Field(1024, description="items drawn as a step's negatives")
    own_dropout: float = Field(0.1, ge=0, lt=1, description="share of items that stand on their words alone")
    empty_share: float = Field(
        0.2, ge=0, le=1, description="of the carts of training, which teach the next order"
    )
    candidates: int = Field(150, ge=10, le=2000, description="items that the re-ranker sees")
    trees: int = Field(200, ge=1, le=5000, description="of the re-ranker")
    dim: int = default(LearnedConfig, "dim", 128)
    context: int = default(GeneratorSettings, "context", 12)
    max_size: int = default(GeneratorSettings, "max_size", 8)
    pointer: bool = default(GeneratorSettings, "pointer", False)
    dropout: float = default(GeneratorSettings, "dropout", 0)
    order_dropout: float = Field(
        0.15, ge=0, lt=1, description="of an order's inputs and state, alike on any number of ranks"
    )
    dense_lr: float | None = default(LearnedConfig, "dense_lr", 0.002)
    weight_decay: float = default(LearnedConfig, "weight_decay", 1e-4)
    decay_pairs: int | None = default(LearnedConfig, "decay_pairs", 20_000)
    batch_size: int = default(LearnedConfig, "batch_size", 256)
    averaging: float = default(LearnedConfig, "averaging", 0.6)
    patience: int = default(LearnedConfig, "patience", 2)
    epochs: PositiveInt = Field(10, description="the most epochs, if the run's own limit is not lower")
    epoch_steps: PositiveInt = Field(500, description="the most steps in an epoch")
