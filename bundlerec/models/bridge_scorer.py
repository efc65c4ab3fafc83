"""A trained BRIDGE: it ranks existing bundles and composes new ones, from a history alone."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from bundlerec.data.csr import Csr
from bundlerec.data.relations import Relations
from bundlerec.errors import UserError
from bundlerec.graph.operator import CsrMatrix
from bundlerec.models.base import as_tensors, restored
from bundlerec.models.bridge_config import BridgeConfig
from bundlerec.models.bridge_network import Network
from bundlerec.models.clusters import nearest_items
from bundlerec.models.decoding import Decoder
from bundlerec.models.generator import Memory
from bundlerec.models.layers import bar, unit_rows
from bundlerec.models.retrieval import Similarity
from bundlerec.models.scoring import Query, Scorer, Wishes

# The most logits and rows of a chunk. A GPU takes as long for a few rows as for many.
CPU_CHUNK, GPU_CHUNK = (2**22, 1024), (2**27, 8192)


class BridgeScorer(Scorer):
    def __init__(self, config: BridgeConfig, relations: Relations, tensors: Mapping[str, Tensor]) -> None:
        self.config, self._relations = config, relations
        self.generates = config.generator
        self._items, self._tensors = tensors["items"], tensors
        self._network = restored(lambda: Network(config, relations, "scoring"), tensors, "network")
        catalogue = self._network.catalogue
        self._bundles = catalogue.with_new_bundles(self._items, tensors["bundles"]) if catalogue else None
        self.decoder = Decoder(self._network.generator, self._items, self._network.prior)

    def vectors(self, kind: Literal["bundle", "item"]) -> Tensor:
        if kind == "item":
            return self._items
        return self._similarity.bundles if self._bundles is None else self._bundles

    def _encode(self, query: Query) -> Memory:
        # Every history is sampled with the same key, so the result does not depend on whose it is.
        inputs = as_tensors(self._network.read(query, np.zeros_like(query.users))[0], self._items.device)
        return self._network.encode(self._items, self._bundles, self._items[inputs["context"]], inputs)

    def compose(self, query: Query, wishes: Wishes, keys: np.ndarray) -> np.ndarray:
        if not self.config.generator:
            raise UserError("this run was trained with model.generator=false, so it cannot generate")
        most_logits, most_rows = CPU_CHUNK if self._items.is_cpu else GPU_CHUNK
        size = max(1, min(most_logits // len(self._items), most_rows) // wishes.count)
        parts = []
        for start in range(0, len(keys), size):
            rows = slice(start, start + size)
            part = query[rows]
            memory = self._encode(part)
            guided = wishes.guidance and self.config.retrieval == "learned"
            guide = self._expected_items(memory, part) if guided else None
            parts.append(
                self.decoder.search(memory, replace(wishes, banned=wishes.banned[rows]), keys[rows], guide)
            )
        return np.concatenate(parts)

    def _learned_scores(self, memory: Memory, query: Query) -> Tensor:
        first = self._network.generator.decode(memory.states[:, :0], memory)
        return self._network.catalogue.scores(unit_rows(first.query[:, 0]), self._bundles, query)

    @cached_property
    def _holders(self) -> CsrMatrix:
        return CsrMatrix(self._relations.item_bundle.to_scipy()).to(self._items.device)

    def _expected_items(self, memory: Memory, query: Query) -> Tensor:
        """The log of the chance that an item is in the user's next bundle, by the ranking's own scores."""
        scores = self._learned_scores(memory, query)
        bar(scores, as_tensors(query.bundles, scores.device))
        # The floor keeps items that no bundle holds yet within the decoder's reach.
        return self._holders(scores.softmax(1).T).add_(0.1 / len(self._items)).log_().T.contiguous()

    def pseudo_bundles(self, query: Query) -> Csr:
        config, count = self.config, len(self._items)
        if config.generator:
            wishes = Wishes(banned=Csr.empty(len(query.users), count))
            return Csr.from_padded(self.compose(query, wishes, query.users)[:, 0], count)
        # "w/o Gen": all of the user's instructions together.
        history = query.all_items(self._relations)
        if config.instructions == "history":
            return history
        anchors, places = np.unique(history.indices, return_inverse=True)
        ids = torch.as_tensor(anchors, device=self._items.device)
        clusters = (
            nearest_items(self._tensors["unit_items"], ids, round(self._network.usual_size)).cpu().numpy()
        )
        return Csr(history.indptr, places, len(anchors)) @ Csr.from_padded(clusters, count)

    @cached_property
    def _similarity(self) -> Similarity:
        return Similarity(self._relations, self._tensors["unit_items"], self.config.alpha)

    def scores(self, query: Query) -> Tensor:
        if self.config.retrieval == "similarity":
            return self._similarity(self.pseudo_bundles(query))
        return self._learned_scores(self._encode(query), query)
