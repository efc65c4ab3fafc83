"""Which bundles go with which, counted from the sales and the contents. None of it needs training."""

from collections.abc import Callable, Mapping
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from bundlerec.data.csr import Csr
from bundlerec.data.interactions import Interactions
from bundlerec.data.order_log import thinned
from bundlerec.data.weighted import Weighted
from bundlerec.graph.adjacency import reciprocal, unit_rows_of
from bundlerec.graph.neighbours import ease, strongest_products
from bundlerec.randomness import uniform

COUNTS = "bundle_counts"  # the prefix of their tensors in a saved model
# What stands where validation has chosen nothing.
USUAL_SETTINGS = {"ease": 8.0, "ease items": 0.0, "itemknn": 0.3, "buy_again": 0.0, "unsold share": 0.0}
# EASE is dense in the bundles that it covers. Its largest weights in each row rank as well as all of them.
EASE_BUNDLES, FEW_BUNDLES, EASE_WEIGHTS = 8000, 2500, 256
# It may also read this many of the items that users have alone, each worth less than a bundle.
EASE_ITEMS, ITEM_WORTH = 1000, 0.5
# With these a count takes seconds and some hundred megabytes, however large the shop.
NEIGHBOURS, MAX_ENTRIES, MAX_PATHS = 128, 2**22, 5e7
SHRINKAGE = 5  # added to a number of buyers, so that one shared buyer of two rare bundles means little
PARTS = ("data", "indices", "indptr")


class Gram(NamedTuple):
    """How many buyers each two of these sorted `bundles`, and after them these `items`, share."""

    bundles: np.ndarray
    items: np.ndarray
    shared: Tensor


class EaseWeights(NamedTuple):
    of_bundles: sp.csr_array  # [B, B]
    of_items: sp.csr_array  # [I, B]


def _bounded(left: Csr, right: Csr) -> tuple[Csr, Csr]:
    """The same users' rows of both: all, or a sample that has `MAX_PATHS` between them."""
    left, right = (thinned(sets, np.arange(len(sets))) for sets in (left, right))
    paths = float(left.lengths @ right.lengths)
    users = np.flatnonzero(uniform("counted", np.arange(len(left))) * paths < MAX_PATHS)
    return (left, right) if len(users) == len(left) else (left[users], right[users])


