"""The part of BRIDGE that training and serving share: from a history to the Transformer's memory."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bundlerec.data.shop import Relations
from bundlerec.graph.adjacency import row_normalised
from bundlerec.models.base import Step
from bundlerec.models.bridge_config import BridgeConfig
from bundlerec.models.generator import Generator, Memory
from bundlerec.models.history import sample_rows
from bundlerec.models.pooling import Catalogue, history_vectors
from bundlerec.models.scoring import Query


def item_log_prior(relations: Relations) -> np.ndarray:
    """The chance that an item is drawn from a sold bundle, with a tenth spread evenly over all items."""
    sold = relations.bundle_user.lengths @ row_normalised(relations.bundle_item)
    smoothed = sold + max(sold.mean(), 1e-9) / 9
    return np.log(smoothed / smoothed.sum())


class Network(nn.Module):
    prior: Tensor

    def __init__(self, config: BridgeConfig, relations: Relations) -> None:
        super().__init__()
        self.config, self.relations = config, relations
        self.generator = Generator(config)
        self.catalogue: Any = None
        if config.generator and (config.summary or config.retrieval == "learned"):
            self.catalogue = Catalogue(relations, config.own_dropout)
        prior = (
            item_log_prior(relations)
            if config.item_prior
            else np.full(relations.items, -np.log(relations.items))
        )
        self.register_buffer("prior", torch.tensor(prior, dtype=torch.get_default_dtype()))
        self.usual_size = float(np.clip(relations.bundle_item.lengths.mean(), 1, config.max_size))

    def read(self, query: Query, keys: np.ndarray) -> tuple[dict[str, Any], np.ndarray]:
        """The inputs for some histories (6), and their sizes. A long one is sampled, by its key."""
        history = query.all_items(self.relations)
        context = sample_rows(history, self.config.context, keys, "context")
        inputs = {"context": context, "items": query.items, "bundles": query.bundles}
        if self.config.retrieval == "learned":
            inputs["shares"] = self.catalogue.shares(query.items)
        return inputs, history.lengths

    def bundle_vectors(self, rows: Mapping[str, Tensor], step: Step | None = None) -> Any:
        return self.catalogue.vectors(rows["items"], rows["bundles"], step) if self.catalogue else None

    def encode(
        self,
        items: Tensor,
        bundles: Tensor,
        context: Tensor,
        inputs: Mapping[str, Any],
        step: Step | None = None,
    ) -> Memory:
        if self.config.summary:
            summary = history_vectors(items, bundles, inputs["items"], inputs["bundles"])
        else:
            summary = items.new_zeros(len(context), items.shape[1])
        return self.generator.encode(inputs["context"], context, summary, step)
