"""Normalised adjacency over two kinds of node: users first, then items or bundles."""

from typing import Literal

import numpy as np
import scipy.sparse as sp
from torch import Tensor, nn

from bundlerec.data.csr import Csr
from bundlerec.data.shop import Relations
from bundlerec.errors import UserError
from bundlerec.graph.operator import SparseOperator

Normalisation = Literal["symmetric", "mean"]
BundleLinks = Literal["weighted", "unweighted", "none"]

MAX_EXPLICIT_PAIRS = 100_000_000


def reciprocal(values: np.ndarray, power: float = 1) -> np.ndarray:
    """`values ** -power`, and 0 where a node has no neighbours."""
    return np.power(values, -power, out=np.zeros(len(values)), where=values > 0, dtype=float)


def row_normalised(relation: Csr, power: float = 1) -> sp.csr_array:
    """Rows that average their neighbours (power 1) or have unit length (power 0.5)."""
    return sp.diags_array(reciprocal(relation.lengths, power)) @ relation.to_scipy(float)


def bipartite(relation: Csr) -> sp.csr_array:
    matrix = relation.to_scipy(float)
    return sp.block_array([[None, matrix], [matrix.T, None]], format="csr")


def light_graph(relation: Csr) -> SparseOperator:
    """LightGCN's graph: symmetric normalisation and no self-loops."""
    edges = bipartite(relation)
    scale = sp.diags_array(reciprocal(edges.sum(1), 0.5))
    return SparseOperator(scale @ edges @ scale)


class Adjacency(nn.Module):
    """The matrix `direct + left @ right.T`. The product is never formed: it is nearly dense."""

    def __init__(self, direct: sp.sparray, factors: tuple[sp.sparray, sp.sparray] | None = None) -> None:
        super().__init__()
        self.direct = SparseOperator(direct)
        self.factored = None
        if factors is not None and factors[0].nnz:
            self.factored = nn.Sequential(SparseOperator(factors[1].T), SparseOperator(factors[0]))

    def forward(self, x: Tensor) -> Tensor:
        return self.direct(x) if self.factored is None else self.direct(x) + self.factored(x)


def _adjacency(
    edges: sp.sparray,
    normalisation: Normalisation,
    links: sp.sparray | None = None,
    factor: sp.sparray | None = None,
) -> Adjacency:
    """Self-loops, `edges`, and a second kind of neighbour that is `links + factor @ factor.T`."""
    nodes = edges.shape[0]
    links = sp.csr_array((nodes, nodes)) if links is None else links
    factor = sp.csr_array((nodes, 1)) if factor is None else factor
    loops, degrees = sp.eye_array(nodes), edges.sum(1)
    link_degrees = links.sum(1) + factor @ factor.sum(0)
    if normalisation == "symmetric":
        scale = sp.diags_array(reciprocal(1 + degrees + link_degrees, 0.5))
        return Adjacency(scale @ (loops + edges + links) @ scale, (scale @ factor, scale @ factor))
    mean, link_mean = sp.diags_array(reciprocal(degrees)), sp.diags_array(reciprocal(link_degrees))
    return Adjacency(loops + mean @ edges + link_mean @ links, (link_mean @ factor, factor))


def item_level(relations: Relations, normalisation: Normalisation) -> Adjacency:
    return _adjacency(bipartite(relations.user_item), normalisation)


def bundle_level(relations: Relations, normalisation: Normalisation, links: BundleLinks) -> Adjacency:
    """Users and their bundles, and bundles linked to the other bundles with which they share items."""
    edges = bipartite(relations.user_bundle)
    if links == "none":
        return _adjacency(edges, normalisation)

    sharing = relations.item_bundle.lengths
    # An item that only one bundle holds links nothing.
    contents = row_normalised(relations.bundle_item, 0.5)[:, sharing > 1]
    factor = sp.vstack([sp.csr_array((relations.users, contents.shape[1])), contents], format="csr")
    if links == "weighted":
        own_overlap = sp.diags_array(factor.multiply(factor).sum(1))
        return _adjacency(edges, normalisation, -own_overlap, factor)

    pairs = min(np.square(sharing, dtype=float).sum(), relations.bundles**2)
    if pairs > MAX_EXPLICIT_PAIRS:
        raise UserError(
            f"model.bundle_links=unweighted stores every pair of overlapping bundles, up to {pairs:,.0f} "
            f"here, and the limit is {MAX_EXPLICIT_PAIRS:,}: use model.bundle_links=weighted"
        )
    overlapping = (factor @ factor.T).sign()
    return _adjacency(edges, normalisation, overlapping - sp.diags_array(overlapping.diagonal()))


def users_and_pooled_bundles(relations: Relations) -> SparseOperator:
    """From rows of users and items to rows of users and bundles, a bundle being the mean of its items."""
    return SparseOperator(
        sp.block_diag([sp.eye_array(relations.users), row_normalised(relations.bundle_item)])
    )
