"""Propagation runs over blocks. The whole graph is one block, and a batch's neighbourhood is another."""

import operator
from dataclasses import dataclass
from functools import reduce

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor, nn

from bundlerec.data.csr import Csr
from bundlerec.graph.operator import SparseOperator
from bundlerec.graph.sampling import EVERY_NEIGHBOUR, Fanout, renumbered


@dataclass(frozen=True)
class Hop:
    """A relation with scaled rows and columns, placed in a larger matrix. Only rows asked for are formed."""

    relation: Csr
    row_scale: np.ndarray
    column_scale: np.ndarray | None = None
    first_row: int = 0
    first_column: int = 0
    width: int | None = None

    def rows(self, nodes: np.ndarray, fanout: Fanout = EVERY_NEIGHBOUR) -> sp.csr_array:
        """A sampled row is scaled up, so that its sum is unbiased."""
        rows = nodes - self.first_row
        rows[(rows < 0) | (rows >= len(self.relation))] = -1
        kept, stands_for = fanout.neighbours(self.relation, rows)
        weights = np.repeat(self.row_scale[rows] * stands_for, kept.lengths)
        if self.column_scale is not None:
            weights *= self.column_scale[kept.indices]
        shape = len(nodes), self.width or self.relation.columns
        matrix = sp.csr_array((weights, kept.indices + self.first_column, kept.indptr), shape=shape)
        matrix.eliminate_zeros()
        return matrix


class Block(nn.Module):
    """`direct + left @ right`, from source nodes to target nodes. The product is never formed."""

    places: Tensor | None

    def __init__(
        self,
        direct: sp.sparray,
        places: np.ndarray,
        left: sp.sparray | None = None,
        right: sp.sparray | None = None,
    ) -> None:
        super().__init__()
        self.direct = SparseOperator(direct)
        self.factored = None
        if left is not None and left.nnz:
            self.factored = nn.Sequential(SparseOperator(right), SparseOperator(left))
        self.narrows = direct.shape[0] < direct.shape[1]
        self.register_buffer("places", torch.from_numpy(places) if self.narrows else None, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.direct(x) if self.factored is None else self.direct(x) + self.factored(x)

    def of_targets(self, x: Tensor) -> Tensor:
        """Every target is a source too."""
        return x if self.places is None else x.index_select(0, self.places)


@dataclass(frozen=True)
class Graph:
    """The square matrix `diag(loops) + sum(hops) + left @ right`, with `links` as (left, right)."""

    loops: np.ndarray
    hops: tuple[Hop, ...]
    links: tuple[Hop, Hop] | None = None

    def __len__(self) -> int:
        return len(self.loops)

    def direct(self, nodes: np.ndarray, fanout: Fanout = EVERY_NEIGHBOUR) -> sp.csr_array:
        loops = sp.csr_array((self.loops[nodes], nodes, np.arange(len(nodes) + 1)), (len(nodes), len(self)))
        return reduce(operator.add, (hop.rows(nodes, fanout.at(n)) for n, hop in enumerate(self.hops)), loops)

    def block(self, targets: np.ndarray, fanout: Fanout = EVERY_NEIGHBOUR) -> tuple[np.ndarray, Block]:
        """For sorted targets, their sorted sources and the block between them."""
        parts = {"direct": self.direct(targets, fanout), "places": targets}
        left: dict[str, sp.sparray] = {}
        if self.links:
            between, left = renumbered(left=self.links[0].rows(targets, fanout.at("left")))
            parts["right"] = self.links[1].rows(between, fanout.at("right"))
        sources, parts = renumbered(**parts)
        return sources, Block(**parts, **left)

    def whole(self) -> Block:
        return self.block(np.arange(len(self)))[1]

    def blocks(self, targets: np.ndarray, layers: int, fanout: Fanout) -> tuple[np.ndarray, list[Block]]:
        """The nodes that the first layer reads, and each layer's block."""
        blocks: list[Block] = []
        for depth in range(layers):
            targets, block = self.block(targets, fanout.at(depth))
            blocks.insert(0, block)
        return targets, blocks
