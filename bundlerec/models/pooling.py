"""Bundles and users as sums of their parts, and the scores of the catalogue for a history."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from bundlerec.data.csr import Csr
from bundlerec.data.relations import Relations
from bundlerec.graph.adjacency import contents
from bundlerec.graph.operator import SparseOperator, product
from bundlerec.graph.sampling import renumbered
from bundlerec.models.base import Bags, Loss, Step, Store, rows_at
from bundlerec.models.catalogue_loss import Question, catalogue_loss
from bundlerec.models.layers import NEVER, Dropout, bar, constant, log_sum_exp, unit_rows, widened
from bundlerec.models.overlap import (
    Columnwise,
    DenseShares,
    Shares,
    add_overlap,
    catalogue_shares,
    group_size,
    shares_among,
    shares_of_pairs,
)
from bundlerec.models.scale import SamplingSettings
from bundlerec.models.scoring import Query

# With fewer buyers a bundle's own vector could only memorise, so its items alone stand for it.
MIN_BUYERS = 2
# Under Adam a lone number moves by about one learning rate a step. These gains let it keep up.
SCALE_GAIN, OVERLAP_GAIN = 10, 200
INITIAL_ITEM_WEIGHT = 2.0
CatalogueUse = Literal["whole", "sampled", "scoring"]


class PoolingSettings(SamplingSettings):
    hide_share: float = Field(0.6, ge=0, le=1, description="of a user's bundles, hidden and predicted")
    hide_items: float = Field(1.0, ge=0, le=1, description="chance that they take their items with them")
    own_dropout: float = Field(0.5, ge=0, lt=1, description="share of bundles whose own vector is dropped")
    overlap: bool = Field(True, description="learn what it is worth to have a bundle's items already")


class History(NamedTuple):
    """A pair of `Csr` in a plan, and of `Bags` on a device."""

    items: Any
    bundles: Any


def pooled(vectors: Tensor, bags: Bags) -> Tensor:
    """Each bag's sum over the square root of its size."""
    sums = F.embedding_bag(bags.indices, vectors, bags.indptr, mode="sum", include_last_offset=True)
    return sums * bags.indptr.diff().clamp(min=1).to(sums.dtype).rsqrt()[:, None]


def expected_sales(sales: np.ndarray) -> np.ndarray:
    """One more than the sales so far, but for bundles sold once or never at most Good and Turing's estimate.

    Where every bundle is one of a kind, that says that one already sold will not sell again.
    """
    frequency = np.bincount(sales, minlength=3)[:3] + 1
    expected = sales + 1.0
    for count in (0, 1):
        expected[sales == count] = (count + 1) * min(1, frequency[count + 1] / frequency[count])
    return expected


def _scoring_prior(relations: Relations) -> np.ndarray:
    """Training learns who buys what given all-time popularity, so today's popularity can take its place."""
    sales, recent = relations.bundle_user.lengths, relations.recent_sales
    return np.log(expected_sales(sales) * (1 if recent is None else (recent + 1) / (sales + 1)))


class CataloguePlan(NamedTuple):
    bundles: np.ndarray | None  # the rows to fetch
    seen: Csr  # each user's bundles, as places among those
    pool: Any  # on a sampled graph, their items: a matrix whose columns the caller renumbers
    inputs: dict[str, Any]


