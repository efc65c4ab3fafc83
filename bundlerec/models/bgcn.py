"""BGCN (Chang et al., SIGIR 2020). Equation numbers are the paper's."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from bundlerec.data.shop import Relations
from bundlerec.graph import adjacency
from bundlerec.graph.adjacency import Adjacency, BundleLinks, Normalisation
from bundlerec.models.base import Step, default
from bundlerec.models.layers import Dropout, unit_rows
from bundlerec.models.negatives import HardNegatives, draw_negatives
from bundlerec.models.pairs import PairConfig, PairModel, PairSettings


class BgcnSettings(PairSettings):
    layers: PositiveInt = Field(1, le=8, description="rounds of propagation at each level")
    levels: Literal["both", "item", "bundle"] = Field("both", description="which levels propagate")
    bundle_links: BundleLinks = Field("weighted", description="messages between bundles that share items")
    normalisation: Normalisation = Field("symmetric", description="of the graph; the paper prints mean")
    carry: bool = Field(True, description="a layer passes its input on beside its output")
    unit_length: bool = Field(True, description="layer outputs and pooled bundles are scaled to unit length")
    message_dropout: float = Field(0.2, ge=0, lt=1, description="share of a layer's outputs dropped")
    node_dropout: float = Field(0.0, ge=0, lt=1, description="share of nodes that send no message")
    loss: Literal["softmax", "bpr"] = default(PairSettings, "loss", "softmax")
    temperature: float = default(PairSettings, "temperature", 1.3)
    negatives: int = default(PairSettings, "negatives", 32)


class BgcnConfig(BgcnSettings, PairConfig):
    hard_negatives: HardNegatives = Field("both", description="the second phase's sampler; none skips it")
    hard_share: float = Field(0.1, ge=0, le=1, description="share of that phase's negatives that are hard")
    weight_decay: float = default(PairConfig, "weight_decay", 3e-5)


class Level(nn.Module):
    """The propagation of (2) or of (3). They differ only in their graph."""

    def __init__(self, name: str, graph: Adjacency, config: BgcnConfig) -> None:
        super().__init__()
        self.name, self.graph, self.config = name, graph, config
        widths = [config.dim * (depth + 1 if config.carry else 1) for depth in range(config.layers)]
        self.layers: Any = nn.ModuleList(nn.Linear(width, config.dim) for width in widths)
        self.message_dropout = Dropout(config.message_dropout)
        self.node_dropout = Dropout(config.node_dropout)

    def forward(self, x: Tensor, step: Step | None) -> list[Tensor]:
        """Every node's vector after 0, 1, ... layers."""
        outputs = [x]
        for depth, layer in enumerate(self.layers):
            senders = self.node_dropout(x, step, f"{self.name} nodes", whole_rows=True)
            # Transforming before aggregating is the same product, on narrower rows.
            hidden = F.leaky_relu_(self.graph(F.linear(senders, layer.weight)).add_(layer.bias))
            x = torch.cat([hidden, x], 1) if self.config.carry else hidden
            x = self.message_dropout(x, step, f"{self.name} {depth}")
            outputs.append(unit_rows(x) if self.config.unit_length else x)
        return outputs


class Bgcn(PairModel):
    Config = BgcnConfig

    def __init__(self, config: BgcnConfig, relations: Relations) -> None:
        others = {"both": ("items", "bundles"), "item": ("items",), "bundle": ("bundles",)}[config.levels]
        super().__init__(config, relations, ("users", *others))
        self.phases = ["uniform"] if config.hard_negatives == "none" else ["uniform", "hard"]
        if "items" in self.tables:
            self.item_level = Level("item", adjacency.item_level(relations, config.normalisation), config)
            self.pool = adjacency.users_and_pooled_bundles(relations)
        if "bundles" in self.tables:
            graph = adjacency.bundle_level(relations, config.normalisation, config.bundle_links)
            self.bundle_level = Level("bundle", graph, config)

    def vectors(self, rows: Mapping[str, Tensor], step: Step | None = None) -> tuple[Tensor, Tensor]:
        """(4) for all users and bundles, with the levels side by side so that (5) is one inner product."""
        counts = [self.relations.users, self.relations.bundles]
        users: list[Tensor] = []
        bundles: list[Tensor] = []
        if "items" in self.tables:
            layers = self.item_level(torch.cat([rows["users"], rows["items"]]), step)
            own, pooled = torch.cat([self.pool(layer) for layer in layers], 1).split(counts)
            users.append(own)
            bundles.append(unit_rows(pooled) if self.config.unit_length else pooled)
        if "bundles" in self.tables:
            for layer in self.bundle_level(torch.cat([rows["users"], rows["bundles"]]), step):
                for side, part in zip((users, bundles), layer.split(counts), strict=True):
                    side.append(part)
        return torch.cat(users, 1), torch.cat(bundles, 1)

    def draw(self, users: np.ndarray, positives: np.ndarray, step: Step) -> np.ndarray:
        config = self.config
        hard: HardNegatives = config.hard_negatives if step.phase == "hard" else "none"
        return draw_negatives(
            self.relations, users, positives, config.negatives, step, hard, config.hard_share
        )
