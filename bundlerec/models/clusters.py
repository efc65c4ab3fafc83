"""BRIDGE's correlation-based item clustering: its equations (2) to (5) and (15)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bundlerec.data.csr import Csr
from bundlerec.data.relations import Relations
from bundlerec.graph.adjacency import reciprocal
from bundlerec.graph.blocks import Block, Graph, Hop
from bundlerec.graph.cooccurrence import cooccurrence
from bundlerec.models.base import Loss, rows_at
from bundlerec.models.history import sample_rows
from bundlerec.models.layers import top, unit_rows
from bundlerec.randomness import uniform

SIMILARITIES_PER_CHUNK = 2**22


class Clusters(nn.Module):
    def __init__(self, relations: Relations, layers: int, max_neighbours: int, sampled: bool) -> None:
        super().__init__()
        self.layers = layers
        self.neighbours = cooccurrence(relations, max_neighbours)
        self.related = self.neighbours | Csr.from_scipy(sp.eye_array(relations.items))
        scale = reciprocal(self.related.lengths, 0.5)
        self.graph = Graph(scale**2, (Hop(self.neighbours, scale, scale),))
        self.whole: Any = None if sampled else self.graph.whole()

    def summed(self, items: Tensor, blocks: Sequence[Block] | None = None) -> Tensor:
        """(2), summed over the layers. Scaled to unit length, as in (3), a sum is as good as a mean."""
        total = items
        for block in [self.whole] * self.layers if blocks is None else blocks:
            [items] = block([items])
            total = rows_at(total, block.targets()) + items
        return total

    def triples(self, anchors: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """Rows of an anchor, an item that shares a user with it, and one that does not."""
        usable = self.neighbours.lengths_of(anchors) > 0
        anchors, keys = anchors[usable], keys[usable]
        near = self.neighbours.draw_member(anchors, uniform(keys, "near"))
        far = self.related.draw_non_member(anchors, uniform(keys, "far"))
        return np.column_stack([anchors, near, far])[far >= 0]

    def surroundings(self, anchors: np.ndarray, keys: np.ndarray, count: int) -> np.ndarray:
        """Where a large catalogue is searched for a cluster: the anchor, and items within two hops of it."""
        near = self.related[anchors] @ self.related
        others = sample_rows(near.keep(near.indices != anchors[near.row_ids()]), count, keys, "surroundings")
        return np.column_stack([anchors, others])


def clustering_loss(summed: Tensor, triples: Tensor) -> Loss:
    """(15). By (5), ln(1 / d) is the correlation (4)."""
    anchor, near, far = unit_rows(F.embedding(triples, summed)).unbind(1)
    return Loss(F.softplus((anchor * (far - near)).sum(1)).sum(), len(triples))


@torch.no_grad()
def nearest_items(unit: Tensor, anchors: Tensor, count: int) -> Tensor:
    """Each anchor's cluster, nearest first, so it starts with the anchor."""
    chunks = anchors.split(max(1, SIMILARITIES_PER_CHUNK // len(unit)))
    return torch.cat([top(unit[chunk] @ unit.T, min(count, len(unit)))[1] for chunk in chunks])


@torch.no_grad()
def nearest_among(summed: Tensor, surroundings: Tensor, count: int) -> Tensor:
    """The same within rows of `Clusters.surroundings`. Returns columns of those, with the padding last."""
    unit = unit_rows(summed[surroundings])
    similarity = (unit * unit[:, :1]).sum(2).masked_fill_(surroundings < 0, -torch.inf)
    return similarity.topk(count).indices
