"""Composing new bundles for histories, in the user's own ids."""

from typing import Literal

import numpy as np
import pyarrow as pa
from pydantic import Field, PositiveFloat

from bundlerec.data.csr import Csr
from bundlerec.data.shop import Shop
from bundlerec.data.vocabulary import Ids
from bundlerec.errors import UserError
from bundlerec.models.retrieval import Jaccard
from bundlerec.models.scoring import Query, Scorer, Wishes
from bundlerec.randomness import hashed
from bundlerec.serving.catalogue import rows_of, ruled_out
from bundlerec.serving.output import TEXT, titled
from bundlerec.settings import Settings

MAX_SIZE, MAX_COUNT = 256, 64
COLUMNS = {
    "user": TEXT,
    "bundle": pa.int32(),
    "position": pa.int32(),
    "item": TEXT,
    "nearest_bundle": TEXT,
    "nearest_jaccard": pa.float32(),
}


class GenerateRequest(Settings):
    size: int | None = Field(None, ge=1, le=MAX_SIZE)
    count: int = Field(1, ge=1, le=MAX_COUNT)
    method: Literal["beam", "sample"] = "beam"
    temperature: PositiveFloat = Field(1.0, ge=0.001)
    guidance: float = Field(0.75, ge=0, lt=1)
    seed: int = Field(0, ge=0, lt=2**32)
    new_only: bool = False
    history: Literal["all", "train"] = "all"


class Composer:
    def __init__(
        self,
        scorer: Scorer,
        shop: Shop,
        request: GenerateRequest,
        include: Ids,
        exclude: Ids,
        unavailable: Ids,
    ) -> None:
        self._scorer, self._shop, self._request, items = scorer, shop, request, shop.ids["item"]
        self.schema = pa.schema(COLUMNS | ({} if items.titles is None else {"title": TEXT}))
        missing, holders = ruled_out(shop, shop.ids["bundle"], "unavailable", unavailable)
        self._off_sale = np.union1d(holders, np.flatnonzero(shop.withdrawn))
        self._include = np.array(list(dict.fromkeys(rows_of(items, "include", include))), np.int64)
        self._exclude = np.union1d(rows_of(items, "exclude", exclude), missing)
        self._jaccard = shop.relations.remembered(Jaccard)
        if len(both := np.intersect1d(self._include, self._exclude)):
            raise UserError(
                f"the item {items.ids[both[0]].as_py()!r} is in both include= and exclude= or unavailable="
            )
        if len(self._include) > (request.size or MAX_SIZE):
            raise UserError(
                f"include= has {len(self._include)} items, more than the size of {request.size or MAX_SIZE}"
            )

    def _banned(self, names: pa.Array, query: Query) -> Csr:
        relations, request = self._shop.relations, self._request
        banned = Csr.from_padded(np.tile(self._exclude, (len(names), 1)), relations.items)
        if request.new_only:
            had = query.all_items(relations)
            banned |= had.keep(~np.isin(had.indices, self._include))
        allowed, needed = relations.items - banned.lengths, request.size or 1
        if allowed.min() < needed:
            user = names[int(allowed.argmin())].as_py()
            whose = "" if user is None else f" for user {user!r}"
            raise UserError(
                f"only {allowed.min()} items are allowed{whose}, and a bundle needs {needed}: "
                "lower size=, or relax exclude= or new_only="
            )
        return banned

    def compose(self, names: pa.Array, query: Query) -> pa.Table:
        request, shop = self._request, self._shop
        wishes = Wishes(
            banned=self._banned(names, query),
            include=tuple(self._include.tolist()),
            size=request.size,
            count=1 if request.size == len(self._include) else request.count,
            sample=request.method == "sample",
            temperature=request.temperature,
            guidance=request.guidance,
        )
        composed = self._scorer.compose(query, wishes, hashed(request.seed, query.users))
        user, slot = np.nonzero(composed[:, :, 0] >= 0)
        bundles = composed[user, slot]
        number = np.arange(len(user)) - np.searchsorted(user, user) + 1
        likeness = self._jaccard(Csr.from_padded(bundles, shop.relations.items))
        likeness[:, self._off_sale] = 0
        nearest, jaccard = likeness.argmax(1), likeness.max(1)

        row, position = np.nonzero(bundles >= 0)
        columns = [
            names.take(user[row]),
            number[row].astype(np.int32),
            (position + 1).astype(np.int32),
            shop.ids["item"].ids_of(bundles[row, position]),
            shop.ids["bundle"].ids_of(pa.array(nearest[row], mask=jaccard[row] == 0)),
            jaccard[row],
            *titled(shop.ids["item"], bundles[row, position]).values(),
        ]
        return pa.table(columns, schema=self.schema)
