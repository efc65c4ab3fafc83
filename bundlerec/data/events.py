"""The orders themselves: who bought what, when, and how many."""

from dataclasses import dataclass, replace

import numpy as np

from bundlerec.data.csr import Csr

NO_TIME = np.iinfo(np.int64).min


@dataclass(frozen=True)
class Events:
    """O orders, sorted by their side of the split and then by time. So what was known at a cut is a prefix.

    Attributes:
        users: [O], with -1 for a guest.
        timestamps: [O] microseconds since 1970 in UTC, or `NO_TIME`.
        items, bundles: What each order holds. The items are those sold alone.
        item_quantities, bundle_quantities: One for each entry of those.
    """

    users: np.ndarray
    timestamps: np.ndarray
    items: Csr
    bundles: Csr
    item_quantities: np.ndarray
    bundle_quantities: np.ndarray

    def __len__(self) -> int:
        return len(self.users)

    def first(self, orders: int) -> "Events":
        """The earliest orders. It copies nothing."""
        items, bundles = self.items.first(orders), self.bundles.first(orders)
        quantities = self.item_quantities[: items.pairs], self.bundle_quantities[: bundles.pairs]
        return Events(self.users[:orders], self.timestamps[:orders], items, bundles, *quantities)

    def among(self, bundles: int, items: int) -> "Events":
        """Without the products after these, which only guests had bought by then."""
        lines, quantities = [], []
        for sets, amounts, count in (
            (self.items, self.item_quantities, items),
            (self.bundles, self.bundle_quantities, bundles),
        ):
            if sets.pairs and sets.indices.max() >= count:
                sets, amounts = sets.keep(kept := sets.indices < count), amounts[kept]
            lines.append(replace(sets, columns=count))
            quantities.append(amounts)
        return Events(self.users, self.timestamps, lines[0], lines[1], *quantities)
