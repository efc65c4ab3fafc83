"""A loaded model, and what can be asked of it."""

import math
import os
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field, PositiveInt

from bundlerec.data.csr import Csr
from bundlerec.data.relations import Relations
from bundlerec.data.shop import HELD_OUT
from bundlerec.data.vocabulary import Ids, Vocabulary, id_list
from bundlerec.errors import UserError
from bundlerec.evaluation.assessment import assess
from bundlerec.evaluation.slices import by_head
from bundlerec.evaluation.task import TEST_USERS, task_of
from bundlerec.evaluation.topk import Ranker, chunks
from bundlerec.models.mixture import Mixture
from bundlerec.models.rules import RULES
from bundlerec.models.scoring import Query, Scorer
from bundlerec.parallel.world import World
from bundlerec.serving.catalogue import Offer, known_rows, rows_of
from bundlerec.serving.generation import Composer, GenerateRequest
from bundlerec.serving.insight import contributions, nearest
from bundlerec.serving.output import TEXT, titled
from bundlerec.serving.overwriting import rows_up_to_rank
from bundlerec.serving.saved_model import SavedModel
from bundlerec.serving.sharing import deliver_together
from bundlerec.settings import Settings

PathName = str | os.PathLike[str]
History = Literal["all", "train"]
RankerName = Literal["model", "popularity", "overlap"]
# Users' names, and the query about those at some of their places.
Askers = tuple[pa.Array, Callable[[np.ndarray], Query]]
MAX_K = 10_000
SOURCES = pa.array(["model", "fallback"], TEXT)


class _Request(Settings):
    k: int = Field(1, gt=0, le=MAX_K)
    history: History = "all"
    ranker: RankerName = "model"
    repeats: bool | None = None
    max_drop: float = Field(1.0, ge=0, le=1)
    test_users: PositiveInt | None = None
    kind: Literal["users", "bundles"] = "users"


