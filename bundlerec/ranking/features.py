"""Ranking features: facts about a user and a bundle that need no training.

They are computed for the candidates alone, and a bundle's do not depend on which the other candidates are.
"""

import numpy as np
import pyarrow.compute as pc
import scipy.sparse as sp
import torch
from torch import Tensor

from bundlerec.data.csr import Csr
from bundlerec.data.order_log import HISTORY_CHANNELS
from bundlerec.data.text import tf_idf
from bundlerec.data.weighted import Weighted
from bundlerec.graph.adjacency import reciprocal, row_normalised, unit_rows_of
from bundlerec.graph.neighbours import Reached, shared_weights
from bundlerec.graph.sampling import Fanout
from bundlerec.ranking.bundle_facts import basic_facts, further_facts
from bundlerec.ranking.counts import Counts
from bundlerec.ranking.overlap import shares_of
from bundlerec.ranking.query import Query
from bundlerec.tensors.operations import CPU

# Brings the two overlaps to about the range of a log probability.
OVERLAP_SCALE = 10
OWN_CHANNELS = ("times bought", "halving in 14 days", "halving in 60 days")
# A stored model has a weight for each feature, in this order. Add new ones at the end.
BASIC = (
    "rare items had alone",
    "cosine of all items had",
    "size",
    "popularity of items",
    "sales of related bundles",
)
PERSONAL = (
    "rare items had alone, damped",
    "share of items had",
    "all items had",
    "ease",
    "ease for each bundle had",
    "shared buyers, sum",
    "shared buyers, largest",
    "shared buyers, squares",
    "bundles had that share a buyer",
    "walks through buyers",
    "bundles of like users",
    "shared items, sum",
    "shared items, largest",
    "bundles of the items' buyers",
    "title and category",
    "gap in size",
    "gap in sales",
    "gap in price",
    "had",
    *(f"own purchases, {channel}" for channel in OWN_CHANNELS),
    *(f"own purchases of its items, {channel}" for channel in OWN_CHANNELS),
    "bundles had",
    "items had",
    "sales of the bundles had",
)
GAPS = {"gap in size": "size", "gap in sales": "sales", "gap in price": "price"}
# These bound the search for like users: the buyers taken of each bundle, and the least share of the likeness.
BUYERS_ASKED, LEAST_LIKENESS = 200, 0.001


def walk_strength(chances: np.ndarray) -> np.ndarray:
    """On the scale of a log probability, and zero where no walk ends."""
    return np.log1p(3000 * chances)


def _words(counts: Counts) -> sp.csr_array | None:
    """[B, words] with unit rows, from the titles and categories of each bundle and of its items."""
    interactions, parts = counts.interactions, []
    for kind, features in interactions.features.items():
        texts = pc.binary_join_element_wise(
            features.titles, features.categories, " ", null_handling="replace"
        )
        if (words := tf_idf(texts)).nnz:
            pooled = words if kind == "bundle" else row_normalised(interactions.bundle_item) @ words
            parts.append(unit_rows_of(pooled))
    return unit_rows_of(sp.hstack(parts, "csr")).astype(np.float32) if parts else None


