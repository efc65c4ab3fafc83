"""The fast model. A user is the sum of their history, so a new one needs no training."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from bundlerec.data.relations import Relations
from bundlerec.data.shards import Records
from bundlerec.models.base import (
    Loss,
    Model,
    Plan,
    Step,
    Store,
    TableSpec,
    as_tensors,
    restored,
    rows_at,
    under,
)
from bundlerec.models.candidates import SoftmaxSettings, log_prior
from bundlerec.models.history import HistoryConfig, entry_chances, hide_bundles, user_keys
from bundlerec.models.layers import constant, log_sum_exp, widened
from bundlerec.models.pooling import Catalogue, History, PoolingSettings
from bundlerec.models.scale import rows_named
from bundlerec.models.scoring import Query, Scorer

INITIAL_SPREAD = 0.01


class PooledSettings(PoolingSettings, SoftmaxSettings):
    hide_share: float = Field(0.6, gt=0, le=1, description="of a user's bundles, hidden and predicted")
    item_share: float = Field(0.2, ge=0, le=1, description="of a user's items, hidden and predicted")
    item_weight: NonNegativeFloat = Field(0.3, description="of the loss on those items")


class PooledConfig(PooledSettings, HistoryConfig):
    pass


class PooledScorer(Scorer):
    def __init__(self, config: PooledConfig, relations: Relations, tensors: Mapping[str, Tensor]) -> None:
        self._items = tensors["items"]
        self._catalogue = restored(lambda: Catalogue(relations, config, "scoring"), tensors, "catalogue")
        self._bundles = self._catalogue.with_new_bundles(self._items, tensors["bundles"])

    def users(self, query: Query) -> Tensor:
        history = as_tensors(History(query.items, query.bundles), self._items.device)
        return self._catalogue.users(self._items, self._bundles, history)

    def scores(self, query: Query) -> Tensor:
        return self._catalogue.scores(self.users(query), self._bundles, query)

    def vectors(self, kind: Literal["bundle", "item"]) -> Tensor:
        return self._bundles if kind == "bundle" else self._items

    @cached_property
    def _bundles_and_prior(self) -> Tensor:
        return torch.cat([self._bundles, self._catalogue.prior[:, None]], 1)

    def factors(self, query: Query) -> tuple[Tensor, Tensor]:
        if self._catalogue.settings.overlap:
            return super().factors(query)
        return F.pad(self._catalogue.sharpened(self.users(query)), (0, 1), value=1), self._bundles_and_prior


class Pooled(Model):
    Config = PooledConfig
    stream = "users"

    def __init__(self, config: PooledConfig, relations: Relations) -> None:
        super().__init__(config, relations)
        self.config, self.phases = config, ["training"]
        self.sampled = config.is_sampled(relations)
        self.catalogue = Catalogue(relations, config, "sampled" if self.sampled else "whole")
        sizes = {"items": relations.items, "bundles": relations.bundles}
        self.tables = {name: TableSpec(rows, config.dim, INITIAL_SPREAD) for name, rows in sizes.items()}
        prior = log_prior(relations.item_user.lengths)
        self.sampler, self.item_prior = config.item_sampler(prior), constant(prior)

    def plan(self, records: Records, step: Step) -> Plan:
        config = self.config
        seen, hidden = hide_bundles(records, self.relations, step, config.hide_share, config.hide_items)
        hide = entry_chances(seen.items, user_keys(seen.users, step), "hide items") < config.item_share
        in_view, (drawn, log_counts) = replace(seen, items=seen.items.keep(~hide)), self.sampler.draw(step)
        buyers = np.flatnonzero(hidden.lengths)  # only they need the catalogue's scores
        catalogue = self.catalogue.plan(seen.bundles, in_view[buyers], hidden[buyers], step)
        items, inputs = rows_named(
            self.sampled,
            seen=in_view.items,
            hidden_items=seen.items.keep(hide),
            drawn=drawn,
            pool=catalogue.pool,
        )
        inputs |= {
            "history": History(inputs.pop("seen"), catalogue.seen),
            "catalogue": catalogue.inputs,
            "buyers": buyers,
            "ids": items,
            "log_counts": log_counts,
        }
        return Plan({"items": items, "bundles": catalogue.bundles}, inputs)

    def losses(self, rows: Mapping[str, Tensor], inputs: Mapping[str, Any], step: Step) -> dict[str, Loss]:
        bundles = self.catalogue.bundles(rows, inputs, step)
        users = self.catalogue.users(rows["items"], bundles, inputs["history"])
        item_loss = self._item_loss(self.catalogue.sharpened(users), rows["items"], inputs)
        return {
            "bundles": self.catalogue.loss(
                users.index_select(0, inputs["buyers"]), bundles, inputs["catalogue"]
            ),
            "items": item_loss.times(self.config.item_weight),
        }

    def _item_loss(self, users: Tensor, items: Tensor, inputs: Mapping[str, Any]) -> Loss:
        """Cross-entropy of each hidden item against the items drawn."""
        hidden, drawn, prior = (
            inputs["hidden_items"],
            inputs["drawn"],
            rows_at(self.item_prior, inputs["ids"]),
        )
        others, wanted = items.index_select(0, torch.cat([drawn, hidden.indices])).split(
            [len(drawn), len(hidden.indices)]
        )
        log_total = log_sum_exp(widened(torch.addmm(prior[drawn] + inputs["log_counts"], users, others.T)))[
            :, 0
        ]
        logits = (users.index_select(0, hidden.rows) * wanted).sum(1) + prior[hidden.indices]
        return Loss(F.softplus(log_total.index_select(0, hidden.rows) - logits).sum(), len(logits))

    def export(self, store: Store) -> dict[str, Tensor]:
        vectors = {"items": store.table("items"), "bundles": self.catalogue.export(store)}
        return vectors | under("catalogue", self.catalogue.state_dict())

    @classmethod
    def scorer(cls, config: Any, relations: Relations, tensors: Mapping[str, Tensor]) -> Scorer:
        return PooledScorer(config, relations, tensors)
