"""BRIDGE (Bundle Recommendation via Instruction-Driven Generation). Equation numbers are the paper's."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bundlerec.data.shards import Records
from bundlerec.data.shop import Relations
from bundlerec.models.base import Loss, Model, Plan, ReadRows, Step, TableSpec, under
from bundlerec.models.bridge_config import BridgeConfig
from bundlerec.models.bridge_network import Network
from bundlerec.models.bridge_scorer import BridgeScorer
from bundlerec.models.candidates import CandidateSampler
from bundlerec.models.clusters import Clusters, clustering_loss, nearest_items
from bundlerec.models.history import hide_bundles, sample_rows, user_keys
from bundlerec.models.layers import unit_rows
from bundlerec.models.likelihood import Items, Softmax
from bundlerec.models.negatives import draw_negatives
from bundlerec.models.retrieval import relaxed_ranking_loss
from bundlerec.models.scoring import Scorer
from bundlerec.randomness import hashed, uniform

INITIAL_SPREAD = 0.01
TRIPLES_PER_USER = 4


class Bridge(Model):
    Config = BridgeConfig
    stream = "users"

    def __init__(self, config: BridgeConfig, relations: Relations) -> None:
        super().__init__(config, relations)
        self.config, self.phases = config, ["training"]
        self.network = Network(config, relations)
        self.clusters = Clusters(relations, config.graph_layers, config.max_neighbours)
        self.tables = {"items": TableSpec(relations.items, config.dim, INITIAL_SPREAD)}
        if self.network.catalogue:
            self.tables["bundles"] = TableSpec(relations.bundles, config.dim, INITIAL_SPREAD)
        self.sampler = CandidateSampler(self.network.prior.double().numpy(), config)

    def plan(self, records: Records, step: Step) -> Plan:
        keys = user_keys(records["user"], step)
        anchors = sample_rows(records["items"], TRIPLES_PER_USER, keys, "anchors")
        inputs = {"triples": self.clusters.triples(anchors.ravel(), hashed(keys[:, None], anchors).ravel())}
        return Plan(
            dict.fromkeys(self.tables),
            inputs | (self._examples(records, step) if self.config.generator else {}),
        )

    def _examples(self, records: Records, step: Step) -> dict[str, Any]:
        """What each user shows the encoder, and the bundle or instruction that the decoder must produce."""
        config, relations = self.config, self.relations
        seen, hidden = hide_bundles(records, relations, step, config.hide_share, config.hide_items)
        answers = hidden if config.hide_share else seen.bundles
        instructed = uniform(user_keys(seen.users, step), "instructed") < config.instruction_share
        instructed &= seen.bundles.lengths + seen.items.lengths > 0
        active = np.flatnonzero(instructed | (answers.lengths > 0))
        seen, answers, instructed = seen[active], answers[active], instructed[active]

        keys = user_keys(seen.users, step)
        inputs, history_sizes = self.network.read(seen, keys)
        context, positives = inputs["context"], sample_rows(answers, 1, keys, "target")[:, 0]
        contents = relations.bundle_item[positives]
        sizes, instruction_sizes = contents.lengths, np.minimum(history_sizes, config.context)
        if config.instructions == "clusters":  # (7) has 1 < k < n
            spare = np.minimum(history_sizes - 1, config.max_size) - 1
            instruction_sizes = np.minimum(
                2 + (uniform(keys, "k") * spare.clip(min=0)).astype(np.int64), relations.items
            )
        sizes = np.where(instructed, instruction_sizes, sizes)

        width = min(config.max_size, sizes.max(initial=1))
        bundle_targets = _widened(sample_rows(contents, width, keys, "order"), width)
        inputs |= {
            "targets": np.where(instructed[:, None], _widened(context, width), bundle_targets),
            "sizes": sizes,
            "instructed": np.flatnonzero(instructed),
            "candidates": self.sampler.draw(step),
            "answers": answers,
        }
        if config.retrieval == "similarity":
            negatives = draw_negatives(relations, seen.users, positives, 1, step)[:, 0]
            pair = [
                sample_rows(relations.bundle_item[b], config.max_size, keys, "order")
                for b in (positives, negatives)
            ]
            inputs["compared"] = np.hstack([_widened(items, max(p.shape[1] for p in pair)) for items in pair])
            inputs["comparable"] = (positives >= 0) & (negatives >= 0)
        return inputs

    def _targets(self, summed: Tensor, inputs: Mapping[str, Any]) -> Tensor:
        """Clusters follow the current vectors. The anchor is the first item of the shuffled context."""
        targets, rows = inputs["targets"], inputs["instructed"]
        if self.config.instructions == "history" or not len(rows):
            return targets
        clusters = nearest_items(unit_rows(summed.detach()), targets[rows, 0], targets.shape[1])
        beyond = torch.arange(targets.shape[1], device=targets.device) >= inputs["sizes"][rows, None]
        return targets.index_put((rows,), clusters.masked_fill(beyond, -1))

    def losses(self, rows: Mapping[str, Tensor], inputs: Mapping[str, Any], step: Step) -> dict[str, Loss]:
        config, network = self.config, self.network
        summed = self.clusters.summed(rows["items"])
        losses = {"clustering": clustering_loss(summed, inputs["triples"]).times(config.clustering_weight)}
        if not config.generator:
            return losses

        candidates = inputs["candidates"]
        wanted = {
            "context": inputs["context"],
            "targets": self._targets(summed, inputs),
            "rest": candidates.ids,
        }
        if config.retrieval == "similarity":
            wanted["compared"] = inputs["compared"]
        items = self._look_up(rows["items"], wanted)
        bundles = network.bundle_vectors(rows, step)
        memory = network.encode(rows["items"], bundles, items["context"].vectors, inputs, step)
        proposal = network.generator.decode(items["targets"].vectors, memory, step)
        rest = items["rest"]._replace(prior=items["rest"].prior + candidates.log_counts)
        softmax = Softmax(proposal, memory, items["targets"], rest, config.beta, step)
        losses["generation"] = softmax.loss(inputs["sizes"], config.ordered_targets).times(
            config.generation_weight
        )

        if config.retrieval == "learned":
            ranking = network.catalogue.loss(
                unit_rows(proposal.query[:, 0]), bundles, inputs["history"], inputs["answers"]
            )
        else:
            ranking = relaxed_ranking_loss(
                softmax,
                unit_rows(summed),
                items["compared"],
                inputs["comparable"],
                network.usual_size,
                config.alpha,
            )
        return losses | {"ranking": ranking.times(config.ranking_weight)}

    def _look_up(self, table: Tensor, wanted: Mapping[str, Tensor]) -> dict[str, Items]:
        """In one lookup, because the backward pass of each writes a gradient as large as the table."""
        flat = torch.cat([ids.flatten() for ids in wanted.values()]).clamp(min=0)
        parts = table.index_select(0, flat).split([ids.numel() for ids in wanted.values()])
        return {
            name: Items(ids, vectors.view(*ids.shape, table.shape[1]), self.network.prior[ids])
            for (name, ids), vectors in zip(wanted.items(), parts, strict=True)
        }

    def export(self, read: ReadRows) -> dict[str, Tensor]:
        rows = {name: read(name, None) for name in self.tables}
        weights = under("network", self.network.state_dict())
        return {**weights, **rows, "unit_items": unit_rows(self.clusters.summed(rows["items"]))}

    @classmethod
    def scorer(cls, config: Any, relations: Relations, tensors: Mapping[str, Tensor]) -> Scorer:
        return BridgeScorer(config, relations, tensors)


def _widened(ids: np.ndarray, width: int) -> np.ndarray:
    """Cut, or padded with -1."""
    return np.pad(ids[:, :width], [(0, 0), (0, max(width - ids.shape[1], 0))], constant_values=-1)