class Catalogue(nn.Module):
    """Score = query . bundle / temperature + log popularity + a learned function of overlap."""

    def __init__(self, relations: Relations, settings: PoolingSettings, use: CatalogueUse) -> None:
        super().__init__()
        self.relations, self.settings, self.contents = relations, settings, contents(relations, 0.5)
        self.dropout = Dropout(settings.own_dropout)
        self.log_scales = nn.Parameter(torch.zeros(2))  # of the query, and of a history's items
        self.overlap_weights = nn.Parameter(torch.zeros(3)) if settings.overlap else None
        sales = relations.bundle_user.lengths
        self.has_own_vector = constant((sales >= MIN_BUYERS)[:, None])
        self.root_sizes = constant(np.sqrt(relations.bundle_item.lengths))
        # A bundle that nobody has bought may just be new, so in training it is no negative.
        self.prior = constant(
            _scoring_prior(relations) if use == "scoring" else np.where(sales > 0, np.log1p(sales), NEVER)
        )
        self.sampler = settings.bundle_sampler(relations) if use == "sampled" else None
        if use == "whole":
            self.pool = SparseOperator(self.contents.rows(np.arange(relations.bundles)))
            self.dense_shares = DenseShares(relations)

    def plan(self, seen: Csr, ranked: Query, hidden: Csr, step: Step) -> CataloguePlan:
        """`seen` is in view for any user of the batch. The users of `ranked` must find their `hidden`."""
        overlap = self.settings.overlap
        if self.sampler is None:
            size = group_size(len(hidden), self.relations, self.prior.is_cpu)
            sets = {"barred": ranked.bundles, "hidden": hidden}
            sets |= {"had": ranked.all_items(self.relations)} if overlap else {}
            return CataloguePlan(None, seen, None, {name: Columnwise.of(s, size) for name, s in sets.items()})

        drawn, log_counts = self.sampler.draw(step)
        ids, places = renumbered(seen=seen, hidden=hidden, drawn=drawn)
        # A user's own hidden bundles enter the softmax exactly, and the sample stands for the rest.
        inputs: dict[str, Any] = places | {
            "ids": ids,
            "log_counts": log_counts,
            "barred": (ranked.bundles | hidden).among(drawn),
        }
        if overlap:
            had, items = ranked.all_items(self.relations), self.relations.bundle_item
            inputs["drawn_shares"] = shares_among(had, items[drawn])
            inputs["hidden_shares"] = shares_of_pairs(had, hidden.row_ids(), items[hidden.indices])
        pool = self.contents.rows(ids, self.settings.fanout_at(step, "pool"))
        return CataloguePlan(ids, inputs.pop("seen"), pool, inputs)

    def bundles(self, rows: Mapping[str, Tensor], inputs: Mapping[str, Any], step: Step | None) -> Tensor:
        kept = self.dropout(rows_at(self.has_own_vector, inputs["catalogue"].get("ids")), step, "own")
        return torch.addcmul((inputs.get("pool") or self.pool)(rows["items"]), kept, rows["bundles"])

    def export(self, store: Store) -> Tensor:
        """Every bundle's vector."""
        items, own = store.table("items"), store.table("bundles")
        has_own = self.has_own_vector.to(own.device)
        return store.rows(
            len(own), lambda ids: product(self.contents.rows(ids), items) + has_own[ids] * own[ids]
        )

    def with_new_bundles(self, items: Tensor, bundles: Tensor) -> Tensor:
        """The exported vectors, and after them those of bundles that were added since."""
        new = np.arange(len(bundles), self.relations.bundles)
        return torch.cat([bundles, product(self.contents.rows(new), items)]) if len(new) else bundles

    def users(self, items: Tensor, bundles: Tensor, history: History) -> Tensor:
        item_weight = INITIAL_ITEM_WEIGHT * (SCALE_GAIN * self.log_scales[1]).exp()
        return unit_rows(pooled(bundles, history.bundles) + item_weight * pooled(items, history.items))

    def sharpened(self, queries: Tensor) -> Tensor:
        return queries * (SCALE_GAIN * self.log_scales[0]).exp()

    def _with_overlap(self, scores: Tensor, shares: Shares | None, ids: Tensor | None = None) -> Tensor:
        if shares is None or self.overlap_weights is None:
            return widened(scores)
        weights = OVERLAP_GAIN * self.overlap_weights
        return add_overlap(widened(scores), shares, rows_at(self.root_sizes, ids), weights)

    def scores(self, queries: Tensor, bundles: Tensor, query: Query) -> Tensor:
        """`queries` have unit length."""
        shares = catalogue_shares(query, self.relations, bundles.device) if self.settings.overlap else None
        return self._with_overlap(torch.addmm(self.prior, self.sharpened(queries), bundles.T), shares)

    def loss(self, queries: Tensor, bundles: Tensor, inputs: Mapping[str, Any]) -> Loss:
        """Cross-entropy of the hidden bundles among those not in view."""
        queries, hidden, barred = self.sharpened(queries), inputs["hidden"], inputs["barred"]
        if self.sampler is None:
            weights = None if self.overlap_weights is None else OVERLAP_GAIN * self.overlap_weights
            shares = self.dense_shares(inputs["had"]) if "had" in inputs else None
            question = Question(barred, hidden, self.prior[:, None], self.root_sizes[:, None], shares)
            return Loss(catalogue_loss(queries, bundles, weights, question), sum(map(len, hidden.places)))

        places = torch.cat([inputs["drawn"], hidden.indices])
        sizes = [len(inputs["drawn"]), len(hidden.indices)]
        drawn, wanted = bundles.index_select(0, places).split(sizes)
        drawn_ids, wanted_ids = inputs["ids"][places].split(sizes)
        others = torch.addmm(self.prior[drawn_ids] + inputs["log_counts"], queries, drawn.T)
        others = self._with_overlap(others, inputs.get("drawn_shares"), drawn_ids)
        bar(others, barred)
        logits = (queries.index_select(0, hidden.rows) * wanted).sum(1) + self.prior[wanted_ids]
        logits = self._with_overlap(logits, inputs.get("hidden_shares"), wanted_ids)

        rest = log_sum_exp(others)[:, 0]
        peak = rest.detach().scatter_reduce(0, hidden.rows, logits.detach(), "amax")
        total = (rest - peak).exp().index_add(0, hidden.rows, (logits - peak[hidden.rows]).exp()).log() + peak
        return Loss((total.index_select(0, hidden.rows) - logits).sum(), len(logits))
