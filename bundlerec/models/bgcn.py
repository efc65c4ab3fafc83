"""BGCN (Chang et al., SIGIR 2020). Equation numbers are the paper's."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from bundlerec.data.shards import Records
from bundlerec.data.shop import Relations
from bundlerec.graph import adjacency
from bundlerec.graph.adjacency import Adjacency, BundleLinks, Normalisation
from bundlerec.graph.operator import sampled_dots
from bundlerec.models.base import LearnedConfig, Loss, Model, Plan, ReadRows, Step, TableSpec
from bundlerec.models.layers import Dropout, unit_rows
from bundlerec.models.losses import RANKING_LOSSES
from bundlerec.models.negatives import HardNegatives, draw_negatives

INITIAL_SPREAD = 0.02


class BgcnConfig(LearnedConfig):
    dim: PositiveInt = Field(64, le=4096, description="width of the tables and of each layer")
    layers: PositiveInt = Field(1, le=8, description="rounds of propagation at each level")
    levels: Literal["both", "item", "bundle"] = Field("both", description="which levels propagate")
    bundle_links: BundleLinks = Field("weighted", description="messages between bundles that share items")
    normalisation: Normalisation = Field("symmetric", description="of the graph; the paper prints mean")
    carry: bool = Field(True, description="a layer passes its input on beside its output")
    unit_length: bool = Field(True, description="layer outputs and pooled bundles are scaled to unit length")
    message_dropout: float = Field(0.2, ge=0, lt=1, description="share of a layer's outputs dropped")
    node_dropout: float = Field(0.0, ge=0, lt=1, description="share of nodes that send no message")
    loss: Literal["softmax", "bpr"] = Field("softmax", description="the two agree at one negative")
    temperature: PositiveFloat = Field(1.3, description="the loss divides scores by it")
    negatives: PositiveInt = Field(32, le=1024, description="negative bundles for each pair")
    hard_negatives: HardNegatives = Field("both", description="the second phase's sampler; none skips it")
    hard_share: float = Field(0.1, ge=0, le=1, description="share of that phase's negatives that are hard")
    l2: NonNegativeFloat = Field(0.0, description="L2 penalty on the batch's propagated vectors")
    weight_decay: NonNegativeFloat = Field(3e-5, description="L2 penalty on all weights, in the optimizer")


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


class Bgcn(Model):
    Config = BgcnConfig

    def __init__(self, config: BgcnConfig, relations: Relations) -> None:
        super().__init__(config, relations)
        self.config = config
        self.phases = ["uniform"] if config.hard_negatives == "none" else ["uniform", "hard"]
        sizes = {"users": relations.users}
        if config.levels != "bundle":
            sizes["items"] = relations.items
            self.item_level = Level("item", adjacency.item_level(relations, config.normalisation), config)
            self.pool = adjacency.users_and_pooled_bundles(relations)
        if config.levels != "item":
            sizes["bundles"] = relations.bundles
            graph = adjacency.bundle_level(relations, config.normalisation, config.bundle_links)
            self.bundle_level = Level("bundle", graph, config)
        self.tables = {name: TableSpec(rows, config.dim, INITIAL_SPREAD) for name, rows in sizes.items()}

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

    def plan(self, records: Records, step: Step) -> Plan:
        users, positives, config = records["user"], records["bundle"], self.config
        hard = config.hard_negatives if step.phase == "hard" else "none"
        negatives = draw_negatives(
            self.relations, users, positives, config.negatives, step, hard, config.hard_share
        )
        inputs = {
            "users": users,
            "bundles": np.column_stack([positives, negatives.clip(min=0)]),
            "usable": negatives >= 0,
        }
        return Plan(dict.fromkeys(self.tables), inputs)

    def losses(self, rows: Mapping[str, Tensor], inputs: Mapping[str, Tensor], step: Step) -> dict[str, Loss]:
        users, bundles = self.vectors(rows, step)
        users, compared = users.index_select(0, inputs["users"]), inputs["bundles"]
        scores = sampled_dots(users, bundles, compared) / self.config.temperature
        losses: dict[str, Tensor] = {
            self.config.loss: RANKING_LOSSES[self.config.loss](scores, inputs["usable"])
        }
        if self.config.l2:
            # Each user, positive and negative of (6) counts once for each of the two scores that it is in.
            squares = bundles.square().sum(1)[compared]
            total = 2 * users.square().sum() + squares[:, 0].sum() + squares[:, 1:].mean(1).sum()
            losses["l2"] = self.config.l2 * total
        return {name: Loss(total, len(users)) for name, total in losses.items()}

    def export(self, read: ReadRows) -> dict[str, Tensor]:
        users, bundles = self.vectors({name: read(name, None) for name in self.tables})
        return {"users": users, "bundles": bundles}
