"""One level of BGCN: the propagation of (2) or of (3), which differ only in their graph."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from bundlerec.graph.blocks import Block, Graph
from bundlerec.graph.operator import product
from bundlerec.models.base import Step, Store
from bundlerec.models.layers import Dropout, unit_rows
from bundlerec.settings import Settings


class LevelSettings(Settings):
    layers: PositiveInt = Field(1, le=8, description="rounds of propagation at each level")
    carry: bool = Field(True, description="a layer passes its input on beside its output")
    unit_length: bool = Field(True, description="layer outputs and pooled bundles are scaled to unit length")
    message_dropout: float = Field(0.2, ge=0, lt=1, description="share of a layer's outputs dropped")
    node_dropout: float = Field(0.0, ge=0, lt=1, description="share of nodes that send no message")


class Level(nn.Module):
    def __init__(self, name: str, graph: Graph, config: LevelSettings, dim: int, sampled: bool) -> None:
        super().__init__()
        self.name, self.graph, self.config = name, graph, config
        self.whole: Any = None if sampled else graph.whole()
        widths = [dim * (depth + 1 if config.carry else 1) for depth in range(config.layers)]
        self.layers: Any = nn.ModuleList(nn.Linear(width, dim) for width in widths)
        self.message_dropout = Dropout(config.message_dropout)
        self.node_dropout = Dropout(config.node_dropout)

    def _activated(self, depth: int, messages: Tensor, own: Tensor, step: Step | None = None) -> Tensor:
        hidden = F.leaky_relu_(messages.add_(self.layers[depth].bias))
        dropout, site = self.message_dropout, f"{self.name} {depth}"
        return dropout.joined(hidden, own, step, site) if self.config.carry else dropout(hidden, step, site)

    def _output(self, x: Tensor) -> Tensor:
        return unit_rows(x) if self.config.unit_length else x

    def forward(self, x: Tensor, step: Step | None, blocks: Sequence[Block] | None = None) -> list[Tensor]:
        """The vectors of the last block's targets after 0, 1, ... layers."""
        states = [x]
        for depth, block in enumerate(blocks or [self.whole] * len(self.layers)):
            senders = self.node_dropout(states[-1], step, f"{self.name} nodes", whole_rows=True)
            # The two orders give one product. Transform the fewer rows, or else aggregate the narrower.
            weight = self.layers[depth].weight
            messages = F.linear(block(senders), weight) if block.narrows else block(F.linear(senders, weight))
            states = [block.of_targets(state) for state in states]
            states.append(self._activated(depth, messages, states[-1], step))
        return [states[0], *map(self._output, states[1:])]

    def _next_state(self, depth: int, x: Tensor, between: Tensor | None, nodes: np.ndarray) -> Tensor:
        total, weight = product(self.graph.direct(nodes), x), self.layers[depth].weight
        if self.graph.links and between is not None:
            total += product(self.graph.links[0].rows(nodes), between)
        return self._activated(depth, F.linear(total.to(weight), weight), x[nodes].to(weight)).to(x)

    def exactly(self, store: Store, table: str) -> Callable[[np.ndarray], Tensor]:
        """What `forward` gives any nodes on the whole graph, side by side. It goes a layer at a time."""
        users, others = store.table("users"), store.table(table)
        first, stored, compute = len(users), [], None

        def raw(nodes: np.ndarray) -> Tensor:
            return torch.cat([users[nodes[nodes < first]], others[nodes[nodes >= first] - first]])

        for depth in range(len(self.layers)):
            stored.append(store.rows(len(self.graph), compute or raw))
            between = None
            if self.graph.links:
                right = self.graph.links[1]
                between = store.rows(len(right.relation), partial(_through, right, stored[-1]))
            compute = partial(self._next_state, depth, stored[-1], between)

        def outputs(nodes: np.ndarray) -> Tensor:
            later = [*(state[nodes] for state in stored[1:]), (compute or raw)(nodes)]
            return torch.cat([stored[0][nodes], *map(self._output, later)], 1)

        return outputs


def _through(hop: Any, x: Tensor, nodes: np.ndarray) -> Tensor:
    return product(hop.rows(nodes), x)
