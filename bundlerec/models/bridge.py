"""BRIDGE (Bundle Recommendation via Instruction-Driven Generation). Equation numbers are the paper's."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from bundlerec.data.relations import Relations
from bundlerec.data.shards import Records
from bundlerec.graph.sampling import renumbered
from bundlerec.models.base import Loss, Model, Plan, Step, Store, TableSpec, rows_at, under
from bundlerec.models.bridge_config import BridgeConfig
from bundlerec.models.bridge_network import Network
from bundlerec.models.bridge_scorer import BridgeScorer
from bundlerec.models.clusters import Clusters, clustering_loss, nearest_among, nearest_items
from bundlerec.models.history import hide_bundles, sample_rows, user_keys
from bundlerec.models.layers import unit_rows
from bundlerec.models.likelihood import Items, Softmax
from bundlerec.models.negatives import Draws, draw_negatives
from bundlerec.models.pooling import History
from bundlerec.models.retrieval import relaxed_ranking_loss
from bundlerec.models.scoring import Scorer
from bundlerec.randomness import hashed, uniform

INITIAL_SPREAD = 0.01
TRIPLES_PER_USER = 4
# On a sampled graph. The clustering loss is light, so its propagation gets a fraction of the fan-out.
CLUSTER_FANOUT_DIVISOR, SURROUNDINGS_PER_MEMBER = 16, 4


class Bridge(Model):
    Config = BridgeConfig
    stream = "users"

    def __init__(self, config: BridgeConfig, relations: Relations) -> None:
        super().__init__(config, relations)
        self.config, self.phases = config, ["training"]
        self.sampled = config.is_sampled(relations)
        self.network = Network(config, relations, "sampled" if self.sampled else "whole")
        self.clusters = Clusters(relations, config.graph_layers, config.max_neighbours, self.sampled)
        self.tables = {"items": TableSpec(relations.items, config.dim, INITIAL_SPREAD)}
        if self.network.catalogue:
            self.tables["bundles"] = TableSpec(relations.bundles, config.dim, INITIAL_SPREAD)
        self.sampler = config.item_sampler(self.network.prior.double().numpy())

    def plan(self, records: Records, step: Step) -> Plan:
        keys = user_keys(records["user"], step)
        anchors = sample_rows(records["items"], TRIPLES_PER_USER, keys, "anchors")
        inputs = {"triples": self.clusters.triples(anchors.ravel(), hashed(keys[:, None], anchors).ravel())}
        if self.config.generator:
            inputs |= self._examples(records, step)
        rows = dict.fromkeys(self.tables)
        if self.sampled:
            rows = {"items": self._keep_to_the_batch(inputs, step), "bundles": inputs["catalogue"]["ids"]}
        return Plan(rows, inputs)

    def _keep_to_the_batch(self, inputs: dict[str, Any], step: Step) -> np.ndarray:
        """Turn the item ids of `inputs` into places among the rows to fetch, and return those rows."""
        config, fanout = self.config, self.config.fanout_at(step, "clusters")
        clustered = {"triples": inputs["triples"]}
        if "surroundings" in inputs:
            clustered["surroundings_summed"] = inputs["surroundings"]
        if fanout.limit is None:
            clustered["every item"] = np.arange(self.relations.items)
        else:
            fanout = replace(fanout, limit=-(-fanout.limit // CLUSTER_FANOUT_DIVISOR))
        targets, clustered = renumbered(**clustered)
        senders, inputs["blocks"] = self.clusters.graph.blocks(targets, config.graph_layers, fanout)

        named = {
            name: inputs[name] for name in ("context", "targets", "pool", "surroundings") if name in inputs
        }
        inputs["ids"], places = renumbered(
            **named, senders=senders, seen=inputs["history"].items, drawn=inputs["candidates"].ids
        )
        inputs["history"] = inputs["history"]._replace(items=places.pop("seen"))
        inputs["candidates"] = inputs["candidates"]._replace(ids=places.pop("drawn"))
        inputs.update(places | clustered)
        return inputs["ids"]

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
            if self.sampled and config.fanout:
                inputs["surroundings"] = near = self.clusters.surroundings(
                    context[instructed, 0], keys[instructed], SURROUNDINGS_PER_MEMBER * config.max_size
                )
                instruction_sizes[instructed] = np.minimum(instruction_sizes[instructed], (near >= 0).sum(1))
        sizes = np.where(instructed, instruction_sizes, sizes)

        width = min(config.max_size, sizes.max(initial=1))
        bundle_targets = _padded(sample_rows(contents, width, keys, "order"), width)
        inputs |= {
            "targets": np.where(instructed[:, None], _padded(context, width), bundle_targets),
            "sizes": sizes,
            "instructed": np.flatnonzero(instructed),
            "candidates": self.sampler.draw(step),
        }
        if self.network.catalogue:
            catalogue = self.network.catalogue.plan(seen.bundles, seen, answers, step)
            inputs |= {"catalogue": catalogue.inputs, "pool": catalogue.pool}
            inputs["history"] = History(seen.items, catalogue.seen)
        if config.retrieval == "similarity":
            negatives = draw_negatives(relations, seen.users, positives, step, Draws(1))[:, 0]
            pair = [
                sample_rows(relations.bundle_item[b], config.max_size, keys, "order")
                for b in (positives, negatives)
            ]
            inputs["compared"] = np.hstack([_padded(items, max(p.shape[1] for p in pair)) for items in pair])
            inputs["comparable"] = (positives >= 0) & (negatives >= 0)
        return inputs

    def _targets(self, summed: Tensor, inputs: Mapping[str, Any]) -> Tensor:
        """Clusters follow the current vectors. The anchor is the first item of the shuffled context."""
        targets, rows = inputs["targets"], inputs["instructed"]
        if self.config.instructions == "history" or not len(rows):
            return targets
        if "surroundings" in inputs:
            spare = (0, targets.shape[1])  # an anchor may have fewer neighbours than the targets are wide
            near, in_summed = (
                F.pad(inputs[n], spare, value=-1) for n in ("surroundings", "surroundings_summed")
            )
            clusters = near.gather(1, nearest_among(summed, in_summed, targets.shape[1]))
        else:
            clusters = nearest_items(unit_rows(summed.detach()), targets[rows, 0], targets.shape[1])
        beyond = torch.arange(targets.shape[1], device=targets.device) >= inputs["sizes"][rows, None]
        return targets.index_put((rows,), clusters.masked_fill(beyond, -1))

    def losses(self, rows: Mapping[str, Tensor], inputs: Mapping[str, Any], step: Step) -> dict[str, Loss]:
        config, network = self.config, self.network
        summed = self.clusters.summed(rows_at(rows["items"], inputs.get("senders")), inputs.get("blocks"))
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
        items = _look_up(rows["items"], rows_at(network.prior, inputs.get("ids")), wanted)
        bundles = network.catalogue.bundles(rows, inputs, step) if network.catalogue else None
        memory = network.encode(rows["items"], bundles, items["context"].vectors, inputs, step)
        proposal = network.generator.decode(items["targets"].vectors, memory, step)
        rest = items["rest"]._replace(prior=items["rest"].prior + candidates.log_counts)
        softmax = Softmax(proposal, memory, items["targets"], rest, config.beta, step)
        losses["generation"] = softmax.loss(inputs["sizes"], config.ordered_targets).times(
            config.generation_weight
        )

        if config.retrieval == "learned":
            ranking = network.catalogue.loss(unit_rows(proposal.query[:, 0]), bundles, inputs["catalogue"])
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

    def export(self, store: Store) -> dict[str, Tensor]:
        tensors = {"items": store.table("items"), **under("network", self.network.state_dict())}
        if self.network.catalogue:
            tensors["bundles"] = self.network.catalogue.export(store)
        if self.config.retrieval == "similarity":
            tensors["unit_items"] = unit_rows(self.clusters.summed(tensors["items"]))
        return tensors

    @classmethod
    def scorer(cls, config: Any, relations: Relations, tensors: Mapping[str, Tensor]) -> Scorer:
        return BridgeScorer(config, relations, tensors)


def _look_up(table: Tensor, prior: Tensor, wanted: Mapping[str, Tensor]) -> dict[str, Items]:
    """In one lookup, because the backward pass of each writes a gradient as large as the table."""
    flat = torch.cat([ids.flatten() for ids in wanted.values()]).clamp(min=0)
    parts = table.index_select(0, flat).split([ids.numel() for ids in wanted.values()])
    return {
        name: Items(ids, vectors.view(*ids.shape, table.shape[1]), prior[ids])
        for (name, ids), vectors in zip(wanted.items(), parts, strict=True)
    }


def _padded(ids: np.ndarray, width: int) -> np.ndarray:
    """Cut, or padded with -1."""
    return np.pad(ids[:, :width], [(0, 0), (0, max(width - ids.shape[1], 0))], constant_values=-1)
