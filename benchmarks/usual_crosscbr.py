"""The baseline: CrossCBR written the usual way, with COO products and stock dropout and Adam."""

import numpy as np
import scipy.sparse as sp
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.usual_bgcn import coo, divided, xavier_tables


def light_graph(relation):
    edges = relation.to_scipy()
    graph = sp.block_array([[None, edges], [edges.T, None]], format="csr")
    return coo(divided(graph, np.sqrt(graph.sum(1)), np.sqrt(graph.sum(0))))


class UsualCrossCbr(nn.Module):
    def __init__(self, relations, config):
        super().__init__()
        self.config = config
        contents = relations.bundle_item.to_scipy()
        self.register_buffer("item_graph", light_graph(relations.user_item))
        self.register_buffer("bundle_graph", light_graph(relations.user_bundle))
        self.register_buffer("pooling", coo(divided(contents, contents.sum(1))))
        self.users, self.items, self.bundles = xavier_tables(relations, config.dim)

    def dropped(self, graph):
        values = F.dropout(graph.values(), self.config.edge_dropout, self.training)
        return torch.sparse_coo_tensor(
            graph.indices(), values, graph.shape, is_coalesced=True, check_invariants=False
        )

    def view(self, graph, others):
        graph, layers = self.dropped(graph), [x := torch.cat([self.users, others])]
        for _ in range(self.config.layers):
            x = torch.sparse.mm(graph, x)
            layers.append(F.normalize(x))
        return torch.stack(layers, 1).sum(1).split([len(self.users), len(others)])

    def forward(self):
        item_users, items = self.view(self.item_graph, self.items)
        bundle_users, bundles = self.view(self.bundle_graph, self.bundles)
        pooled = torch.sparse.mm(self.dropped(self.pooling), items)
        return torch.cat([item_users, bundle_users], 1), torch.cat([pooled, bundles], 1)

    def contrast(self, vectors):
        first, second = (F.normalize(view) for view in vectors.chunk(2, 1))
        logits = first @ second.T / self.config.contrast_temperature
        return F.cross_entropy(logits, torch.arange(len(logits), device=logits.device))

    def loss(self, users, positives, negatives):
        user_vectors, bundle_vectors = self()
        user, positive, negative = user_vectors[users], bundle_vectors[positives], bundle_vectors[negatives]
        ranking = -F.logsigmoid((user * (positive - negative)).sum(1)).mean()
        return ranking + self.config.contrast_weight * (self.contrast(user) + self.contrast(positive)) / 2
