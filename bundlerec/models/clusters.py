"""BRIDGE's correlation-based item clustering: its equations (2) to (5) and (15)."""

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bundlerec.data.csr import Csr
from bundlerec.data.shop import Relations
from bundlerec.graph.adjacency import reciprocal
from bundlerec.graph.cooccurrence import cooccurrence
from bundlerec.graph.operator import SparseOperator
from bundlerec.models.base import Loss
from bundlerec.models.layers import unit_rows
from bundlerec.randomness import uniform

SIMILARITIES_PER_CHUNK = 2**22


class Clusters(nn.Module):
    def __init__(self, relations: Relations, layers: int, max_neighbours: int) -> None:
        super().__init__()
        self.layers = layers
        self.neighbours = cooccurrence(relations.user_item, max_neighbours)
        self.related = self.neighbours | Csr.from_scipy(sp.eye_array(relations.items))
        scale = sp.diags_array(reciprocal(self.related.lengths, 0.5))
        self.graph = SparseOperator(scale @ self.related.to_scipy(float) @ scale)

    def summed(self, items: Tensor) -> Tensor:
        """(2), summed over the layers. Scaled to unit length, as in (3), a sum is as good as a mean."""
        return self.graph.sum_of_powers(items, self.layers)

    def triples(self, anchors: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """Rows of an anchor, an item that shares a user with it, and one that does not."""
        usable = self.neighbours.lengths_of(anchors) > 0
        anchors, keys = anchors[usable], keys[usable]
        places = (uniform(keys, "near") * self.neighbours.lengths_of(anchors)).astype(np.int64)
        near = self.neighbours.indices[self.neighbours.indptr[anchors] + places]
        far = self.related.draw_non_member(anchors, uniform(keys, "far"))
        return np.column_stack([anchors, near, far])[far >= 0]


def clustering_loss(summed: Tensor, triples: Tensor) -> Loss:
    """(15). By (5), ln(1 / d) is the correlation (4)."""
    anchor, near, far = unit_rows(F.embedding(triples, summed)).unbind(1)
    return Loss(F.softplus((anchor * (far - near)).sum(1)).sum(), len(triples))


@torch.no_grad()
def nearest_items(unit: Tensor, anchors: Tensor, count: int) -> Tensor:
    """Each anchor's cluster, nearest first, so it starts with the anchor."""
    chunks = anchors.split(max(1, SIMILARITIES_PER_CHUNK // len(unit)))
    return torch.cat([(unit[chunk] @ unit.T).topk(min(count, len(unit))).indices for chunk in chunks])
