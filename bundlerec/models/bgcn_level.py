"""One level of BGCN: the propagation of (2) or of (3), which differ only in their graph."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, starmap
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from bundlerec.graph.blocks import Block, Graph
from bundlerec.graph.operator import product
from bundlerec.models.base import Step, Store, rows_at
from bundlerec.models.layers import Dropout, masked, unit_parts
from bundlerec.settings import Settings

# A wide matrix as tensors of the tables' width. Joining them costs a pass, and slows the lookups that follow.
Columns = list[Tensor]


class State(NamedTuple):
    """The vectors of one kind of node. Dropout is still to come, so that it shares a pass with scaling."""

    columns: Columns
    mask: Tensor | None = None

    def rows(self, places: Tensor | None) -> "State":
        mask = None if self.mask is None else rows_at(self.mask, places)
        return State([rows_at(x, places) for x in self.columns], mask)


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

    def _state(self, depth: int, messages: Tensor, own: Columns) -> Columns:
        hidden = F.leaky_relu_(messages.add_(self.layers[depth].bias))
        return [hidden, *own] if self.config.carry else [hidden]

    def _output(self, state: Columns, mask: Tensor | None = None) -> Columns:
        return unit_parts(state, mask) if self.config.unit_length else masked(state, mask)

    def _messages(self, depth: int, block: Block, states: list[State], step: Step | None) -> list[Tensor]:
        senders = [torch.cat(columns, 1) if len(columns) > 1 else columns[0] for columns, _ in states]
        weight = self.layers[depth].weight
        sizes = [len(x) for x in senders]
        if (mask := self.node_dropout.mask(weight, (sum(sizes), 1), step, f"{self.name} nodes")) is not None:
            senders = list(map(torch.mul, senders, mask.split(sizes)))
        # The two orders give one product. Transform the fewer rows, or else aggregate the narrower.
        if block.narrows:
            return [F.linear(total, weight) for total in block(senders)]
        return block([F.linear(x, weight) for x in senders])

    def forward(
        self,
        users: Tensor,
        others: Tensor,
        step: Step | None,
        blocks: Sequence[Block] | None = None,
        wanted: Tensor | None = None,
    ) -> list[Columns]:
        """The vectors of the last block's users, or of those `wanted`, and of its other targets."""
        kinds = [[State([users])], [State([others])]]  # for each kind, its states after 0, 1, ... layers
        for depth, block in enumerate(blocks or [self.whole] * len(self.layers)):
            inputs = [State(masked(*states[-1])) for states in kinds]
            width = users.shape[1] * (depth + 2 if self.config.carry else 1)
            mask = self.message_dropout.mask(users, (sum(block.sizes), width), step, f"{self.name} {depth}")
            masks = (None, None) if mask is None else mask.split(block.sizes)
            for kind, messages in enumerate(self._messages(depth, block, inputs, step)):
                states = [state.rows(block.targets(kind)) for state in [*kinds[kind][:-1], inputs[kind]]]
                kinds[kind] = [*states, State(self._state(depth, messages, states[-1].columns), masks[kind])]
        kinds[0] = [state.rows(wanted) for state in kinds[0]]
        return [[*first.columns, *chain(*starmap(self._output, later))] for first, *later in kinds]

    def _next_state(self, depth: int, x: Tensor, between: Tensor | None, nodes: np.ndarray) -> Tensor:
        total, weight = product(self.graph.direct(nodes), x), self.layers[depth].weight
        if self.graph.links and between is not None:
            total += product(self.graph.links[0].rows(nodes), between)
        state = self._state(depth, F.linear(total.to(weight), weight), [x[nodes].to(weight)])
        return torch.cat(state, 1).to(x)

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
            return torch.cat([stored[0][nodes], *(self._output([state])[0] for state in later)], 1)

        return outputs


def _through(hop: Any, x: Tensor, nodes: np.ndarray) -> Tensor:
    return product(hop.rows(nodes), x)
