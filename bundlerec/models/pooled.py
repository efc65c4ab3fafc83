"""The fast model. A user is the sum of their history, so a new one needs no training."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from bundlerec.data.shards import Records
from bundlerec.data.shop import Relations
from bundlerec.models.base import Loss, Model, Plan, ReadRows, Step, TableSpec, as_tensors, restored, under
from bundlerec.models.candidates import CandidateSampler, SoftmaxSettings, log_prior
from bundlerec.models.history import HistoryConfig, entry_chances, hide_bundles, user_keys
from bundlerec.models.layers import constant
from bundlerec.models.pooling import Catalogue, History, PoolingSettings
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
        self._catalogue = restored(lambda: Catalogue(relations, config), tensors, "catalogue")
        self._bundles = self._catalogue.bundles(tensors)

    def scores(self, query: Query) -> Tensor:
        history = as_tensors(History(query.items, query.bundles), self._items.device)
        return self._catalogue.scores(
            self._catalogue.users(self._items, self._bundles, history), self._bundles, history
        )


class Pooled(Model):
    Config = PooledConfig
    stream = "users"

    def __init__(self, config: PooledConfig, relations: Relations) -> None:
        super().__init__(config, relations)
        self.config, self.phases = config, ["training"]
        self.catalogue = Catalogue(relations, config)
        sizes = {"items": relations.items, "bundles": relations.bundles}
        self.tables = {name: TableSpec(rows, config.dim, INITIAL_SPREAD) for name, rows in sizes.items()}
        prior = log_prior(relations.item_user.lengths)
        self.sampler, self.item_prior = CandidateSampler(prior, config), constant(prior)

    def plan(self, records: Records, step: Step) -> Plan:
        config = self.config
        seen, hidden = hide_bundles(records, self.relations, step, config.hide_share, config.hide_items)
        hide = entry_chances(seen.items, user_keys(seen.users, step), "hide items") < config.item_share
        items, buyers = seen.items.keep(~hide), np.flatnonzero(hidden.lengths)
        inputs = {
            "history": History(items, seen.bundles),
            "hidden_items": seen.items.keep(hide),
            "candidates": self.sampler.draw(step),
            # Only users with a hidden bundle need the catalogue's scores.
            "buyers": buyers,
            "buyers_history": History(items[buyers], seen.bundles[buyers]),
            "hidden_bundles": hidden[buyers],
        }
        return Plan(dict.fromkeys(self.tables), inputs)

    def losses(self, rows: Mapping[str, Tensor], inputs: Mapping[str, Any], step: Step) -> dict[str, Loss]:
        bundles = self.catalogue.bundles(rows, step)
        users = self.catalogue.users(rows["items"], bundles, inputs["history"])
        buyers = users.index_select(0, inputs["buyers"])
        return {
            "bundles": self.catalogue.loss(
                buyers, bundles, inputs["buyers_history"], inputs["hidden_bundles"]
            ),
            "items": self._item_loss(self.catalogue.sharpened(users), rows["items"], inputs).times(
                self.config.item_weight
            ),
        }

    def _item_loss(self, users: Tensor, items: Tensor, inputs: Mapping[str, Any]) -> Loss:
        """Cross-entropy of each hidden item against the candidates."""
        hidden, (candidates, log_counts) = inputs["hidden_items"], inputs["candidates"]
        others, wanted = items.index_select(0, torch.cat([candidates, hidden.indices])).split(
            [len(candidates), len(hidden.indices)]
        )
        log_total = torch.addmm(self.item_prior[candidates] + log_counts, users, others.T).logsumexp(1)
        logits = (users.index_select(0, hidden.rows) * wanted).sum(1) + self.item_prior[hidden.indices]
        return Loss(F.softplus(log_total.index_select(0, hidden.rows) - logits).sum(), len(logits))

    def export(self, read: ReadRows) -> dict[str, Tensor]:
        return {name: read(name, None) for name in self.tables} | under(
            "catalogue", self.catalogue.state_dict()
        )

    @classmethod
    def scorer(cls, config: Any, relations: Relations, tensors: Mapping[str, Tensor]) -> Scorer:
        return PooledScorer(config, relations, tensors)
