"""The part of BRIDGE that training and serving share: from a history to the Transformer's memory."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from bundlerec.data.relations import Relations
from bundlerec.graph.adjacency import row_normalised
from bundlerec.models.base import Step
from bundlerec.models.bridge_config import BridgeConfig
from bundlerec.models.candidates import log_prior
from bundlerec.models.generator import Generator, Memory
from bundlerec.models.history import sample_rows
from bundlerec.models.layers import constant
from bundlerec.models.pooling import Catalogue, CatalogueUse, History
from bundlerec.models.scoring import Query


class Network(nn.Module):
    def __init__(self, config: BridgeConfig, relations: Relations, use: CatalogueUse) -> None:
        super().__init__()
        self.config, self.relations = config, relations
        self.generator = Generator(
            config, config.dim, relations.bundle_item.lengths_of(relations.user_bundle.indices)
        )
        self.catalogue: Any = None
        if config.generator and (config.summary or config.retrieval == "learned"):
            self.catalogue = Catalogue(relations, config, use)
        drawn = relations.bundle_user.lengths @ row_normalised(relations.bundle_item)
        self.prior = constant(log_prior(drawn if config.item_prior else np.ones(relations.items)))
        self.usual_size = float(np.clip(relations.bundle_item.lengths.mean(), 1, config.max_size))

    def read(self, query: Query, keys: np.ndarray) -> tuple[dict[str, Any], np.ndarray]:
        """The inputs for some histories (6), and their sizes. A long one is sampled, by its key."""
        history = query.all_items(self.relations)
        context = sample_rows(history, self.config.context, keys, "context")
        return {"context": context, "history": History(query.items, query.bundles)}, history.lengths

    def encode(
        self,
        items: Tensor,
        bundles: Tensor | None,
        context: Tensor,
        inputs: Mapping[str, Any],
        step: Step | None = None,
    ) -> Memory:
        if self.config.summary:
            summary = self.catalogue.users(items, bundles, inputs["history"])
        else:
            summary = items.new_zeros(len(context), items.shape[1])
        return self.generator.encode(inputs["context"], context, summary, step)
