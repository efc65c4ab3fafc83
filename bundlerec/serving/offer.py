"""The bundles on offer for one request: some added, some ruled out."""

import logging
from collections.abc import Mapping
from typing import Literal

import numpy as np

from bundlerec.data.csr import Csr
from bundlerec.data.dataset import Dataset, check_bundle_size
from bundlerec.data.interactions import Interactions
from bundlerec.data.vocabulary import Vocabulary
from bundlerec.errors import UserError

log = logging.getLogger(__name__)


def _report_unknown(setting: str, unknown: list[str]) -> None:
    if unknown:
        log.warning("%d ids of %s= are unknown, such as %r", len(unknown), setting, unknown[0])


def rows_of(vocabulary: Vocabulary, setting: str, ids: list[str], lenient: bool = False) -> np.ndarray:
    """An unknown id is an error, or if `lenient` a warning and the row -1."""
    rows = vocabulary.rows_meant(ids)
    unknown = [ids[index] for index in np.flatnonzero(rows < 0)]
    if unknown and not lenient:
        raise UserError(f"{setting}= names an unknown id: {unknown[0]!r}")
    _report_unknown(setting, unknown)
    return rows


def known_rows(vocabulary: Vocabulary, setting: str, ids: list[str]) -> np.ndarray:
    """A shop's lists run ahead of its model, so unknown ids are reported and passed over."""
    rows = rows_of(vocabulary, setting, ids, lenient=True)
    return rows[rows >= 0]


def ruled_out(
    dataset: Dataset, bundles: Vocabulary, setting: Literal["deny", "unavailable"], ids: list[str]
) -> tuple[np.ndarray, np.ndarray]:
    """The items that the list names, and the bundles that it names or that hold one of those items.

    Offering what is gone is worse than leaving out too much, so ids are matched as loosely as they can be.
    """
    rows: dict[str, list[int]] = {"item": [], "bundle": []}
    unknown, kinds = [], ["bundle", "item"] if setting == "deny" else ["item", "bundle"]
    for name in ids:
        found = {kind: (bundles if kind == "bundle" else dataset.ids[kind]).rows_like(name) for kind in kinds}
        # Where each kind is numbered apart, item 5 has nothing to do with bundle 5.
        if not dataset.split.shared_skus and (found[kinds[0]] or setting == "deny"):
            found[kinds[1]] = []
        for kind in kinds:
            rows[kind] += found[kind]
        unknown += [] if any(found.values()) else [name]
    _report_unknown(setting, unknown)
    items = np.array(rows["item"], np.int64)
    latest = dataset.latest_contents
    holders = dataset.interactions.item_bundle if latest is None or not len(items) else latest.transposed()
    return items, np.concatenate([np.array(rows["bundle"], np.int64), holders[items].indices])


class Offer:
    """The shop's bundles, and after them the `new` ones, each a list of items."""

    def __init__(self, interactions: Interactions, dataset: Dataset, new: Mapping[str, list[str]]) -> None:
        self.interactions, self.bundles, self._items = (
            interactions,
            dataset.ids["bundle"],
            dataset.ids["item"],
        )
        self._dataset, self._new = dataset, new
        if self._new:
            self.interactions = interactions.with_bundles(
                Csr.stack([self._contents(name) for name in self._new])
            )
            self.bundles = self.bundles.extended(list(self._new))

    def _contents(self, name: str) -> Csr:
        if self.bundles.rows_of([name])[0] >= 0:
            raise UserError(f"new_bundles= names {name!r}, which is a bundle already")
        check_bundle_size(f"the new bundle {name!r}", len(self._new[name]))
        if not len(rows := known_rows(self._items, "new_bundles", self._new[name])):
            raise UserError(
                f"the new bundle {name!r} has no item that the model knows, so it cannot be scored"
            )
        return Csr.from_padded(rows[None], len(self._items))

    def allowed(self, allow: list[str] | None, deny: list[str], unavailable: list[str]) -> np.ndarray | None:
        """For each bundle, whether it may be offered. None if all may."""
        if allow is None and not deny and not unavailable:
            return None
        allowed = np.full(len(self.bundles), allow is None)
        allowed[known_rows(self.bundles, "allow", allow or [])] = True
        for setting, ids in (("deny", deny), ("unavailable", unavailable)):
            allowed[ruled_out(self._dataset, self.bundles, setting, ids)[1]] = False  # type: ignore[arg-type]
        # By name, since a new bundle can hold an item that the model does not know.
        missing = Vocabulary(unavailable)
        holding = [name for name, items in self._new.items() if any(map(missing.rows_like, items))]
        allowed[self.bundles.rows_of(holding)] = False
        return allowed
