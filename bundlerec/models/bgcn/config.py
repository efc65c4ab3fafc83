"""BGCN's settings."""

from typing import Literal

from pydantic import Field

from bundlerec.graph.adjacency import BundleLinks, Normalisation
from bundlerec.models.base import TUNED_PAIRS
from bundlerec.models.bgcn.level import LevelSettings
from bundlerec.models.common.negatives import HardNegatives
from bundlerec.models.common.scale import GraphChoice, SamplingSettings
from bundlerec.models.pairs import PairConfig, PairSettings
from bundlerec.settings import default


class BgcnSettings(LevelSettings, PairSettings, SamplingSettings):
    levels: Literal["both", "item", "bundle"] = Field("both", description="which levels propagate")
    bundle_links: BundleLinks = Field("weighted", description="messages between bundles that share items")
    normalisation: Normalisation = Field("symmetric", description="of the graph; the paper prints mean")
    loss: Literal["softmax", "bpr"] = default(PairSettings, "loss", "softmax")
    temperature: float = default(PairSettings, "temperature", 1.3)
    negatives: int = default(PairSettings, "negatives", 32)
    fanout: int | None = default(SamplingSettings, "fanout", 10)


class BgcnConfig(BgcnSettings, GraphChoice, PairConfig):
    hard_negatives: HardNegatives = Field("both", description="the second phase's sampler; none skips it")
    hard_share: float = Field(0.1, ge=0, le=1, description="share of that phase's negatives that are hard")
    weight_decay: float = default(PairConfig, "weight_decay", 3e-5)
    decay_pairs: int | None = default(PairConfig, "decay_pairs", TUNED_PAIRS)
