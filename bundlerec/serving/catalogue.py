"""The bundles on offer for one request: some added, some ruled out."""

import logging
from collections.abc import Mapping

import numpy as np

from bundlerec.data.csr import Csr
from bundlerec.data.relations import Relations
from bundlerec.data.shop import check_bundle_size
from bundlerec.data.vocabulary import Ids, Vocabulary, id_list
from bundlerec.errors import UserError

log = logging.getLogger(__name__)


def rows_of(vocabulary: Vocabulary, setting: str, ids: Ids, lenient: bool = False) -> np.ndarray:
    """An unknown id is an error, or if `lenient` a warning and the row -1."""
    names = id_list(ids)
    rows = vocabulary.rows_of(names)
    if len(unknown := np.flatnonzero(rows < 0)):
        if not lenient:
            raise UserError(f"{setting}= names an unknown id: {names[unknown[0]]!r}")
        log.warning("%d ids of %s= are unknown, such as %r", len(unknown), setting, names[unknown[0]])
    return rows


def known_rows(vocabulary: Vocabulary, setting: str, ids: Ids) -> np.ndarray:
    """A shop's lists run ahead of its model, so unknown ids are reported and passed over."""
    rows = rows_of(vocabulary, setting, ids, lenient=True)
    return rows[rows >= 0]


class Offer:
    """The shop's bundles, and after them the `new` ones, each a list of items."""

    def __init__(self, relations: Relations, ids: Mapping[str, Vocabulary], new: Mapping[str, Ids]) -> None:
        if not isinstance(new, Mapping):
            raise UserError("new_bundles= takes names with their items: {name: [a, b]}")
        self.relations, self.bundles, self._items = relations, ids["bundle"], ids["item"]
        self._new = {id_list(name)[0]: id_list(items) for name, items in new.items()}
        if self._new:
            self.relations = relations.with_bundles(Csr.stack([self._contents(name) for name in self._new]))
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

    def allowed(self, allow: Ids | None, deny: Ids, unavailable: Ids) -> np.ndarray | None:
        """For each bundle, whether it may be offered. None if all may."""
        deny, unavailable = id_list(deny), id_list(unavailable)
        if allow is None and not deny and not unavailable:
            return None
        allowed = np.full(len(self.bundles), allow is None)
        allowed[known_rows(self.bundles, "allow", () if allow is None else allow)] = True
        allowed[known_rows(self.bundles, "deny", deny)] = False
        allowed[self.relations.item_bundle[known_rows(self._items, "unavailable", unavailable)].indices] = (
            False
        )
        # By name too, since a new bundle can hold an item that the model does not know.
        missing = set(unavailable)
        allowed[self.bundles.rows_of([name for name, items in self._new.items() if missing & set(items)])] = (
            False
        )
        return allowed
