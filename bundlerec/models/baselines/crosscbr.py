"""CrossCBR (Ma et al., KDD 2022): an item view and a bundle view, pulled together by a contrastive loss."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from bundlerec.data.interactions import Interactions
from bundlerec.data.shards import Records
from bundlerec.graph.adjacency import LightGraph, row_normalised
from bundlerec.graph.operator import SparseOperator
from bundlerec.models.base import Loss, Plan, Step
from bundlerec.models.common.layers import Dropout, log_sum_exp, unit_rows
from bundlerec.models.pairs import PairConfig, PairModel
from bundlerec.randomness import generator
from bundlerec.settings import default
from bundlerec.tensors.operations import as_tensors


class CrossCbrConfig(PairConfig):
    layers: PositiveInt = Field(1, le=8, description="rounds of propagation in each view")
    edge_dropout: float = Field(0.2, ge=0, lt=1, description="share of edges dropped at each step")
    contrast_weight: NonNegativeFloat = Field(0.04, description="of the contrastive loss")
    contrast_temperature: PositiveFloat = Field(0.25, description="of the contrastive loss")
    lr: float = default(PairConfig, "lr", 0.005)
    weight_decay: float = default(PairConfig, "weight_decay", 1e-4)
    averaging: float = default(PairConfig, "averaging", 0.8)
    patience: int = default(PairConfig, "patience", 15)


class Contrasted(NamedTuple):
    """The batch's ids of one kind, and their rivals. An id that repeats is computed once, and counted."""

    own: Tensor
    own_counts: Tensor
    rivals: Tensor
    rival_counts: Tensor


class CrossCbr(PairModel):
    Config = CrossCbrConfig

    def __init__(self, config: CrossCbrConfig, relations: Interactions) -> None:
        super().__init__(config, relations, ("users", "items", "bundles"))
        self.item_graph, self.bundle_graph = (
            LightGraph(relations.user_item),
            LightGraph(relations.user_bundle),
        )
        self.pool = SparseOperator(row_normalised(relations.bundle_item))
        self.dropout = Dropout(config.edge_dropout)

    def _view(
        self, graph: LightGraph, rows: Mapping[str, Tensor], table: str, step: Step | None
    ) -> tuple[Tensor, Tensor]:
        """The vectors of the users [U, D] and of the table's nodes [N, D], summed over the layers."""
        users, others = layer = rows["users"], rows[table]
        kept = self.dropout.mask(users, (graph.edges,), step, table)
        for _ in range(self.config.layers):
            layer = graph(*layer, kept)
            users, others = users + unit_rows(layer[0]), others + unit_rows(layer[1])
        return users, others

    def vectors(self, rows: Mapping[str, Tensor], step: Step | None = None) -> tuple[Tensor, Tensor]:
        """The item view and the bundle view, side by side."""
        users_by_items, items = self._view(self.item_graph, rows, "items", step)
        users, bundles = self._view(self.bundle_graph, rows, "bundles", step)
        kept = self.dropout.mask(items, (self.relations.bundle_item.pairs,), step, "pool")
        return torch.cat([users_by_items, users], 1), torch.cat([self.pool(items, kept), bundles], 1)

    def plan(self, records: Records, step: Step) -> Plan:
        """The paper contrasts within the batch, which no rank sees whole. A seeded batch stands in."""
        sales, plan = self.relations.user_bundle, super().plan(records, step)
        drawn = generator(step.seed, step.number, "rivals").integers(
            sales.pairs, size=self.config.batch_size_for(sales.pairs)
        )
        rivals = {
            "user": np.searchsorted(sales.indptr, drawn, side="right") - 1,
            "bundle": sales.indices[drawn],
        }
        sides = [
            Contrasted(
                *as_tensors(
                    [a for ids in (records, rivals) for a in np.unique(ids[side], return_counts=True)]
                )
            )
            for side in ("user", "bundle")
        ]
        return Plan(plan.rows, [plan.inputs, *sides])

    def _contrast(self, views: Tensor, ids: Contrasted) -> Tensor:
        """The summed InfoNCE loss from the item view to the bundle view, which stand side by side in [N,
        2D].
        """
        own, own_counts, rivals, counts = ids
        both = unit_rows(views.index_select(0, torch.cat([own, rivals])).unflatten(1, (2, -1)))
        mine, theirs = both.split([len(own), len(rivals)])
        anchors = mine[:, 0] / self.config.contrast_temperature
        positive = (anchors * mine[:, 1]).sum(1)
        others = log_sum_exp(torch.addmm(counts.to(views).log(), anchors, theirs[:, 1].T))[:, 0]
        return (torch.logaddexp(positive, others) - positive) @ own_counts.to(views)

    def losses(self, rows: Mapping[str, Tensor], inputs: Any, step: Step) -> dict[str, Loss]:
        (users, bundles), (pairs, user_ids, bundle_ids) = self.vectors(rows, step), inputs
        contrast = (self._contrast(users, user_ids) + self._contrast(bundles, bundle_ids)) / 2
        users = users.index_select(0, pairs.users)
        return self.ranking_losses(users, bundles, *self.compared(pairs, step)) | {
            "contrast": Loss(contrast * self.config.contrast_weight, len(users))
        }
