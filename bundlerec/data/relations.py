"""Who has which bundles and items, and what the bundles hold, as known at one moment."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import reduce
from operator import or_
from typing import Any, Literal, Self, TypeVar

import numpy as np

from bundlerec.data.csr import Csr
from bundlerec.randomness import hashed

T = TypeVar("T")
NAMES = ("user_bundle", "user_item", "bundle_item", "bundle_user", "item_user", "item_bundle")


@dataclass(frozen=True)
class Relations:
    """All that a model may see, in both directions. The six relations hold training pairs alone."""

    user_bundle: Csr
    user_item: Csr
    bundle_item: Csr
    bundle_user: Csr
    item_user: Csr
    item_bundle: Csr
    # For scoring at a later moment; see `Shop.at`.
    recent_sales: np.ndarray | None = None  # each bundle's sales, weighted towards the latest
    since: tuple[tuple[Csr, Csr], ...] = ()  # bundles and items that users have had since training
    offered: np.ndarray | None = None  # which bundles are on sale by then, if not all
    bars: Literal["nothing", "owned", "twins"] = "owned"
    _made: dict[Any, Any] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def build(cls, user_bundle: Csr, user_item: Csr, bundle_item: Csr) -> Self:
        backward = user_bundle.transposed(), user_item.transposed(), bundle_item.transposed()
        return cls(user_bundle, user_item, bundle_item, *backward)

    @property
    def users(self) -> int:
        return len(self.user_bundle)

    @property
    def bundles(self) -> int:
        return len(self.bundle_item)

    @property
    def items(self) -> int:
        return len(self.item_bundle)

    @property
    def never_bought(self) -> np.ndarray:
        """For each bundle, whether it has no buyer in training."""
        return self.bundle_user.lengths == 0

    def remembered(self, build: Callable[..., T], *arguments: Hashable) -> T:
        """`build(self, *arguments)`, made once, since every validation and every head asks for the same."""
        if (build, arguments) not in self._made:
            self._made[build, arguments] = build(self, *arguments)
        return self._made[build, arguments]

    def parts(self) -> list[Any]:
        """Itself, its six relations and their arrays: what a model may refer to and need not copy."""
        six = [getattr(self, name) for name in NAMES]
        return [self, *six, *(array for relation in six for array in (relation.indptr, relation.indices))]

    def has_history(self, users: np.ndarray) -> np.ndarray:
        return self.user_bundle.lengths_of(users) + self.user_item.lengths_of(users) > 0

    def bundles_of(self, users: np.ndarray) -> Csr:
        return reduce(or_, (bundles[users] for bundles, _ in self.since), self.user_bundle[users])

    def items_of(self, users: np.ndarray) -> Csr:
        return reduce(or_, (items[users] for _, items in self.since), self.user_item[users])

    def barred(self, had: Csr) -> Csr:
        """The bundles not to offer to users who have these."""
        if self.bars == "nothing":
            return Csr.empty(len(had), self.bundles)
        twins = self.remembered(_twins) if self.bars == "twins" else None
        return had if twins is None else had @ twins[0] @ twins[1]

    def first(self, users: int, bundles: int, items: int) -> "Relations":
        """Without the ids after these. No user of training has one of those."""
        if (users, bundles, items) == (self.users, self.bundles, self.items):
            return self
        kept = (
            (self.user_bundle, users, bundles),
            (self.user_item, users, items),
            (self.bundle_item, bundles, items),
        )
        cut = [Csr(r.indptr[: rows + 1], r.indices[: r.indptr[rows]], columns) for r, rows, columns in kept]
        backward = [
            Csr(r.indptr[: n + 1], r.indices, users)
            for r, n in ((self.bundle_user, bundles), (self.item_user, items))
        ]
        return Relations(cut[0], cut[1], cut[2], backward[0], backward[1], cut[2].transposed())

    def with_bundles(self, contents: Csr) -> "Relations":
        """With more bundles after the last, which nobody has bought."""
        bundle_item, recent = Csr.stack([self.bundle_item, contents]), self.recent_sales
        return replace(
            self,
            user_bundle=replace(self.user_bundle, columns=len(bundle_item)),
            bundle_user=replace(
                self.bundle_user, indptr=np.pad(self.bundle_user.indptr, (0, len(contents)), "edge")
            ),
            bundle_item=bundle_item,
            item_bundle=bundle_item.transposed(),
            recent_sales=None if recent is None else np.pad(recent, (0, len(contents))),
            offered=None
            if self.offered is None
            else np.pad(self.offered, (0, len(contents)), constant_values=1),
            since=tuple((replace(bundles, columns=len(bundle_item)), items) for bundles, items in self.since),
            _made={},
        )


def _twins(relations: Relations) -> tuple[Csr, Csr] | None:
    """From each bundle to its set of items, and back to every bundle that is that set. None if all differ."""
    contents, bundles = relations.bundle_item, np.arange(relations.bundles)
    sums = np.concatenate([np.zeros(1, np.uint64), hashed("twins", contents.indices).cumsum()])
    # Bundles whose items are unknown are nobody's twins.
    signatures = np.where(contents.lengths > 0, np.diff(sums[contents.indptr]), hashed("alone", bundles))
    sets, kinds = np.unique(signatures, return_inverse=True)
    kind_of = Csr.from_pairs(bundles, kinds, (len(bundles), len(sets)))
    return (kind_of, kind_of.transposed()) if len(sets) < len(bundles) else None