class Recommender:
    """The ranks of `world` share the users. All make the same calls, and rank 0 gets the tables."""

    def __init__(self, model: SavedModel, world: World) -> None:
        self._model, self._world, self.config, self.shop = model, world, model.config, model.shop
        self._rankers: dict[tuple[Any, ...], Ranker] = {}

    def _scorer(self, ranker: RankerName, relations: Relations) -> Scorer:
        return self._model.scorer(relations) if ranker == "model" else RULES[ranker](relations)

    def _prepared(self, history: History, repeats: bool | None, ranker: RankerName) -> Ranker:
        # A cached method would make a cycle, and keep a dropped model's weights until the next collection.
        if (key := (history, repeats, ranker)) not in self._rankers:
            relations = self.shop.at("now" if history == "all" else "valid", self._repeats(repeats))
            self._rankers[key] = Ranker(self._scorer(ranker, relations), relations)
        return self._rankers[key]

    def _repeats(self, repeats: bool | None) -> bool:
        return self._model.repeats if repeats is None else repeats

    @property
    def scorer(self) -> Scorer:
        return self._prepared("all", None, "model").scorer

    def evaluate(self, test_users: int | None = TEST_USERS, repeats: bool | None = None) -> dict[str, Any]:
        """Validation and test metrics beside chance and the rules; test metrics by slice and by head."""
        request = _Request.checked({"test_users": test_users, "repeats": repeats})
        test_users, repeats = request.test_users, request.repeats
        if self.shop.split.by == "none":
            raise UserError(
                "this run was refitted on all its data, so none is left to test on: evaluate its source"
            )
        repeats, world = self._repeats(repeats), self._world
        results = {
            "model": self.config.name,
            **assess(
                self._model.scorer, self.shop, world, repeats, test_users, least_users=self._model.least_users
            ),
        }
        if isinstance(self.scorer, Mixture) and not results["objection"]:
            valid, test = (task_of(self.shop, split, repeats, test_users) for split in HELD_OUT)
            results["heads"] = by_head(self._model.scorer, valid, test, world)
        return results

    def recommend(
        self,
        users: Ids | None = None,
        k: int = 20,
        history: History = "all",
        out: PathName | None = None,
        *,
        items: Ids | None = None,
        bundles: Ids | None = None,
        allow: Ids | None = None,
        deny: Ids = (),
        unavailable: Ids = (),
        new_bundles: Mapping[str, Ids] | None = None,
        repeats: bool | None = None,
        ranker: RankerName = "model",
        max_drop: float = 1.0,
    ) -> pa.Table | None:
        """The best `k` bundles that each user does not have, as an Arrow table or in the file `out`.

        `items` and `bundles` are the history of one unseen user. `allow` and `deny` list bundles, and
        `unavailable` items. A user with no history gets popular bundles, with "fallback" as their source.
        The table in `out` is kept if the new one has lost more than the share `max_drop` of its rows.
        """
        given = {"k": k, "history": history, "repeats": repeats, "ranker": ranker, "max_drop": max_drop}
        request = _Request.checked(given)
        k, repeats = request.k, request.repeats
        ranking = self._prepared(history, repeats, ranker)
        offer = Offer(ranking.relations, self.shop, new_bundles or {})
        if (allowed := offer.allowed(allow, deny, unavailable)) is not None or new_bundles:
            scorer = self._scorer(ranker, offer.relations) if new_bundles else ranking.scorer
            ranking = Ranker(scorer, offer.relations, allowed)
        if out and allowed is not None and not allowed.any():
            raise UserError(
                f"allow=, deny= and unavailable= leave nothing to offer, so {out} was not written"
            )
        if not ranking.scorer.serves_unseen_users and (items is not None or bundles is not None):
            raise UserError(
                "this run's model serves only users that it trained on; pooled, bridge and joint take any"
            )
        names, ask = self._askers(offer.relations, users, items, bundles, offer.bundles)

        def make(part: np.ndarray) -> pa.Table:
            best = ranking.rank(ask(part), k)
            user, place = np.nonzero(best.bundles >= 0)
            found = best.bundles[user, place]
            columns = {
                "user": names.take(part[user]),
                "rank": (place + 1).astype(np.int32),
                "bundle": offer.bundles.ids_of(found),
                "score": best.scores[user, place],
                "source": SOURCES.take(best.fallback[user].astype(np.int8)),
            }
            return pa.table(columns | titled(offer.bundles, found))

        schema = {"user": TEXT, "rank": pa.int32(), "bundle": TEXT, "score": pa.float32(), "source": TEXT}
        schema |= {} if offer.bundles.titles is None else {"title": TEXT}
        before = self._world.on_main(lambda: rows_up_to_rank(out, k)) if out and request.max_drop < 1 else 0
        least_rows = math.ceil((1 - request.max_drop) * before)
        return self._deliver(pa.schema(schema), len(names), offer.relations.bundles, make, out, least_rows)

    def generate(
        self,
        users: Ids | None = None,
        items: Ids | None = None,
        include: Ids = (),
        exclude: Ids = (),
        out: PathName | None = None,
        *,
        unavailable: Ids = (),
        **options: Any,
    ) -> pa.Table | None:
        """New bundles for some users, for all, or for a history of `items` that belongs to no user.

        `options` are the fields of `GenerateRequest`: size, count, method, new_only and so on.
        """
        request = GenerateRequest.checked(options)
        ranking = self._prepared(request.history, None, "model")
        composer = Composer(ranking.scorer, self.shop, request, include, exclude, unavailable)
        if items is not None:
            rows_of(self.shop.ids["item"], "items", items := id_list(items))
        names, ask = self._askers(ranking.relations, users, items)
        cost = ranking.relations.bundles * request.count
        return self._deliver(
            composer.schema, len(names), cost, lambda part: composer.compose(names.take(part), ask(part)), out
        )

    def similar(
        self, bundles: Ids | None = None, items: Ids | None = None, k: int = 10, out: PathName | None = None
    ) -> pa.Table | None:
        """The `k` bundles most like each of `bundles`, or the items most like each of `items`."""
        k = _Request.checked({"k": k}).k
        if (bundles is None) == (items is None):
            raise UserError("give either bundles= or items=")
        kind: Any = "item" if bundles is None else "bundle"
        rows = rows_of(self.shop.ids[kind], f"{kind}s", bundles if items is None else items)  # type: ignore[arg-type]
        table = nearest(self.scorer.vectors(kind), self.shop, kind, rows, k)
        return self._deliver(table.schema, 1, 1, lambda _: table, out)

    def explain(
        self, user: str | int, bundle: str | int | None = None, k: int = 10, out: PathName | None = None
    ) -> pa.Table | None:
        """Which of the user's bundles and items add most to the score of `bundle`, by default their best."""
        k = _Request.checked({"k": k}).k
        ranking = self._prepared("all", None, "model")
        query = Query.for_users(rows_of(self.shop.ids["user"], "user", user), ranking.relations)
        rows = (
            ranking.rank(query, 1).bundles[0]
            if bundle is None
            else rows_of(self.shop.ids["bundle"], "bundle", bundle)
        )
        if rows[0] < 0:
            raise UserError(f"user {user!r} has every bundle: name one with bundle=")
        table = contributions(ranking.scorer, self.shop, query, int(rows[0]), k)
        return self._deliver(table.schema, 1, 1, lambda _: table, out)

    def vectors(self, kind: Literal["users", "bundles"], out: PathName | None = None) -> pa.Table | None:
        """A user's times a bundle's is the score. Users who get the fallback have none."""
        _Request.checked({"kind": kind})
        ranking, ids = self._prepared("all", None, "model"), self.shop.ids[kind[:-1]].ids
        _, bundles = ranking.scorer.factors(Query.for_users(np.zeros(1, np.int64), ranking.relations))
        schema = pa.schema({kind[:-1]: TEXT, "vector": pa.list_(pa.float32(), bundles.shape[1])})

        def make(rows: np.ndarray) -> pa.Table:
            if kind == "users":
                query = Query.for_users(rows, ranking.relations)
                known = ranking.scorer.knows(query)
                rows, values = rows[known], ranking.scorer.factors(query)[0].cpu()[known]
            else:
                values = bundles[rows := rows[~self.shop.withdrawn[rows]]].cpu()
            vectors = pa.FixedSizeListArray.from_arrays(values.numpy().ravel(), bundles.shape[1])
            return pa.table([ids.take(rows), vectors], schema=schema)

        return self._deliver(schema, len(ids), bundles.shape[1], make, out)

    def _deliver(
        self,
        schema: pa.Schema,
        count: int,
        cost: int,
        make: Callable[[np.ndarray], pa.Table],
        out: PathName | None,
        least_rows: int = 0,
    ) -> pa.Table | None:
        parts = list(chunks(np.arange(count), cost))
        return deliver_together(self._world, schema, parts, make, out, least_rows)

    def _askers(
        self,
        relations: Relations,
        users: Ids | None,
        items: Ids | None,
        bundles: Ids | None = None,
        bundle_ids: Vocabulary | None = None,
    ) -> Askers:
        ids = self.shop.ids
        if items is not None or bundles is not None:
            if users is not None:
                raise UserError("give users= or a history (items=, bundles=), not both")
            had = {"bundles": (bundle_ids or ids["bundle"], bundles), "items": (ids["item"], items)}
            sets = [
                Csr.from_padded(known_rows(names, key, () if given is None else given)[None], len(names))
                for key, (names, given) in had.items()
            ]
            return pa.nulls(1, TEXT), lambda _: Query(np.array([-1]), *sets)
        if users is None:
            return ids["user"].ids, lambda part: Query.for_users(part, relations)
        names = id_list(users)
        rows = rows_of(ids["user"], "users", names, lenient=True)
        spelt = pc.coalesce(ids["user"].ids_of(pa.array(rows, mask=rows < 0)), pa.array(names, TEXT))
        return spelt, lambda part: Query.for_users(rows[part], relations)
