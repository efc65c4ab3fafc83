"""BRIDGE's training examples: what each user shows the encoder, and what the decoder must produce."""

from typing import Any, NamedTuple

import numpy as np

from bundlerec.data.csr import Csr
from bundlerec.data.shards import Records
from bundlerec.models.base import Step
from bundlerec.models.bridge.clusters import Clusters
from bundlerec.models.bridge.network import Network
from bundlerec.models.common.history import hide_bundles, sample_rows, user_keys
from bundlerec.models.common.negatives import Draws, draw_negatives
from bundlerec.randomness import uniform
from bundlerec.ranking.query import Query

# An anchor's cluster is searched for among this many items for each of its members, on a sampled graph.
SURROUNDINGS_PER_MEMBER = 4


class Examples(NamedTuple):
    """One for each of N users. Items are padded with -1. They are arrays here, and tensors in `losses`."""

    context: Any  # [N, T], what the encoder reads
    targets: Any  # [N, L], the bundle or instruction to produce
    sizes: Any  # [N], of the targets before they were cut to L
    instructed: Any  # the rows whose target is an instruction
    surroundings: Any  # on a sampled graph, [len(instructed), S] items among which their clusters lie
    compared: Any  # for retrieval by similarity, [N, 2W]: a hidden bundle's items, and then a negative's
    comparable: Any  # [N], whether both of those exist


def make_examples(
    network: Network, clusters: Clusters, records: Records, step: Step
) -> tuple[Examples, Query, Csr]:
    """Returns the examples, what their users have in view, and the bundles that they must find."""
    config, interactions = network.config, network.interactions
    seen, hidden = hide_bundles(records, interactions, step, config.hide_share, config.hide_items)
    wanted = hidden if config.hide_share else seen.bundles
    instructed = uniform(user_keys(seen.users, step), "instructed") < config.instruction_share
    instructed &= seen.bundles.lengths + seen.items.lengths > 0
    active = np.flatnonzero(instructed | (wanted.lengths > 0))
    seen, wanted, instructed = seen[active], wanted[active], instructed[active]

    keys, history_sizes = user_keys(seen.users, step), seen.all_items(interactions).lengths
    context, positives = network.context(seen, keys), sample_rows(wanted, 1, keys, "target")[:, 0]
    contents, near = interactions.bundle_item[positives], None
    instruction_sizes = np.minimum(history_sizes, config.context)
    if config.instructions == "clusters":  # Eq. 7 has 1 < k < n
        spare = (np.minimum(history_sizes - 1, config.max_size) - 1).clip(min=0)
        instruction_sizes = np.minimum(2 + (uniform(keys, "k") * spare).astype(np.int64), interactions.items)
        if clusters.whole is None and config.fanout:
            count = SURROUNDINGS_PER_MEMBER * config.max_size
            near = clusters.surroundings(context[instructed, 0], keys[instructed], count)
            instruction_sizes[instructed] = np.minimum(instruction_sizes[instructed], (near >= 0).sum(1))
    sizes = np.where(instructed, instruction_sizes, contents.lengths)
    width = min(config.max_size, sizes.max(initial=1))
    bundle_targets = _padded(sample_rows(contents, width, keys, "order"), width)
    targets = np.where(instructed[:, None], _padded(context, width), bundle_targets)

    compared = comparable = None
    if config.retrieval == "similarity":
        negatives = draw_negatives(interactions, seen.users, positives, step, Draws(1))[:, 0]
        pair = [
            sample_rows(interactions.bundle_item[b], config.max_size, keys, "order")
            for b in (positives, negatives)
        ]
        compared = np.hstack([_padded(items, max(p.shape[1] for p in pair)) for items in pair])
        comparable = (positives >= 0) & (negatives >= 0)
    return (
        Examples(context, targets, sizes, np.flatnonzero(instructed), near, compared, comparable),
        seen,
        wanted,
    )


def _padded(ids: np.ndarray, width: int) -> np.ndarray:
    """Cut, or padded with -1."""
    return np.pad(ids[:, :width], [(0, 0), (0, max(width - ids.shape[1], 0))], constant_values=-1)