class RankingFeatures:
    """With `basic`, only those of `BASIC`, which need no counts.

    Attributes:
        names: In the order of the result.
    """

    def __init__(self, counts: Counts, basic: bool = False) -> None:
        self._counts, self._basic, self._interactions = counts, basic, counts.interactions
        self._rarity = OVERLAP_SCALE * reciprocal(self._interactions.item_user.lengths.clip(min=1), 0.5)
        self._sizes = self._interactions.bundle_item.lengths.astype(np.float32)
        facts = self._interactions.remembered(basic_facts)
        further = {} if basic else further_facts(counts)
        self._facts = {name: values.astype(np.float32) for name, values in (facts | further).items()}
        self._words = None if basic else _words(counts)
        self._rarity_of_users = self._interactions.user_bundle.to_scipy() @ counts.buyers**-0.5
        self.names = BASIC if basic else (*BASIC, *PERSONAL, *further)

    def __call__(self, query: Query, ids: np.ndarray, columns: np.ndarray) -> Tensor:
        """[features, N, C] for the bundles `ids[columns]`. `ids` are sorted, and `columns` is [N, C]."""
        contents, root_sizes = self._interactions.bundle_item[ids], np.sqrt(self._sizes[ids])
        share, had = (part.numpy() for part in shares_of(query, self._interactions, ids, CPU))
        rare = shared_weights(
            Weighted(query.items, self._rarity[query.items.indices]), Weighted.ones(contents)
        ) / root_sizes.clip(min=1)
        found = {name: values[ids][None] for name, values in self._facts.items()}
        found |= {BASIC[0]: rare, BASIC[1]: share * (OVERLAP_SCALE * root_sizes) / np.sqrt(had.clip(min=1))}
        if not self._basic:
            found |= {"rare items had alone, damped": np.arcsinh(rare), "share of items had": share}
            found |= (
                {"all items had": share == 1}
                | self._from_neighbours(query, ids)
                | self._from_tastes(query, ids)
            )
            found |= self._from_own_purchases(query, ids, contents)
        cells = (columns + np.arange(len(columns))[:, None] * len(ids)).ravel()
        features = np.zeros((len(self.names), *columns.shape), np.float32)
        for feature, name in zip(features, self.names, strict=True):
            if (values := found.get(name)) is None:  # this shop has no such data
                continue
            if values.shape[1] == 1:
                feature[:] = values
            else:
                feature[:] = values.take(columns if len(values) == 1 else cells).reshape(columns.shape)
        return torch.from_numpy(features)

    def _from_neighbours(self, query: Query, ids: np.ndarray) -> dict[str, np.ndarray]:
        counts, bundles = self._counts, query.bundles
        matrices = counts.ease.of_bundles, counts.by_buyers, counts.by_walks, counts.by_contents
        ease, buyers, walks, contents = (Reached.of(bundles, matrix, ids) for matrix in matrices)
        walks = walks._replace(weights=walks.weights / counts.buyers[walks.sources])
        pairs = counts.buyers[buyers.sources] * counts.buyers[ids[buyers.cells % len(ids)]]
        buyers, total = buyers._replace(weights=buyers.weights / np.sqrt(pairs)), ease.sums()
        if counts.ease.of_items.nnz:
            total += Reached.of(query.items, counts.ease.of_items, ids).sums()
        each, each_item = (
            (sets.lengths[:, None] + 1).astype(np.float32) ** -0.5 for sets in (bundles, query.items)
        )
        return {
            "ease": np.arcsinh(total),
            "ease for each bundle had": total * each,
            "shared buyers, sum": buyers.sums() * each,
            "shared buyers, largest": buyers.maxima(),
            "shared buyers, squares": np.log1p(1000 * buyers._replace(weights=buyers.weights**2).sums()),
            "bundles had that share a buyer": np.log1p(buyers._replace(weights=None).sums()),
            "walks through buyers": walk_strength(walks.sums() * each**2),
            "bundles of like users": np.log1p(500 * self._of_like_users(query, ids)),
            "shared items, sum": contents.sums() * each,
            "shared items, largest": contents.maxima(),
            "bundles of the items' buyers": Reached.of(query.items, counts.by_items, ids).sums() * each_item,
        }

    def _of_like_users(self, query: Query, ids: np.ndarray) -> np.ndarray:
        """[N, C]: the share of the users with the most similar bundles who have each of `ids`."""
        interactions, bundles = self._interactions, query.bundles
        buyers, _ = Fanout(BUYERS_ASKED).neighbours(interactions.bundle_user, bundles.indices)
        keys = np.repeat(bundles.row_ids(), buyers.lengths) << 32 | buyers.indices
        keys, entries = np.unique(keys, return_inverse=True)
        rarity, rows, others = self._counts.buyers[bundles.indices] ** -0.5, keys >> 32, keys.astype(np.int32)
        shared = np.bincount(entries, np.repeat(rarity, buyers.lengths), len(keys))
        lengths = np.bincount(bundles.row_ids(), rarity, len(bundles))[rows] * self._rarity_of_users[others]
        weights = (shared / np.sqrt(lengths)) ** 3 * (others != query.users[rows])
        weights /= np.bincount(rows, weights, len(bundles))[rows] + 0.01
        telling = np.flatnonzero(weights > LEAST_LIKENESS)
        theirs = interactions.user_bundle[others[telling]].among(ids)
        cells = np.repeat(rows[telling] * len(ids), theirs.lengths) + theirs.indices
        return Reached(
            (len(bundles), len(ids)), cells, cells, np.repeat(weights[telling], theirs.lengths)
        ).sums()

    def _from_tastes(self, query: Query, ids: np.ndarray) -> dict[str, np.ndarray]:
        """How the user's bundles are, on average, and how far each candidate is from that."""
        bundles, means = (
            query.bundles,
            {
                name: query.bundles.means(self._facts[name][query.bundles.indices])[:, None]
                for name in GAPS.values()
            },
        )
        found = {
            gap: np.abs(np.float32(means[name]) - self._facts[name][ids]) * (bundles.lengths > 0)[:, None]
            for gap, name in GAPS.items()
        }
        found |= {
            "bundles had": np.log1p(bundles.lengths)[:, None],
            "sales of the bundles had": means["sales"],
        }
        if self._words is not None:
            profiles = Weighted.ones(bundles).normalised().paths(self._words).summed()
            found["title and category"] = shared_weights(profiles, Weighted.rows_of(self._words, ids))
        return found | {"items had": np.log1p(query.items.lengths)[:, None]}

    def _from_own_purchases(self, query: Query, ids: np.ndarray, contents: Csr) -> dict[str, np.ndarray]:
        itself = Csr(np.arange(len(ids) + 1), ids, self._interactions.bundles)
        found = {"had": shared_weights(Weighted.ones(query.bundles), Weighted.ones(itself))}
        sides = {
            "own purchases": ("bundle", query.bundles, itself),
            "own purchases of its items": ("item", query.all_items(self._interactions), contents),
        }
        for name, (kind, had, parts) in sides.items() if self._interactions.timed else ():
            histories = query.histories(self._interactions, kind)
            # `explain` asks with a part of the history left out.
            weights = np.log1p(histories.counts) * histories.items.within(had)[:, None]
            for channel in OWN_CHANNELS:
                sums = shared_weights(
                    Weighted(histories.items, weights[:, HISTORY_CHANNELS.index(channel)]),
                    Weighted.ones(parts),
                )
                found[f"{name}, {channel}"] = sums / np.float32(parts.lengths.clip(min=1))
        return found
