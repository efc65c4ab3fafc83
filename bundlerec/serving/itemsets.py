"""Sets of items that orders hold whole: finding them, and choosing those that cover the most orders."""

import heapq
from collections.abc import Callable, Iterable

import numpy as np
import scipy.sparse as sp

from bundlerec.data.csr import Csr

# For partial sets [P, L]: how well each item would continue each, [P, items]. Zero rules it out.
Continuations = Callable[[np.ndarray], np.ndarray]


class Holders:
    """Which of some orders hold which sets. Items are numbered by their place in `items`, which is sorted."""

    def __init__(self, orders: Csr, items: np.ndarray) -> None:
        self.by_order = orders.among(items).to_scipy()
        self._by_item = self.by_order.T.tocsr()
        self.sales = np.diff(self._by_item.indptr)

    def of(self, sets: np.ndarray) -> sp.csr_array:
        """[P, orders], 1 where the order holds all of the set [P, L]."""
        rarest_first = np.take_along_axis(sets, self.sales[sets].argsort(1), 1)
        found = self._by_item[rarest_first[:, 0]]
        for column in rarest_first.T[1:]:
            found = found.multiply(self._by_item[column])
        return found

    def lift(self, sets: np.ndarray, orders: np.ndarray) -> np.ndarray:
        """How many times more `orders` hold each set than if its items sold independently.

        NaN if one never sold.
        """
        total = max(self.by_order.shape[0], 1)
        expected = (self.sales[sets] / total).prod(1) * total
        return orders / np.where(expected > 0, expected, np.nan)


def grown(sets: np.ndarray, size: int, continuations: Continuations, most: int, branches: int) -> np.ndarray:
    """At most `most` different sets [P, size], the best first.

    Each step adds one of a set's best `branches` items.
    """
    while sets.shape[1] < size and len(sets):
        scores = continuations(sets)
        np.put_along_axis(scores, sets, 0, 1)
        width = min(max(branches, -(-most // len(sets))), scores.shape[1])
        columns = np.argpartition(-scores, width - 1, 1)[:, :width]
        best = np.take_along_axis(scores, columns, 1).ravel()
        order = np.argsort(-best, kind="stable")[: np.count_nonzero(best)]
        longer = np.sort(np.column_stack([sets[order // width], columns.ravel()[order]]), 1)
        sets = longer[np.sort(np.unique(longer, axis=0, return_index=True)[1])[:most]]
    return sets if len(sets) else np.zeros((0, size), int)


def covering(
    holders: sp.csr_array, weights: np.ndarray, trends: np.ndarray, count: int, repeat_worth: float
) -> Iterable[int]:
    """The rows that greedily cover the most of the orders' `weights`, times their own `trends`.

    An order keeps `repeat_worth` once covered.
    """
    weights = weights.copy()
    heap = [(-gain, row) for row, gain in enumerate((holders @ weights * trends).tolist())]
    heapq.heapify(heap)
    while heap and count:
        row = heapq.heappop(heap)[1]
        orders = holders.indices[holders.indptr[row] : holders.indptr[row + 1]]
        # A gain can only fall, so a row whose fresh gain still leads is the best.
        if heap and (fresh := (-float(weights[orders].sum() * trends[row]), row)) > heap[0]:
            heapq.heappush(heap, fresh)
            continue
        weights[orders] *= repeat_worth
        count -= 1
        yield row