def _limit(rows: int) -> int:
    return int(np.clip(MAX_ENTRIES // max(rows, 1), 4, NEIGHBOURS))


def _resized(matrix: sp.csr_array, shape: tuple[int, int]) -> sp.csr_array:
    """With empty rows and columns for the ids that were added since. It shares the entries."""
    indptr = np.pad(matrix.indptr, (0, shape[0] - matrix.shape[0]), "edge")
    return sp.csr_array((matrix.data, matrix.indices, indptr), shape)


class Counts:
    """Each matrix is read from a saved model's `tensors` if they are of this time, or else counted.

    On a split by time the counts take in every sale so far. On any other, only those of training.
    """

    def __init__(self, interactions: Interactions, tensors: Mapping[str, Tensor]) -> None:
        self.interactions, self._tensors = interactions, tensors
        self._periods = len(interactions.since) * (interactions.recent_sales is not None)
        self.settings = {
            name: float(tensors.get(f"{COUNTS}.chosen.{name}", usual))
            for name, usual in USUAL_SETTINGS.items()
        }

    def _pairs(self, kind: str) -> Csr:
        if not self._periods:
            return getattr(self.interactions, f"user_{kind}")
        return getattr(self.interactions, f"{kind}s_of")(np.arange(self.interactions.users))

    @property
    def has_items(self) -> bool:
        """Whether any user has an item alone."""
        return self._pairs("item").pairs > 0

    @cached_property
    def buyers(self) -> np.ndarray:
        """[B], with `SHRINKAGE` added."""
        sales = np.bincount(self._pairs("bundle").indices, minlength=self.interactions.bundles)
        return sales.astype(np.float32) + SHRINKAGE

    def _matrix(self, name: str, count: Callable[[], sp.csr_array], *key: float) -> sp.csr_array:
        stored = f"{COUNTS}.{name}.data" in self._tensors
        if not stored or (name != "by_contents" and int(self._tensors[f"{COUNTS}.periods"]) != self._periods):
            return self.interactions.kept((name, self._periods, *key), count)
        data, indices, indptr = (self._tensors[f"{COUNTS}.{name}.{part}"].numpy() for part in PARTS)
        return sp.csr_array((data, indices, indptr), (len(indptr) - 1, self.interactions.bundles))

    def gram(self, most: int, with_items: bool = False) -> Gram:
        """Of the `most` best sellers. Items take the places of bundles only past `EASE_BUNDLES`."""
        alone = self._pairs("item") if with_items else Csr.empty(0, 0)
        buyers = np.bincount(alone.indices)
        items = np.sort(np.argsort(-buyers, kind="stable")[: min(EASE_ITEMS, np.count_nonzero(buyers))])
        # A bundle with one buyer can hardly rank, so where there are many bundles it is not worth its cost.
        sold, sold_again = (int(np.sum(self.buyers > SHRINKAGE + n)) for n in (0, 1))
        most = min(most, EASE_BUNDLES - len(items), sold, max(sold_again, FEW_BUNDLES))
        bundles = np.sort(np.argsort(-self.buyers, kind="stable")[:most])
        had = self._pairs("bundle").among(bundles)
        if len(items):
            had = Csr.from_scipy(sp.hstack([had.to_scipy(), alone.among(items).to_scipy()]))
        by_user = _bounded(had, had)[0].to_scipy()
        by_user.data[by_user.indices >= len(bundles)] = ITEM_WORTH
        return Gram(bundles, items, torch.from_numpy((by_user.T @ by_user).toarray()).float())

    def ease_of(self, gram: Gram, penalty: float) -> EaseWeights:
        """A `penalty` means the same whichever bundles and items the `gram` covers."""
        sales, count, diagonal = self.buyers - SHRINKAGE, len(gram.bundles), gram.shared.diagonal()
        penalty *= np.sort(sales[sales > 0])[-EASE_BUNDLES:].mean() / sales[gram.bundles].mean()
        weights = ease(gram.shared, penalty * float(diagonal[:count].mean() / diagonal.mean()))[:, :count]

        def largest(rows: Tensor, ids: np.ndarray, height: int) -> sp.csr_array:
            columns = rows.abs().topk(min(EASE_WEIGHTS, count), sorted=False).indices
            entries = np.array(
                [np.repeat(ids, columns.shape[1]), gram.bundles[columns.flatten().numpy()]], np.int32
            )
            return sp.csr_array((rows.gather(1, columns).flatten().numpy(), entries), (height, len(sales)))

        return EaseWeights(
            largest(weights[:count], gram.bundles, len(sales)),
            largest(weights[count:] * ITEM_WORTH, gram.items, self.interactions.items),
        )

    @cached_property
    def ease(self) -> EaseWeights:
        penalty, with_items = self.settings["ease"], bool(self.settings["ease items"])
        counted = cache(lambda: self.ease_of(self.gram(EASE_BUNDLES, with_items), penalty))
        bundles, items = len(self.buyers), self.interactions.items
        of_bundles = self._matrix("ease", lambda: counted().of_bundles, penalty, with_items)
        of_items = sp.csr_array((0, bundles), dtype=np.float32)
        if with_items:
            of_items = self._matrix("ease.items", lambda: counted().of_items, penalty)
        return EaseWeights(_resized(of_bundles, (bundles, bundles)), _resized(of_items, (items, bundles)))

    def _shared_buyers(self, name: str, power: float) -> sp.csr_array:
        def count() -> sp.csr_array:
            sales, discount = _bounded(*[self._pairs("bundle")] * 2)[0], self.buyers**-0.3
            by_user = sales.to_scipy()
            weighted = (by_user.T @ sp.diags_array(np.float32((sales.lengths + 1.0) ** -power))).tocsr()
            # Between the orders of the cosine and of the count, so that both keep their best.
            return strongest_products(
                weighted, by_user, _limit(len(discount)), 0, lambda n, ids: n * discount[ids]
            )

        return _resized(self._matrix(name, count), (len(self.buyers), len(self.buyers)))

    @cached_property
    def by_buyers(self) -> sp.csr_array:
        """[B, B]: how many buyers each bundle shares with its nearest others."""
        return self._shared_buyers("by_buyers", 0)

    @cached_property
    def by_walks(self) -> sp.csr_array:
        """The same, with less weight for a buyer of many bundles, as in a random walk through them."""
        return self._shared_buyers("by_walks", 0.7)

    def walks(self, bundles: Csr) -> Weighted:
        """For each set, about how likely a walk from it through a buyer is to end on each bundle."""
        starts = Weighted.ones(bundles).normalised().times(1 / self.buyers[bundles.indices])
        return starts.paths(self.by_walks).summed()

    @cached_property
    def by_items(self) -> sp.csr_array:
        """[I, B]: from an item to the bundles that its buyers have, as a cosine."""

        def count() -> sp.csr_array:
            items, bundles = _bounded(self._pairs("item"), self._pairs("bundle"))
            buyers = np.bincount(items.indices, minlength=items.columns)
            scales = (buyers + SHRINKAGE, items.lengths + 1, self.buyers)
            of_item, of_user, of_bundle = (sp.diags_array(np.float32(n**-0.5)) for n in scales)
            left, right = (
                (of_item @ items.to_scipy().T @ of_user).tocsr(),
                (bundles.to_scipy() @ of_bundle).tocsr(),
            )
            return strongest_products(left, right, _limit(int(np.sum(buyers > 0))), None)

        return _resized(self._matrix("by_items", count), (self.interactions.items, len(self.buyers)))

    def _alike(self, first: int) -> sp.csr_array:
        """The rows of `by_contents` from this one on."""
        interactions, holders = self.interactions, self.interactions.item_bundle.lengths
        rarity = np.log((interactions.bundles + 1) / holders.clip(min=1)).astype(np.float32)
        unit = unit_rows_of(interactions.bundle_item.to_scipy() @ sp.diags_array(rarity))
        # The commonest items make most of the paths, and weigh least.
        ordered = np.sort(holders)
        most = ordered[max(int(np.searchsorted(np.cumsum(ordered**2.0), MAX_PATHS)) - 1, 0)]
        right = (sp.diags_array(holders <= most, dtype=np.float32) @ unit.T).tocsr()
        return strongest_products(unit[first:], right, _limit(interactions.bundles), first)

    @cached_property
    def by_contents(self) -> sp.csr_array:
        """[B, B]: the cosine of each bundle's items to those of its nearest others. Rare items weigh more."""
        known = self._matrix("by_contents", lambda: self._alike(0))
        if (first := known.shape[0]) == self.interactions.bundles:
            return known
        new = self._alike(first)
        return sp.vstack([sp.hstack([known[:, :first], new[:, :first].T]), new], "csr", np.float32)

    def neighbour_sales(self) -> np.ndarray:
        """[B]: the mean log sales of the sold bundles with like contents."""
        sales, closeness = self.interactions.bundle_user.lengths, self.by_contents.power(2)
        return closeness @ np.log1p(sales) * reciprocal(closeness @ (sales > 0) + 1e-3)

    def tensors(self, with_ease: bool = True) -> dict[str, Tensor]:
        """What a saved model keeps, so that serving need not count."""
        matrices = {
            name: getattr(self, name) for name in ("by_buyers", "by_walks", "by_items", "by_contents")
        }
        if with_ease:
            matrices |= {"ease": self.ease.of_bundles, "ease.items": self.ease.of_items}
        arrays = {
            f"{name}.{part}": getattr(matrix, part) for name, matrix in matrices.items() for part in PARTS
        }
        arrays |= {f"chosen.{name}": value for name, value in self.settings.items()} | {
            "periods": self._periods
        }
        return {f"{COUNTS}.{name}": torch.tensor(array) for name, array in arrays.items()}
